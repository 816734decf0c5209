"""The list of runs as an admin reads it: what is live first, and one line on what each is doing."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import get_args

from ...core.confirmation import Interval
from ...core.ledger import RunKind, RunState, RunSummary
from ..reports.document import Cell
from ..study.wording import counted, figure, percent

PAGE_ROWS = 100
_LIVE = ("running", "queued")
_SEARCHED = ("model", "engine", "device")


@dataclass(frozen=True)
class Listing:
    runs: list[RunSummary]
    """Those on this page."""
    matches: int
    counts: dict[RunState, int]
    """Of all that match the search, whatever their state."""
    page: int
    pages: int
    gpus_held: int
    gpus_wanted: int


def listing(runs: list[RunSummary], search: str, state: RunState | None, page: int) -> Listing:
    def text(run: RunSummary) -> str:
        return " ".join([run.name, *(str(run.details.get(key) or "") for key in _SEARCHED)]).casefold()

    found = [run for run in runs if all(word in text(run) for word in search.casefold().split())]
    counts = Counter(run.state for run in found)
    live = [run.details for run in found if run.state in _LIVE]
    # Live runs are not in the order of their last event, or rows would jump under the pointer.
    shown = sorted(
        (run for run in found if state in (None, run.state)),
        key=lambda run: (0, -run.created_at) if run.state in _LIVE else (1, -run.updated_at),
    )
    pages = max(math.ceil(len(shown) / PAGE_ROWS), 1)
    page = min(page, pages)
    return Listing(
        runs=shown[(page - 1) * PAGE_ROWS : page * PAGE_ROWS],
        matches=len(shown),
        counts={each: counts[each] for each in get_args(RunState) if counts[each] or each == state},
        page=page,
        pages=pages,
        gpus_held=sum(each.get("gpus_held", 0) for each in live),
        gpus_wanted=sum(each.get("gpus_wanted", 0) for each in live),
    )


def subject(run: RunSummary) -> str:
    model, engine, device = (run.details.get(key) or "" for key in _SEARCHED)
    parts = (model.rstrip("/").rpartition("/")[2], engine, device.removeprefix("NVIDIA "))
    return " · ".join(filter(None, parts))


def activity(run: RunSummary) -> Cell:
    """A summary is as its driver last wrote it, so what it says of devices holds only while the run is live."""
    details = run.details
    if run.state not in _LIVE and details.get("error"):
        return Cell(details["error"], "bad")
    if run.state == "interrupted":
        return Cell("Its driver has stopped.", "warn", details.get("summary", ""))
    if run.state not in _LIVE:
        return Cell(details.get("summary") or (details.get("stop_reason") or "").replace("_", " "), "quiet")
    doing = [
        f"{held['purpose']} {held['phase']} on {held['hostname']}" for held in details.get("holding", [])
    ]
    if len(doing) > 2:
        doing = [f"{counted(len(doing), 'trial')} on {counted(details['gpus_held'], 'device')}"]
    waiting = "; ".join(dict.fromkeys(details.get("waiting_for", [])))
    if waiting and not doing:
        return Cell(waiting, "warn")
    return Cell(", ".join(doing) or details.get("summary", ""), note=waiting)


def best(run: RunSummary) -> Cell | None:
    details = run.details
    if not (rate := details.get("request_rate_per_gpu")):
        return None
    labels = ["simulated"] * details["simulated"] + ["unconfirmed"] * (not details["confirmed"])
    return Cell(figure(rate), note=", ".join(labels))


def gain(run: RunSummary) -> Cell | None:
    if not run.details.get("gain"):
        return None
    interval = Interval.model_validate(run.details["gain"])
    return Cell(percent(interval.value), note=f"{percent(interval.low)} to {percent(interval.high)}")


def spent(used: float | None, budget: float | None) -> Cell | None:
    if used is None:
        return None
    shown = str(used) if isinstance(used, int) else figure(used)
    return Cell(shown, note=f"of {budget:,g}" if budget else "")


def noun(kind: RunKind) -> str:
    return "studies" if kind == "study" else "bench jobs"
