"""Whether something that is not ours uses a GPU, which would spoil any figure measured on it."""

import time
from contextlib import suppress

import psutil

from ..core.devices import Device, DeviceBusy
from . import nvml
from .nvml import GIB, Reading, Users

SETTLE_S = 1.5
"""NVML averages utilisation over up to a second, so the last holder's work may still show."""
_BUSY_UTILISATION = 0.10
_IDLE_BYTES = GIB
"""A bare CUDA context, as a monitor opens, takes some hundreds of MiB."""
_DESKTOP_SHARE = 0.25
_DESKTOP_UTILISATION = 0.50


def _named(processes: dict[int, int | None]) -> str:
    def one(pid: int, used: int | None) -> str:
        name = "a process"
        with suppress(psutil.Error):
            name = psutil.Process(pid).name()
        return f"{name} (pid {pid}{f', {used / GIB:.1f} GiB' if used else ''})"

    return ", ".join(one(pid, used) for pid, used in processes.items())


def _occupant(device: Device, reading: Reading, users: Users) -> str | None:
    # A browser or a remote desktop is in both lists, and counts as the desktop.
    computing = {pid: used for pid, used in users.compute.items() if pid not in users.graphics}
    desktop = users.has_display or bool(users.graphics)
    allowed_bytes = max(_IDLE_BYTES, _DESKTOP_SHARE * (device.memory_gib or 0) * GIB if desktop else 0)
    allowed_utilisation = _DESKTOP_UTILISATION if desktop else _BUSY_UTILISATION
    used, utilisation = reading.used_bytes or 0, reading.utilisation or 0

    if computing and (utilisation > _BUSY_UTILISATION or sum(filter(None, computing.values())) > _IDLE_BYTES):
        return _named(computing)
    if used > allowed_bytes or utilisation > allowed_utilisation:
        # In a container the lists can be empty while the GPU is busy.
        who = _named(users.compute | users.graphics) or "a process that is not visible from here"
        return f"{who}: {used / GIB:.1f} GiB in use, {utilisation:.0%} busy"
    return None


def check_unoccupied(device: Device, patience_s: float = 0) -> list[str]:
    """Raises DeviceBusy if another process computes on the GPU. Returns warnings about harmless company."""
    if not nvml.responds(device.uuid):
        raise DeviceBusy(f"{device.label} no longer answers NVML. Check it with nvidia-smi.", device.uuid)
    deadline = time.monotonic() + max(SETTLE_S, patience_s)
    while occupant := _occupant(device, nvml.read(device.uuid), users := nvml.users(device.uuid)):
        if time.monotonic() > deadline:
            message = f"{device.label} is in use by {occupant}. Stop that, or choose another device."
            raise DeviceBusy(message, device.uuid)
        time.sleep(0.1)
    company = _named(users.compute | users.graphics) or ("a display" if users.has_display else "")
    return [f"{device.label} is shared with {company}, which may cost a little speed."] if company else []
