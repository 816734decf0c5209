"""How long a freed GPU stays idle, and what one round of placement costs.

Two drivers pass eight logical GPUs back and forth on an embedded Ray. The time runs from one's release to the
other's first answer from its actor, and stands beside the start of a bare Ray actor in the same run.
"""

import argparse
import json
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from fleettune.cluster.claims import Claim
from fleettune.cluster.placement import Cluster, plan
from fleettune.core.devices import Device, DeviceRequest, Grant, Node
from fleettune.driver.fleet import open_fleet


class Idle:
    def __init__(self, seat=None):
        pass

    def ping(self):
        pass


def handovers(rounds):
    with (
        open_fleet(None, logical_gpus="H100:8") as one,
        open_fleet(None, logical_gpus="H100:8") as other,
        ThreadPoolExecutor(1) as thread,
    ):
        import ray

        lease, seconds = one.acquire(DeviceRequest(owner="first", purpose="handover", count=8)), []
        for turn in range(rounds):
            request, waiting = DeviceRequest(owner=str(turn), purpose="handover", count=8), threading.Event()
            fleet = (other, one)[turn % 2]
            next_lease = thread.submit(fleet.acquire, request, on_wait=lambda _, event=waiting: event.set())
            waiting.wait()
            time.sleep(1)
            start = time.perf_counter()
            lease.release()
            lease = next_lease.result()
            lease.open(Idle)
            seconds.append(time.perf_counter() - start)

        bare = []
        for _ in range(3):
            start = time.perf_counter()
            actor = ray.remote(num_cpus=0)(Idle).remote()
            ray.get(actor.ping.remote())
            bare.append(time.perf_counter() - start)
    return {
        "median_s": statistics.median(seconds),
        "max_s": max(seconds),
        "bare_actor_start_s": statistics.median(bare),
        "over_bare_actor_start": statistics.median(seconds) / statistics.median(bare),
    }


def plan_s(node_count):
    """On a full cluster of 8-GPU nodes, with a waiting request for every four GPUs."""

    def node(name):
        uuids = [f"{name}-{index}" for index in range(8)]
        gpus = [
            Device(uuid=uuid, name="H100", is_gpu=True, index=index, links=dict.fromkeys(uuids, 0))
            for index, uuid in enumerate(uuids)
        ]
        return Node(id=name, hostname=name, cpus=64, devices=gpus)

    def claim(name, count, grant=None):
        request = DeviceRequest(owner=name, purpose="trial", count=count)
        return Claim(ticket=name, request=request, since=0, grant=grant)

    nodes = [node(str(number)) for number in range(node_count)]
    claims = [
        claim(gpu.uuid, 1, Grant(node_id=each.id, hostname=each.id, devices=[gpu]))
        for each in nodes
        for gpu in each.devices
    ]
    claims += [claim(f"waiting {number}", 2 ** (number % 4)) for number in range(2 * node_count)]
    start = time.perf_counter()
    plan(Cluster(nodes), claims, 0)
    return time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(FLEETTUNE_HOME=folder, FLEETTUNE_LOCK_DIR=folder)
        report = {"plan_s_by_gpus": {8 * count: plan_s(count) for count in (4, 32, 125)}}
        print(json.dumps(report | ({"handover": handovers(rounds)} if rounds else {}), indent=2))
