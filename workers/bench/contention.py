"""Whether other work took the cores during a run. It can halve a CPU's figures and leave them steady."""

import os
import sys
import time
from dataclasses import dataclass
from typing import Self

import psutil

_HARMLESS_SHARE = 0.2
_SHORTEST_S = 2


@dataclass(frozen=True)
class CpuUse:
    at: float
    busy_s: float
    """Of the cores that we may use."""
    children_s: float
    """Of our processes that have ended."""

    @classmethod
    def now(cls) -> Self:
        cores = psutil.cpu_times(percpu=True)
        usable = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(cores))
        busy_s = sum(
            each.user + each.nice + each.system + getattr(each, "steal", 0)
            for number, each in enumerate(cores)
            if number in usable
        )
        spent = os.times()
        return cls(time.monotonic(), busy_s, spent.children_user + spent.children_system)


def contention_warnings(before: CpuUse, after: CpuUse, threads: int) -> list[str]:
    duration_s = after.at - before.at
    others_s = (after.busy_s - before.busy_s) - (after.children_s - before.children_s)
    if duration_s < _SHORTEST_S or others_s < _HARMLESS_SHARE * threads * duration_s:
        return []
    return [
        f"other programs kept {others_s / duration_s:.1f} cores busy beside its {threads} threads, "
        "so these figures may be too low"
    ]
