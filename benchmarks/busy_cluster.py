"""How busy twenty studies keep 32 logical GPUs on four Ray nodes, and what each trial costs the cluster.

    python benchmarks/busy_cluster.py [--jobs 2] [--seconds 300]

Ray, Redis, the drivers, the actors and the load generators are real, and so is each engine's process. The
engines are simulated GPUs slowed 7 to 20 times: one saturates at a few requests a second, so that serving costs
the host little, and most of a trial is a launch that sleeps. The drivers are killed when the time is up.

Every time comes from the ledger. A GPU is busy from its grant to its release. Measuring starts when every
study has asked for its first trial, since until then the host is starting their drivers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

import numpy as np
import psutil

from fleettune.cluster.ledger.connect import open_ledger

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.cli import FLEETTUNE
from support.ray_cluster import RayCluster, wait_for
from support.redis_server import RedisServer
from support.studies import write_study

NODES, GPUS_PER_NODE = 4, 8
MODELS = [
    # studies, model, the baseline's GPUs, the most that a trial may hold, the engine's slowdown
    (12, "Llama-3.1-8B", 1, 2, 20),
    (5, "Qwen3-32B", 2, 4, 8),
    (2, "Llama-3.1-70B", 4, 8, 7),
    (1, "Qwen3-235B-A22B", 8, 8, 8),
]
ROLES = {"ray::Allocator": "allocator", "gcs_server": "gcs", "redis-server": "redis", "raylet": "raylets"}


def documents(launch_s):
    shapes = [shape for count, *shape in MODELS for _ in range(count)]
    trace = {"request_rate": 1, "duration_s": 200, "prompt_tokens": 512, "output_tokens": 2}
    return [
        {
            "name": f"study{number}",
            "model": model,
            "engine": {
                "kind": "simulated",
                "config": {"tensor-parallel-size": gpus, "max-model-len": 4096},
                "simulated": {
                    "clock": "real",
                    "speedup": 1 / slowdown,
                    "launch_s": launch_s * (0.5 + number * 7 % 20 / 19),
                },
            },
            "hardware": {"gpu": "H100", "max_gpus": most},
            "workload": {"trace": trace, "window": {"duration_s": 8}},
            "slo": {"ttft_ms": 3000, "pass_rate": 0.8},
            "search": {
                "parallel": 2,
                "tolerance": 1,
                "high": 8,
                "min_requests": 4,
                "max_probe_s": 10,
                "after_stop": "cancel",
                "seed": number,
            },
        }
        for number, (model, gpus, most, slowdown) in enumerate(shapes)
    ]


@dataclass
class Launch:
    asked: float
    granted: float = inf
    ended: float = inf
    released: float = inf
    devices: list[str] = field(default_factory=list)
    events: int = 0


def launches_of(entries):
    found = {}
    times = {"devices_granted": "granted", "launch_ended": "ended", "devices_released": "released"}
    for entry in entries:
        event = entry.event
        if "launch" in event:
            launch = found.setdefault(event["launch"], Launch(entry.at))
            launch.events += 1
            if event["type"] in times:
                setattr(launch, times[event["type"]], entry.at)
            if "grant" in event:
                launch.devices = [device["uuid"] for device in event["grant"]["devices"]]
    return list(found.values())


def busy_share(launches, start, end):
    """While some trial waits. Also the share of the time that one does."""
    ticks = np.arange(start, end, 0.02)
    held = sum(len(each.devices) * ((each.granted <= ticks) & (ticks < each.released)) for each in launches)
    waiting = sum((each.asked <= ticks) & (ticks < min(each.granted, each.released)) for each in launches) > 0
    return held[waiting].mean() / (NODES * GPUS_PER_NODE), waiting.mean()


def handovers(launches, start, end):
    """For each trial that waited: from the release of the last GPU that it needed to its grant."""
    found = []
    for launch in launches:
        earlier = [o for o in launches if o.granted < launch.granted and set(o.devices) & set(launch.devices)]
        last = max(earlier, key=lambda other: other.released, default=None)
        if last and max(launch.asked, start) < last.released and launch.granted < end:
            found.append((max(launch.granted - last.released, 0), last.released - last.ended))
    return np.array(found).T


def spread(values):
    return dict(
        zip(("p50", "p95", "max"), np.percentile(values, [50, 95, 100]).round(3).tolist(), strict=True)
    )


def cpu_seconds(drivers):
    """Of the long-lived processes, by role."""
    spent = Counter()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            name = "drivers" if process.pid in drivers else process.name()
            role = next((role for start, role in ROLES.items() if name.startswith(start[:15])), name)
            if role in ("drivers", *ROLES.values()):
                spent[role] += sum(process.cpu_times()[:2])
    return spent


def run(folder, jobs, seconds, launch_s):
    with ExitStack() as stack:
        redis = stack.enter_context(RedisServer(folder / "redis", "--appendonly", "yes"))
        ledger = stack.enter_context(open_ledger(redis.url))
        cluster = stack.enter_context(RayCluster(folder))
        cluster.add_nodes(cpus=8, **{f"node{number}": f"H100:{GPUS_PER_NODE}" for number in range(NODES)})
        files = [write_study(folder, document) for document in documents(launch_s)]
        log, drivers = stack.enter_context((folder / "drivers.log").open("w")), {}
        for job in range(jobs):
            command = [*FLEETTUNE, "tune", *files[job::jobs], "--ray", cluster.address, "--ledger", redis.url]
            driver = subprocess.Popen(command, stdout=log, stderr=log)
            stack.callback(driver.wait)
            stack.callback(driver.kill)
            drivers[driver.pid] = driver

        def all_have_asked():
            time.sleep(0.5)
            runs = ledger.summaries()
            assert all(run.state != "failed" for run in runs), (folder / "drivers.log").read_text()
            return sum(bool(run.details.get("trials")) for run in runs) == len(files)

        wait_for(all_have_asked, 600)
        start, before, stored = time.time(), cpu_seconds(drivers), redis.client.info()["used_memory"]
        psutil.cpu_percent()
        time.sleep(seconds)
        end, host_busy, spent = time.time(), psutil.cpu_percent(), cpu_seconds(drivers)
        stored = redis.client.info()["used_memory"] - stored
        alive = [psutil.Process(pid) for pid, driver in drivers.items() if driver.poll() is None]
        driver_mib = np.median([process.memory_full_info().uss for process in alive]) / 2**20
        states = Counter(run.state for run in ledger.summaries())
        launches = [each for name in ledger.names() for each in launches_of(ledger.entries(name))]

    finished = [each for each in launches if start < each.released < end]
    busy, waiting = busy_share(launches, start, end)
    gaps, stops = handovers(launches, start, end)
    return {
        "jobs": jobs,
        "studies": states,
        "seconds": seconds,
        "host_cpu_share": host_busy / 100,
        "trials_by_gpus": Counter(len(each.devices) for each in finished),
        "trial_s": spread([each.released - each.granted for each in finished]),
        "share_of_time_with_a_trial_waiting": round(waiting, 3),
        "busy_share_meanwhile": round(busy, 3),
        "handovers": len(gaps),
        "handover_s": spread(gaps),
        "handovers_within_2_s": round((gaps <= 2).mean(), 3),
        "engine_stop_s": spread(stops),
        "per_trial": {
            "cpu_s": {role: round((spent[role] - before[role]) / len(finished), 3) for role in spent},
            "events": round(np.mean([each.events for each in finished]), 1),
            "ledger_kib": round(stored / len(finished) / 1024, 1),
        },
        "driver_mib": round(driver_mib),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--jobs", type=int, default=2, help="driver processes that share the studies")
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--launch-s", type=float, default=60, help="an engine's start, on average")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the logs and the ledger")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        os.environ.update(FLEETTUNE_HOME=str(folder / "home"), FLEETTUNE_LOCK_DIR=str(folder / "locks"))
        print(json.dumps(run(folder, options.jobs, options.seconds, options.launch_s), indent=2))
