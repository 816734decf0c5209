"""Choosing the one device type that all of a study's trials run on, and readying nodes for it."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...core.devices import Device, Node
from ...core.engines.facts import EngineFacts
from ...core.errors import FleettuneError, InputError
from ...core.spec import Hardware, Study
from ...workers.engines.prepare import prepare

if TYPE_CHECKING:
    from ..fleet import Fleet


def _offered(node: Node, hardware: Hardware) -> list[Device]:
    wants_cpu = node.cpu and hardware.gpu and node.cpu.matches(hardware.gpu)
    return [node.cpu] if node.cpu and wants_cpu else node.devices


def _alike(device: Device, other: Device) -> bool:
    # A logical GPU need not state its memory, which the simulator then fills in.
    return device.kind == other.kind if device.memory_gib else device.name == other.name


def choose_device(
    nodes: Sequence[Node], hardware: Hardware, like: Device | None = None
) -> tuple[Node, Device]:
    """The commonest kind that fits, GPUs first, on the node that has the most of it."""
    fitting = [
        (node, device)
        for node in nodes
        for device in _offered(node, hardware)
        if (not hardware.gpu or device.matches(hardware.gpu))
        and (device.memory_gib or math.inf) >= (hardware.min_memory_gib or 0)
        and (like is None or _alike(device, like))
    ]
    if not fitting:
        memory = f" with {hardware.min_memory_gib:g} GiB" if hardware.min_memory_gib else ""
        counts = Counter(device.kind for node in nodes for device in node.devices)
        have = ", ".join(f"{count} × {each}" for each, count in counts.items()) or "none"
        raise InputError(
            f"hardware: no node has '{like.kind if like else hardware.gpu or 'a device'}'{memory}. There are: {have}."
        )
    in_cluster = Counter(device.kind for _, device in fitting)
    in_node = Counter((node.id, device.kind) for node, device in fitting)
    return max(fitting, key=lambda at: (at[1].is_gpu, in_cluster[at[1].kind], in_node[at[0].id, at[1].kind]))


def what_changed(then: EngineFacts, now: EngineFacts) -> str | None:
    if then.model_fingerprint != now.model_fingerprint:
        return f"the model has changed ({then.model_fingerprint[:12]} then, {now.model_fingerprint[:12]} now)"
    if then.version != now.version:
        return f"the engine's version has changed ({then.version} then, {now.version} now)"
    return None


def _pinned(study: Study, facts: EngineFacts | None) -> Study:
    """A branch on the hub can move while a study runs."""
    return (
        study.replace(engine=study.engine.replace(revision=facts.revision))
        if facts and facts.revision
        else study
    )


class NodePreparer:
    """Fetches the program and the weights once on each node, before its devices are held."""

    def __init__(self, fleet: Fleet, study: Study, known: EngineFacts | None) -> None:
        self._fleet = fleet
        node, self.device = choose_device(fleet.nodes(), study.hardware, known.device if known else None)
        self.facts: EngineFacts = fleet.call(node.id, prepare, _pinned(study, known), node, self.device)
        self._study = _pinned(study, self.facts)
        self._ready = {node.id}
        self._lock = threading.Lock()

    def __call__(self, node: Node) -> None:
        with self._lock:
            if node.id in self._ready:
                return
            facts = self._fleet.call(node.id, prepare, self._study, node, self.device)
            if change := what_changed(self.facts, facts):
                raise FleettuneError(f"On {node.hostname}, {change}. Trials there could not be compared.")
            self._ready.add(node.id)
