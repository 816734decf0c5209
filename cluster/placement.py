"""Who gets which devices next. A pure function of the cluster and the claims on it."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from ..core.devices import Device, DeviceRequest, Grant, Node
from .autoscaling import addable_type
from .claims import Answer, Claim, NodeType, Refusal, Waiting
from .eligibility import Options, all_devices, best_linked, closest, describe, options, why_never

OVERDUE_S = 600
"""A claim that has waited this long goes first, however much its owner holds."""
_TENANTS = "held by other Ray jobs"


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    types: Sequence[NodeType] = ()
    held_elsewhere: Mapping[str, str] = field(default_factory=dict)
    """Devices that someone outside this allocator has for now, and who, by UUID."""
    tenants: Mapping[str, int] = field(default_factory=dict)
    """How many devices' worth of each node other Ray jobs hold."""
    set_aside: frozenset[str] = frozenset()
    """Devices to use only for a claim that no others could serve."""


def plan(cluster: Cluster, claims: Sequence[Claim], now: float) -> dict[str, Answer]:
    """An answer for each claim that has no grant yet, by ticket.

    The owner that holds least goes first, and among equals the oldest claim.
    """
    round_ = _Round(cluster, claims)
    queues: dict[str, deque[Claim]] = {}
    for claim in sorted(claims, key=lambda claim: (claim.since, claim.ticket)):
        if claim.grant is None:
            queues.setdefault(claim.request.owner, deque()).append(claim)

    def turn(owner: str) -> tuple[int, float]:
        since = queues[owner][0].since
        return -1 if now - since > OVERDUE_S else round_.shares[owner], since

    answers = {}
    while queues:
        owner = min(queues, key=turn)
        claim = queues[owner].popleft()
        answers[claim.ticket] = round_.answer(claim)
        if not queues[owner]:
            del queues[owner]
    return answers


def footprint(node: Node, devices: Sequence[Device]) -> list[Device]:
    """An engine on the CPU uses every core, so it has its node to itself."""
    return list(devices) if devices[0].is_gpu else all_devices(node)


def _shape(claim: Claim) -> object:
    """Equal for claims that the same devices would serve."""
    return claim.request.replace(owner="", purpose=""), frozenset(claim.refused), frozenset(claim.avoided)


class _Round:
    def __init__(self, cluster: Cluster, claims: Sequence[Claim]) -> None:
        self.cluster = cluster
        self.nodes = {node.id: node for node in cluster.nodes}
        self.shares: Counter[str] = Counter()
        self.taken = dict(cluster.held_elsewhere)
        self.owners: dict[str, set[str]] = {node: set() for node in self.nodes}
        self.draining_kinds: set[str] = set()
        self.known: dict[object, tuple[Options, bool]] = {}
        self.no_room: dict[object, Waiting] = {}
        for claim in claims:
            if claim.grant:
                self._book(claim.request, claim.grant)
        for node_id, count in cluster.tenants.items():
            # Ray does not say which cards they have. It hands out the lowest first.
            for device in self._free(node_id, self.nodes[node_id].devices)[:count]:
                self.taken[device.uuid] = _TENANTS

    def _book(self, request: DeviceRequest, grant: Grant) -> None:
        self.shares[request.owner] += len(grant.devices)
        if node := self.nodes.get(grant.node_id):
            self.owners[node.id].add(request.owner)
            for device in footprint(node, grant.devices):
                self.taken[device.uuid] = f"held by {request.owner} ({request.purpose})"

    def _free(self, node_id: str, devices: Sequence[Device]) -> list[Device]:
        if not devices[0].is_gpu and any(d.uuid in self.taken for d in self.nodes[node_id].devices):
            return []
        return [device for device in devices if device.uuid not in self.taken]

    def _options(self, claim: Claim) -> tuple[Options, bool]:
        """Where the claim may go, and whether it is to have NVLink."""
        request, cluster = claim.request, self.cluster
        key = _shape(claim)
        if key not in self.known:
            found = options(request, cluster.nodes, cluster.types, cluster.set_aside.union(claim.refused))
            found = found or options(request, cluster.nodes, cluster.types, claim.refused)
            linked = best_linked(found, request.count)
            found = linked or found
            untried = {node: devices for node, devices in found.items() if node not in claim.avoided}
            self.known[key] = untried or found, bool(linked)
        return self.known[key]

    def answer(self, claim: Claim) -> Answer:
        request = claim.request
        limit = request.owner_limit
        if limit is not None and request.count > limit:
            return Refusal(
                reason=f"{request.owner} asks for {request.count} devices, over its limit of {limit}."
            )
        found, nvlink = self._options(claim)
        if not found:
            return self._without_node(claim)
        if limit is not None and self.shares[request.owner] + request.count > limit:
            return Waiting(reason=f"waiting for its own trials: it may hold {limit} devices at once")

        if known := self.no_room.get(_shape(claim)):
            return known  # a round frees nothing

        free = {node_id: self._free(node_id, devices) for node_id, devices in found.items()}
        groups = {n: closest(ds, request.count) for n, ds in free.items() if len(ds) >= request.count}
        groups = {node_id: group for node_id, group in groups.items() if group[0] == 0 or not nvlink}
        if not groups:
            waiting = self._wait(request, found)
            if waiting.node_id is None:
                self.no_room[_shape(claim)] = waiting
            return waiting

        def cost(node_id: str) -> tuple[int, ...]:
            link, devices = groups[node_id]
            idles_gpus = len(footprint(self.nodes[node_id], devices)) > len(devices)
            # Whole nodes are kept for large claims, even at the price of one more download.
            breaks_a_node = len(free[node_id]) == len(found[node_id]) > request.count
            return (
                link,
                node_id not in claim.prepared,
                idles_gpus,
                breaks_a_node,
                node_id not in claim.familiar,
                len(free[node_id]),
            )

        node = self.nodes[min(groups, key=cost)]
        devices = groups[node.id][1]
        grant = Grant(
            node_id=node.id,
            hostname=node.hostname,
            devices=devices,
            shared_with=sorted(self.owners[node.id]),
            cpus=max(1, node.cpus * len(devices) // len(node.devices)) if devices[0].is_gpu else node.cpus,
        )
        self._book(request, grant)
        return grant

    def _without_node(self, claim: Claim) -> Answer:
        request, cluster = claim.request, self.cluster
        if options(request, cluster.nodes, cluster.types):
            return Refusal(reason=" ".join(dict.fromkeys(claim.refused.values())), busy=True)
        if addable_type(request, cluster.types, no_use=cluster.nodes):
            reason = f"waiting for the autoscaler to add a node with {describe(request)}"
            return Waiting(reason=reason, no_node=True)
        return Refusal(reason=why_never(request, cluster.nodes), no_node=True)

    def _wait(self, request: DeviceRequest, found: Options) -> Waiting:
        example = next(iter(found.values()))[0]
        needs = {node_id: footprint(self.nodes[node_id], devices) for node_id, devices in found.items()}

        def effort(node_id: str) -> tuple[bool, bool, int, int]:
            """Devices idle from the first holder's end to the last's, so the fewer that must end the better."""
            devices = needs[node_id]
            spare = len(devices) - request.count if example.is_gpu else 0
            holders = Counter(self.taken[d.uuid] for d in devices if d.uuid in self.taken)
            outside = sum(device.uuid in self.cluster.held_elsewhere for device in devices)
            missing = holders.total() - spare
            freed = accumulate(sorted(holders.values(), reverse=True), initial=0)
            ends = sum(total < missing for total in freed)
            # There is no telling when those outside will let go.
            return holders[_TENANTS] > spare, holders[_TENANTS] + outside > spare, ends, missing

        node_id = min(found, key=effort)
        causes = list(dict.fromkeys(self.taken[d.uuid] for d in needs[node_id] if d.uuid in self.taken))
        one = found[node_id][0]
        wanted = f"{request.count} × {one.kind}" if one.is_gpu and not request.uuid else one.label
        reason = f"waiting for {wanted}; on {self.nodes[node_id].hostname}: {', '.join(causes[:3])}"
        reason += f" and {len(causes) - 3} more" if len(causes) > 3 else ""

        # Small claims would take each device as it came free. So one node drains for the first large claim;
        # only one of a kind, so that the others stay busy, and not one that another Ray job may keep for good.
        large = request.count > 1 or not example.is_gpu
        if not large or example.kind in self.draining_kinds or effort(node_id)[0]:
            return Waiting(reason=reason)
        self.draining_kinds.add(example.kind)
        for device in needs[node_id]:
            self.taken.setdefault(device.uuid, f"kept for {request.owner} ({request.purpose})")
        return Waiting(reason=reason, node_id=node_id)
