"""Devices, the nodes that have them, and grants of them."""

from .record import Record


class Device(Record):
    uuid: str
    """NVML's for a GPU. A CPU or a logical GPU has one that is stable for its host."""
    name: str
    is_gpu: bool
    logical: bool = False
    """Declared for tests and simulated engines; no hardware is behind it."""
    index: int = 0
    """In PCI bus order."""
    memory_gib: float | None = None
    driver: str | None = None
    ecc: bool | None = None
    power_limit_w: float | None = None
    bandwidth_gb_s: float | None = None


class Node(Record):
    id: str
    hostname: str
    cpus: int
    devices: list[Device]


class DeviceRequest(Record):
    owner: str
    """The study or bench job. Owners share the cluster fairly."""
    purpose: str
    """Shown to whoever waits, such as 'trial 3' or a model's name."""
    count: int = 1
    gpu: str | None = None
    """Part of the device's name, or `cpu`."""
    min_memory_gib: float | None = None
    uuid: str | None = None
    """This one device and no other."""


class Grant(Record):
    node_id: str
    hostname: str
    devices: list[Device]
    shared_with: list[str] = []
    """The owners that held other devices of the node."""
