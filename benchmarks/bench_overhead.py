"""What a bench job adds to a bare llama-bench run, on a Ray cluster that is already up.

The real llama-bench runs the demo model on the CPU. Its timed samples are taken out of both sides, since they
vary by more than the overhead. Eight logical GPUs then run a scripted llama-bench that takes no time. Each is
measured from a driver that has joined the cluster, and from a new `fleettune bench run` command.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from fleettune.cluster.ledger.connect import open_ledger
from fleettune.core.bench.output import read_output
from fleettune.core.bench.report import Report
from fleettune.core.bench.spec import Bench, Case
from fleettune.driver.bench.running import plan_job, run_job
from fleettune.driver.fleet import open_fleet
from fleettune.workers.bench.build import find_build
from fleettune.workers.gguf_build import demo_model
from fleettune.workers.inventory import usable_cpus
from support import llama_bench
from support.cli import cli_json
from support.ray_cluster import RayCluster

LOGICAL_GPUS = 8


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def samples_s(report):
    return sum(512 / rate for rate in report.pp512.samples) + sum(128 / rate for rate in report.tg128.samples)


def overhead(fleet, ledger, address, program, gpu, rounds):
    is_real = gpu == "cpu"
    bench = Bench(models=[str(demo_model())], devices={"gpu": gpu}, repetitions=1, llama_bench=str(program))
    argv = find_build(str(program), None, gpu=False).argv(demo_model(), Case(), 1, usable_cpus())

    def bare():
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
        output = subprocess.run(argv, capture_output=True, text=True, check=True, env=env).stdout
        return sum(sum(row.samples_ns) for row in read_output(output).cases[0]) / 1e9

    def joined():
        with closing(ledger.create("bench", "overhead")) as writer:
            return run_job(plan_job(bench, fleet, address), {}, fleet, ledger, writer).reports

    def command():
        flags = ("--gpu", gpu, "--repetitions", 1, "--llama-bench", program, "--ray", address)
        return [Report.model_validate(each) for each in cli_json("bench", "run", demo_model(), *flags)]

    devices = len(joined())  # This also hashes the model and starts the workers.
    assert devices == (1 if is_real else LOGICAL_GPUS)
    bare_s, added_s = [], {"joined": [], "command": []}
    for _ in range(rounds):
        sampled_s, wall_s = timed(bare)
        bare_s.append(wall_s)
        for way in (joined, command):
            reports, job_s = timed(way)
            assert len(reports) == devices
            added_s[way.__name__].append(job_s - wall_s - is_real * (samples_s(reports[0]) - sampled_s))
    return {"devices": devices, "bare_s": round(statistics.median(bare_s), 2)} | {
        f"{way}_added_s_per_device": sorted(round(each / devices, 2) for each in seconds)
        for way, seconds in added_s.items()
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(FLEETTUNE_HOME=str(folder / "home"), FLEETTUNE_LOCK_DIR=str(folder / "locks"))
        programs = {"cpu": find_build(None, None, gpu=False).path, "L4": llama_bench.install(folder / "bin")}
        with RayCluster(folder) as cluster:
            cluster.add_nodes(cpus=usable_cpus(), host=None)
            with open_ledger(None) as ledger, open_fleet(cluster.address) as fleet:
                report = {"real": overhead(fleet, ledger, cluster.address, programs["cpu"], "cpu", rounds)}
                cluster.add_nodes(cpus=LOGICAL_GPUS, gpus=f"L4:{LOGICAL_GPUS}:24")
                report["scripted"] = overhead(fleet, ledger, cluster.address, programs["L4"], "L4", rounds)
    print(json.dumps(report, indent=2))
