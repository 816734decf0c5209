"""One study from its file, or from its ledger, to its end."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...core.engines.facts import EngineFacts
from ...core.engines.space import Space
from ...core.errors import FleettuneError, InputError
from ...core.ledger import Fenced, Ledger, Writer
from ...core.sim.engine import simulated_facts
from ...core.spec import Study
from ...core.traces.workload import Workload
from . import budget
from . import events as ev
from .executor import Executor
from .hardware import NodePreparer, what_changed
from .inputs import CheckedStudy, is_virtual, queue_study, refuse_changed_files, stored_workload
from .loop import Journal, Observer, drive
from .ray_executor import RayExecutor
from .result import read_state
from .setup import Setup
from .state import StudyState
from .virtual_executor import VirtualExecutor

if TYPE_CHECKING:
    from ..fleet import Fleet


@dataclass
class StudyJob:
    writer: Writer
    state: StudyState
    workload: Workload
    resuming: bool = False

    @classmethod
    def new(cls, ledger: Ledger, checked: CheckedStudy) -> StudyJob:
        writer = ledger.create("study", checked.study.name)
        return cls(writer, queue_study(writer, checked), checked.workload)

    @classmethod
    def reopened(cls, ledger: Ledger, name: str) -> StudyJob:
        refuse_changed_files(name, read_state(ledger, name)[0].queued)
        writer = ledger.reopen(name)
        # Read again: until now another driver could have written.
        return cls(writer, read_state(ledger, name)[0], stored_workload(ledger, name), resuming=True)

    @property
    def study(self) -> Study:
        return self.state.queued.study

    def run(
        self, fleet: Callable[[], Fleet], interrupted: Callable[[], bool], observer: Observer | None
    ) -> None:
        """A fault is recorded in the ledger and then raised."""
        journal = Journal(self.writer, self.state, time.monotonic, observer)
        with contextlib.closing(self.writer):
            if self.state.ended and self.state.ended.state == "done":
                return
            try:
                setup, executor = self._prepare(journal, fleet)
                drive(setup, journal, executor, interrupted)
            except Fenced:
                raise
            except Exception as error:
                # A refusal to resume leaves the study as it was.
                if not self.resuming:
                    with contextlib.suppress(FleettuneError):
                        journal.record(ev.StudyEnded(state="failed", error=str(error) or repr(error)))
                raise

    def _prepare(self, journal: Journal, fleet: Callable[[], Fleet]) -> tuple[Setup, Executor]:
        known = self.state.facts
        executor: Executor
        if is_virtual(self.study):
            setup = self._setup(simulated_facts(self.study))
            executor = VirtualExecutor(setup)
            journal.clock = executor.clock
        else:
            nodes = NodePreparer(fleet(), self.study, known)
            setup = self._setup(nodes.facts)
            executor = RayExecutor(setup, fleet(), self.writer.name, nodes)
        if self.resuming:
            journal.record(ev.StudyResumed())
            self.resuming = False
        if known is None:
            notes = [*setup.space.notes, *_too_long(setup), budget.forecast(setup, self.state)]
            journal.record(ev.StudyPrepared(facts=setup.space.facts, notes=notes))
        return setup, executor

    def _setup(self, facts: EngineFacts) -> Setup:
        known = self.state.facts
        if known and (change := what_changed(known, facts)):
            raise InputError(
                f"Cannot resume '{self.writer.name}': {change}. Run `tune` for a new numbered run."
            )
        space = Space(self.study, known or facts, self.workload.longest_request_tokens)
        return Setup(self.study, space, self.workload)


def _too_long(setup: Setup) -> list[str]:
    limit = setup.space.context_tokens(setup.space.baseline)
    count = setup.workload.longer_than(limit) if limit else 0
    if not count:
        return []
    return [
        f"{count} requests are longer than the engine's context of {limit} tokens, and will count as misses. "
        "Raise the context, or leave them out with workload.max_input_tokens."
    ]
