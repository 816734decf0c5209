"""A cluster's devices, for one driver."""

import secrets
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from ..cluster import ray_accounts
from ..cluster.allocator_client import AllocatorClient
from ..cluster.board import FAULT_LIMIT, SET_ASIDE_S
from ..cluster.claims import Claim, Refusal, Report, Snapshot, Waiting
from ..cluster.eligibility import all_devices, describe, options
from ..core.devices import DeviceBusy, DeviceRequest, Grant, Node, WorkerLost
from ..core.errors import FleettuneError, InputError
from ..workers.actor import run_on_node
from ..workers.inventory import survey
from .actor_pool import ActorPool
from .lease import Lease, fetch, pack
from .seating import Held, Unusable, take_seat

Result = TypeVar("Result")

_POLL_S = 0.2
_PREPARE_HOLD_S = 3
"""A grant is kept this long while its node is prepared. After that, others get the devices meanwhile."""
_RETURN_S = 600
"""How long to wait when the last node that could serve a request has left."""
_LOST_WORKER_LIMIT = 5


class Fleet:
    """Thread-safe. Every method blocks."""

    def __init__(self) -> None:
        self._allocator = AllocatorClient(survey)
        self._actors = ActorPool()
        self._run_on_node = ray.remote(run_on_node)
        self._nodes: dict[str, Node] = {}
        self._leases: dict[str, Lease] = {}
        self._kinds: dict[tuple[str, str | None, float | None], str] = {}
        self._familiar: set[str] = set()
        self._faults: dict[str, list[tuple[str, float]]] = {}
        self._closed = False

    def nodes(self) -> list[Node]:
        """Those that have devices to give."""
        nodes, failures = self._allocator.nodes()
        if failures and not nodes:
            raise FleettuneError(f"No node could list its devices. {next(iter(failures.values()))}")
        self._nodes = self._nodes | {node.id: node for node in nodes}
        return sorted(nodes, key=lambda node: (node.hostname, node.id))

    def unreadable_nodes(self) -> list[str]:
        """Those that could not list their devices, each with the error."""
        return list(self._allocator.nodes()[1].values())

    def snapshot(self) -> Snapshot:
        """Who holds each device, who waits and for what, and what is set aside, across the cluster."""
        return self._allocator.snapshot()

    def call(self, node_id: str, function: Callable[..., Result], *args: Any) -> Result:
        """Runs a function on a node, holding no device."""
        task, work = self._run_on_node.options(**ray_accounts.on_node(node_id)), pack(function, args)
        where = self._nodes[node_id].hostname if node_id in self._nodes else f"node {node_id[:8]}"
        result: Result = fetch(lambda: task.remote(work), where, lambda: self._closed)
        return result

    def report_launch(self, node_id: str, node_fault: str | None) -> None:
        """`node_fault` says why a launch failed, where the node was to blame and not the config."""
        if node_fault is None:
            self._faults.pop(node_id, None)
        else:
            self._faults.setdefault(node_id, []).append((node_fault, time.monotonic()))
        kind = "launched" if node_fault is None else "launch_failed"
        self._allocator.report(Report(kind=kind, subject=node_id, reason=node_fault or ""))

    def acquire(
        self,
        request: DeviceRequest,
        *,
        prepare: Callable[[Node], object] | None = None,
        on_wait: Callable[[str], None] = lambda reason: None,
        give_up: Callable[[], bool] = lambda: False,
    ) -> Lease | None:
        """Waits for the devices, calling `on_wait` whenever the reason changes. None once `give_up` says so.

        `prepare` runs here, once for each node that is chosen, before any device of it is held. Raises
        InputError if no node can ever meet the request, and DeviceBusy if all that could are unusable.
        """
        if request.count < 1:
            raise InputError(f"{request.owner} asks for {request.count} devices; it needs at least one.")
        family = request.owner, request.gpu, request.min_memory_gib
        claim = Claim(ticket="", request=request, since=time.time(), refused=self._on_failing_nodes())
        reasons: list[str] = []
        lost_workers = 0

        def tell(reason: str) -> None:
            if reasons != [reason]:
                reasons[:] = [reason]
                on_wait(reason)

        def stop() -> bool:
            return self._closed or give_up()

        while not stop():
            claim = claim.replace(
                ticket=secrets.token_hex(8),
                request=request.replace(kind=request.kind or self._kinds.get(family)),
                familiar=list(self._familiar),
            )
            lease, reports = None, []
            try:
                if not (grant := self._wait_for_grant(claim, tell, stop)):
                    break
                if not request.uuid:
                    self._kinds.setdefault(family, grant.devices[0].kind)
                node = self._node(grant)
                if node.id not in claim.prepared:
                    in_time = self._prepare(claim, node, prepare, stop)
                    claim = claim.replace(prepared=[*claim.prepared, node.id])
                    if not in_time:
                        continue
                lease = self._seat(claim, node, grant, stop)
                return lease
            except Held as held:
                reports = [
                    Report(kind="held", subject=uuid, reason=why) for uuid, why in held.reasons.items()
                ]
            except Unusable as unusable:
                reports = [Report(kind="unusable", subject=unusable.uuid, reason=unusable.reason)]
                claim = claim.replace(refused={**claim.refused, unusable.uuid: unusable.reason})
            except WorkerLost:
                if stop():
                    break
                # An idle actor or its node has gone, and the allocator may not know yet.
                if (lost_workers := lost_workers + 1) > _LOST_WORKER_LIMIT:
                    raise
                time.sleep(_POLL_S * lost_workers)
            finally:
                if lease is None:
                    self._allocator.remove(claim.ticket, *reports)
        return None

    def _on_failing_nodes(self) -> dict[str, str]:
        """The allocator offers a node that is set aside as a last resort. We decline if we saw it fail."""
        return {
            device.uuid: f"{node.hostname} is set aside: {len(faults)} launches failed in a row ({faults[-1][0]})."
            for node_id, faults in list(self._faults.items())
            if len(faults) >= FAULT_LIMIT and time.monotonic() - faults[-1][1] < SET_ASIDE_S
            if (node := self._nodes.get(node_id))
            for device in all_devices(node)
        }

    def _wait_for_grant(
        self, claim: Claim, tell: Callable[[str], None], stop: Callable[[], bool]
    ) -> Grant | None:
        self._allocator.add(claim)
        request, gone_at = claim.request, None
        while not stop():
            match self._allocator.answer(claim.ticket, _POLL_S):
                case Grant() as grant:
                    return grant
                case Refusal(reason=reason, busy=True):
                    raise DeviceBusy(reason, request.uuid or "")
                case Refusal() if not request.uuid and options(request, list(self._nodes.values())):
                    gone_at = gone_at or time.monotonic()
                    if time.monotonic() - gone_at > _RETURN_S:
                        raise FleettuneError(
                            f"The last node with {describe(request)} left and has not returned."
                        )
                    tell(f"waiting for a node with {describe(request)} to come back")
                case Refusal(reason=reason):
                    failures = "".join(f" Left out: {failure}" for failure in self.unreadable_nodes())
                    raise InputError(reason + failures)
                case Waiting(reason=reason, node_id=node_id):
                    gone_at = None
                    tell(reason)
                    if node_id:
                        self._actors.warm(node_id)
        return None

    def _node(self, grant: Grant) -> Node:
        if grant.node_id not in self._nodes:
            self.nodes()
        if grant.node_id not in self._nodes:
            raise WorkerLost(f"{grant.hostname} left the cluster.")
        return self._nodes[grant.node_id]

    def _prepare(
        self, claim: Claim, node: Node, prepare: Callable[[Node], object] | None, stop: Callable[[], bool]
    ) -> bool:
        """False if it took so long that the grant went back."""
        self._actors.warm(node.id)
        if prepare is None:
            return True
        gave_back: list[bool] = []
        timer = threading.Timer(
            _PREPARE_HOLD_S, lambda: gave_back.append(self._allocator.remove(claim.ticket))
        )
        timer.start()
        try:
            prepare(node)
        finally:
            timer.cancel()
            timer.join()
        return not gave_back and not stop()

    def _seat(self, claim: Claim, node: Node, grant: Grant, stop: Callable[[], bool]) -> Lease:
        actor = self._actors.take(node.id)
        try:
            warnings, group = take_seat(actor, claim, node, grant, stop)
        except (Held, Unusable):
            self._actors.put(node.id, actor)
            raise
        except BaseException:
            ray.kill(actor)
            raise

        def on_release(stuck: dict[str, str], reusable: bool) -> None:
            del self._leases[claim.ticket]
            if reusable:
                self._actors.put(node.id, actor)
            else:
                ray.kill(actor)
            ray.util.remove_placement_group(group)
            reports = [Report(kind="unusable", subject=uuid, reason=why) for uuid, why in stuck.items()]
            self._allocator.remove(claim.ticket, *reports)

        self._allocator.report(*(Report(kind="usable", subject=device.uuid) for device in grant.devices))
        self._familiar.add(node.id)
        lease = self._leases[claim.ticket] = Lease(grant, actor, warnings, on_release)
        return lease

    def close(self) -> None:
        self._closed = True
        releases = [
            threading.Thread(target=lease.release, daemon=True) for lease in list(self._leases.values())
        ]
        for release in releases:
            release.start()
        for release in releases:
            release.join()
        self._actors.close()
        self._allocator.close()
