"""A study's inputs: recorded when it is queued, and compared when it is resumed."""

import hashlib
import json
import secrets
from dataclasses import dataclass
from pathlib import Path

from ...core.errors import FleettuneError, InputError
from ...core.ledger import Ledger, Writer
from ...core.spec import Study
from ...core.specfile import read_document
from ...core.traces.workload import Workload, load_workload
from . import events as ev
from .result import summary_details
from .state import StudyState


@dataclass(frozen=True)
class CheckedStudy:
    """A study whose file and trace have been read without fault."""

    study: Study
    workload: Workload
    source: Path | None = None
    notes: tuple[str, ...] = ()


def is_virtual(study: Study) -> bool:
    return study.engine.kind == "simulated" and study.engine.simulated.clock == "virtual"


def _digest(source: Path) -> str:
    """Of what the file says, so that a comment may change."""
    return hashlib.sha256(json.dumps(read_document(source), sort_keys=True, default=str).encode()).hexdigest()


def queued_event(checked: CheckedStudy) -> ev.StudyQueued:
    workload, source = checked.workload, checked.source
    return ev.StudyQueued(
        study=checked.study,
        source=str(source) if source else None,
        source_digest=_digest(source) if source else None,
        profile=workload.profile,
        trace_hash=workload.trace_hash,
        held_out=workload.held_out,
        salt=secrets.randbits(48),
        notes=[*checked.notes, *workload.notes],
    )


def queue_study(writer: Writer, checked: CheckedStudy) -> StudyState:
    queued = queued_event(checked)
    state = StudyState(queued, notes=list(queued.notes))
    rows = checked.workload.to_bytes()
    writer.append(queued.model_dump(mode="json"), "queued", summary_details(state), rows)
    return state


def stored_workload(ledger: Ledger, name: str) -> Workload:
    rows = ledger.rows(name, 1)
    if rows is None:
        raise FleettuneError(f"The ledger has no workload for '{name}'.")
    return Workload.from_bytes(rows)


def refuse_changed_files(name: str, queued: ev.StudyQueued) -> None:
    """A file that is not on this host is no obstacle: the ledger holds the study and its workload."""
    study, trace = queued.study, queued.study.workload.trace
    again = "Run `tune` for a new numbered run."
    if (
        queued.source
        and Path(queued.source).exists()
        and _digest(Path(queued.source)) != queued.source_digest
    ):
        raise InputError(f"Cannot resume '{name}': the spec in {queued.source} has changed. {again}")
    if isinstance(trace, str) and Path(trace).exists():
        now = load_workload(study.workload, study.model)
        if now.trace_hash != queued.trace_hash:
            raise InputError(f"Cannot resume '{name}': the trace {trace} has changed. {again}")
