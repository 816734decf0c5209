"""The short account of a run that is stored with its last event, so that look-ups need not read its reports."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import orjson

from ...core.bench.refusal import Code, Refusal
from ...core.bench.report import Report, digest
from ...core.bench.task import Outcome, Task
from ...core.ledger import Entry, RunState, Writer
from .events import ENDED, OUTCOME, STARTED, Started

INDEX_SEQ = "index_seq"
_DEVICE_TROUBLE: tuple[Code, ...] = ("FAILED", "TIMEOUT", "CONFLICT", "NOT_SUPPORTED", "DEADLINE")


class Line(NamedTuple):
    """One report."""

    seq: int
    id: str
    cache_key: str | None
    device_id: str
    host: str
    card: str
    model_name: str
    case: str
    """The same for a model and its flags, whatever the build."""
    series: str
    at: float
    pp512: float | None
    tg128: float | None
    trusted: bool


class Trouble(NamedTuple):
    """A device that gave a job no figure, or failed a case that another device ran."""

    device_id: str
    name: str
    host: str
    code: Code
    message: str


class Index(NamedTuple):
    lines: list[Line]
    troubles: list[Trouble]
    cluster: str | None
    seen: list[str]

    @classmethod
    def from_bytes(cls, data: bytes) -> "Index":
        lines, troubles, cluster, seen = orjson.loads(data)
        return cls(list(map(Line._make, lines)), list(map(Trouble._make, troubles)), cluster, seen)

    def to_bytes(self) -> bytes:
        return orjson.dumps(self, default=list)


def build_index(entries: Iterable[Entry]) -> Index:
    started, lines = None, []
    answered: list[Task] = []
    refused: dict[Task, Refusal] = {}
    for entry in entries:
        if entry.event["type"] == STARTED:
            started = Started.model_validate(entry.event)
        elif entry.event["type"] == OUTCOME:
            outcome = Outcome.model_validate(entry.event)
            if report := outcome.report:
                answered.append(outcome.task)
                refused.pop(outcome.task, None)  # It has been resumed.
                if not report.cached:
                    lines.append(_line(entry.seq, outcome.task, report))
            elif outcome.refusal and outcome.refusal.code in _DEVICE_TROUBLE:
                refused[outcome.task] = outcome.refusal
    if started is None:
        return Index(lines, [], None, [])
    devices, cases = {task.device_id for task in answered}, {(task.model, task.case) for task in answered}
    to_blame = {
        task.device_id: refusal
        for task, refusal in refused.items()
        if task.device_id not in devices or (task.model, task.case) in cases
    }
    troubles = [
        Trouble(target.device.uuid, target.device.name, target.host, refusal.code, refusal.message)
        for target in started.targets
        if (refusal := to_blame.get(target.device.uuid))
    ]
    return Index(lines, troubles, started.cluster, started.seen)


def _line(seq: int, task: Task, report: Report) -> Line:
    return Line(
        seq=seq,
        id=report.id,
        cache_key=None if report.fell_back else report.cache_key,
        device_id=report.device_id,
        host=report.host,
        card=report.card,
        model_name=report.model_name,
        case=digest(report.model_name, task.case.model_dump()) if report.device else report.series,
        series=report.series,
        at=report.at,
        pp512=report.pp512.mean if report.pp512 else None,
        tg128=report.tg128.mean if report.tg128 else None,
        trusted=report.trusted,
    )


def end_run(writer: Writer, entries: list[Entry], state: RunState, details: dict[str, Any]) -> None:
    """`entries` are all that the run has so far."""
    details = details | {INDEX_SEQ: len(entries) + 1}
    writer.append({"type": ENDED, "state": state}, state, details, build_index(entries).to_bytes())
