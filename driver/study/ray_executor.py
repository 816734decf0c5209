"""Runs a study's launches on the fleet: one thread for each, speaking to a device-exclusive actor."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...core.devices import DeviceRequest
from ...core.engines.facts import Failure
from ...core.errors import FleettuneError
from ...core.probe import ProbePlan
from ...core.trial import Trial
from ...workers.engines.session import EngineSession
from . import events as ev
from .executor import Report, launch_report, probe_report
from .hardware import NodePreparer
from .llm import ask
from .setup import Setup

if TYPE_CHECKING:
    from ..fleet import Fleet, Lease

POLL_S = 0.1
CLOSE_GRACE_S = 30


@dataclass
class _Launch:
    name: str
    trial: Trial
    plans: queue.SimpleQueue[ProbePlan | None] = field(default_factory=queue.SimpleQueue)
    ended: threading.Event = field(default_factory=threading.Event)
    released: threading.Event = field(default_factory=threading.Event)


class RayExecutor:
    def __init__(self, setup: Setup, fleet: Fleet, owner: str, nodes: NodePreparer) -> None:
        self._setup = setup
        self._fleet = fleet
        self._owner = owner
        self._nodes = nodes
        self._launches: dict[str, _Launch] = {}
        self._reports: queue.SimpleQueue[Report | Exception] = queue.SimpleQueue()

    def start(self, order: ev.Event) -> None:
        match order:
            case ev.TrialStarted() | ev.TurnStarted():
                launch = self._launches[order.launch] = _Launch(order.launch, order.trial)
                self._in_thread(lambda: self._hold_devices(launch))
            case ev.ProbeStarted():
                self._launches[order.launch].plans.put(order.plan)
            case ev.LaunchEnded():
                self._end(self._launches[order.launch])
            case ev.LlmAsked() if llm := self._setup.study.llm:
                self._in_thread(lambda: self._reports.put(Report(ask(llm, order.question))))

    def next_report(self) -> Report | None:
        try:
            report = self._reports.get(timeout=POLL_S)
        except queue.Empty:
            return None
        if isinstance(report, Exception):
            raise report
        event = report.event
        if isinstance(event, ev.DevicesReleased):
            del self._launches[event.launch]
        elif isinstance(event, ev.EngineFailed | ev.EngineReady | ev.ProbeEnded):
            launch = self._launches.get(event.launch)
            # What an engine says while we end it is of our making.
            if launch is None or launch.ended.is_set():
                return None
        return report

    def close(self) -> None:
        for launch in self._launches.values():
            self._end(launch)
        for launch in self._launches.values():
            launch.released.wait(self._setup.study.engine.timeouts.stop_s + CLOSE_GRACE_S)
        self._launches.clear()

    def _end(self, launch: _Launch) -> None:
        launch.ended.set()
        launch.plans.put(None)

    def _in_thread(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._reports.put(error)

        threading.Thread(target=run, daemon=True).start()

    def _hold_devices(self, launch: _Launch) -> None:
        try:
            lease = self._acquire(launch)
            if lease:
                self._reports.put(Report(ev.DevicesGranted(launch=launch.name, grant=lease.grant)))
                # In a thread of its own, so that the release need not wait for a launch or a probe.
                self._in_thread(lambda: self._run_engine(launch, lease))
            launch.ended.wait()
            if lease:
                lease.release()
            self._reports.put(Report(ev.DevicesReleased(launch=launch.name)))
        finally:
            launch.released.set()

    def _acquire(self, launch: _Launch) -> Lease | None:
        device = self._nodes.device
        request = DeviceRequest(
            owner=self._owner,
            purpose=launch.name,
            count=launch.trial.gpus,
            gpu=None if device.is_gpu else "cpu",
            kind=device.kind,
        )
        return self._fleet.acquire(
            request,
            prepare=self._nodes,
            on_wait=lambda reason: self._reports.put(
                Report(ev.DevicesAwaited(launch=launch.name, reason=reason))
            ),
            give_up=launch.ended.is_set,
        )

    def _run_engine(self, launch: _Launch, lease: Lease) -> None:
        setup, node_id = self._setup, lease.grant.node_id
        launched = None
        try:
            label = f"{self._owner}-{launch.name}"
            lease.open(
                EngineSession, setup.study, setup.space.facts, setup.workload, launch.trial.config, label
            )
            launched = lease.call("launch")
            node_fault = (
                launched.message if isinstance(launched, Failure) and launched.kind == "node" else None
            )
            self._fleet.report_launch(node_id, node_fault)
            self._reports.put(launch_report(launch.name, launched))
            while plan := launch.plans.get():
                self._reports.put(probe_report(launch.name, lease.call("probe", plan)))
        except FleettuneError as error:
            # A lost worker or a busy device.
            if not launch.ended.is_set():
                failure = Failure(kind="node", phase="probe" if launched else "launch", message=str(error))
                self._fleet.report_launch(node_id, failure.message)
                self._reports.put(launch_report(launch.name, failure))
