"""Reads llama-bench's verbose log: where the weights went, how far it is, and why it failed."""

import re
from dataclasses import dataclass

from .report import RanOn

_LOAD = re.compile(r"loaded meta data with .{1,80} tensors from (.+?)(?: \(version .*)?\r?$", re.MULTILINE)
_BUFFER = re.compile(r"load_tensors: +(\S+) (?:model )?buffer size = +(\d+\.\d+) MiB")
_VRAM_2023 = re.compile(r"load_tensors: (VRAM) used *[:=] +(\d+(?:\.\d+)?) Mi?B")
_HOST_BUFFER = re.compile(r"CPU.*|.*_Host|AMX|BLAS")
_OFFLOADED = re.compile(r"offloaded (\d{1,6})/(\d{1,6}) layers to GPU")
_STEP = re.compile(r"llama-bench: benchmark \d+/\d+: ([^\r\n]+)")
_CAUSE = re.compile(r"error|failed|out of memory|assert|abort|cannot|unknown|invalid", re.IGNORECASE)
_HARMLESS = re.compile(r"cannot be used with preferred|set_abort_callback|^print_info|^load: |- kv +\d")


@dataclass(frozen=True)
class Placement:
    ran_on: RanOn
    layers: int | None
    gpu_mib: float
    gpus: int


def read_placement(log: str) -> Placement | None:
    """Of one model load. The buffers decide: with no usable GPU, some builds still say 'offloaded 33/33'."""
    buffers = _BUFFER.findall(log) or _VRAM_2023.findall(log)
    if not buffers:
        return None
    on_gpu = [(name, float(mib)) for name, mib in buffers if float(mib) and not _HOST_BUFFER.fullmatch(name)]
    if not on_gpu:
        return Placement("cpu", 0, 0, 0)
    gpu_mib, gpus = sum(mib for _, mib in on_gpu), len({name.split("_")[0] for name, _ in on_gpu})
    if not (offloaded := _OFFLOADED.search(log)):
        return Placement("unknown", None, gpu_mib, gpus)
    layers, total = int(offloaded[1]), int(offloaded[2])
    return Placement("gpu" if layers >= total else "partial", layers, gpu_mib, gpus)


def read_placements(log: str) -> dict[str, Placement | None]:
    """By model file name. None for a model that was loaded in several ways, since rows cannot be matched."""
    pieces = _LOAD.split(log)
    found: dict[str, set[Placement | None]] = {}
    for path, section in zip(pieces[1::2], pieces[2::2], strict=True):
        found.setdefault(re.split(r"[/\\]", path)[-1], set()).add(read_placement(section))
    return {name: ways.pop() if len(ways) == 1 else None for name, ways in found.items()}


def last_step(log: str) -> str | None:
    """Such as 'prompt run 2/5'."""
    steps = _STEP.findall(log)
    return str(steps[-1]) if steps else None


def failure_cause(log: str) -> str:
    lines = [line.strip()[:300] for line in log.splitlines() if line.strip()]
    causes = [line for line in lines if _CAUSE.search(line) and not _HARMLESS.search(line)]
    return " | ".join(list(dict.fromkeys(causes))[:3] or lines[-1:]) or "it printed nothing"
