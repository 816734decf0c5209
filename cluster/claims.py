"""What drivers and the allocator tell each other."""

from typing import Literal

from ..core.devices import Device, DeviceRequest, Grant, Node
from ..core.record import Record


class Claim(Record):
    ticket: str
    request: DeviceRequest
    since: float
    prepared: list[str] = []
    """Nodes that are ready for it."""
    familiar: list[str] = []
    """Nodes where its owner has run before, and so has weights and a warm actor."""
    avoided: list[str] = []
    """Nodes where the same work has failed, to be used only if no other could serve."""
    refused: dict[str, str] = {}
    """Devices that it has tried and cannot use, with the reason, by UUID."""
    grant: Grant | None = None
    """What its driver knows that it holds. A new allocator learns the grants from this."""


class Waiting(Record):
    reason: str
    node_id: str | None = None
    """The node that is being emptied for it."""
    no_node: bool = False
    """No node that is present could serve it."""


class Refusal(Record):
    reason: str
    busy: bool = False
    """The cluster has such devices, but they cannot be used."""
    no_node: bool = False


Answer = Grant | Waiting | Refusal


class Report(Record):
    """What a driver found on a node."""

    kind: Literal["held", "unusable", "usable", "launch_failed", "launched"]
    subject: str
    """A node's id for a launch, else a device's UUID."""
    reason: str = ""


class NodeType(Record):
    """A kind of node that the autoscaler may add."""

    gpus: int
    accelerator: str | None = None


class Inventory(Record):
    nodes: list[Node]
    """Those that offer devices."""
    unreadable: list[str]
    """Those that could not list their devices, each with the error."""
    types: list[NodeType]


class Holding(Record):
    owner: str
    purpose: str
    hostname: str
    devices: list[Device]


class Waiter(Record):
    request: DeviceRequest
    reason: str
    waited_s: float


class SetAside(Record):
    node_id: str = ""
    hostname: str
    uuid: str | None
    """None for the whole node."""
    reason: str


class Snapshot(Record):
    held: list[Holding]
    waiting: list[Waiter]
    set_aside: list[SetAside]
