"""Studies, bench jobs, the fleet and its devices as JSON, and their reports as downloads."""

from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Response

from ...core.bench.health import FleetHealth
from ...core.bench.spec import duration_s
from ...core.errors import InputError
from ...core.ledger import Ledger, RunKind, RunState, RunSummary
from ..bench.events import BenchResult, bench_result
from ..bench.fleet_health import fleet_health
from ..reports.api import render
from ..reports.fleet_report import FleetReport, read_fleet_report
from ..reports.study_report import StudyReport, read_study_report
from ..study.result import StudyResult, read_result
from .errors import ApiError, documented
from .holders import Holders, Watch, read_holders

PREFIXES: dict[RunKind, str] = {"study": "/api/studies", "bench": "/api/bench/jobs"}
CAN_BE_CANCELLED: tuple[RunState, ...] = ("queued", "running", "interrupted")

_Format = Annotated[Literal["html", "markdown", "csv", "probes-csv", "json"], Query(alias="format")]
_FILES = {
    "html": ("html", "text/html"),
    "markdown": ("md", "text/markdown"),
    "csv": ("csv", "text/csv"),
    "probes-csv": ("probes.csv", "text/csv"),
    "json": ("json", "application/json"),
}


def find_run(ledger: Ledger, name: str, kind: RunKind | None = None) -> RunSummary:
    try:
        run = ledger.summary(name)
    except InputError as error:
        raise ApiError("NOT_FOUND", str(error)) from None
    if kind not in (None, run.kind):
        raise ApiError("NOT_FOUND", f"'{name}' is under {PREFIXES[run.kind]}.")
    return run


def read_report(ledger: Ledger, run: RunSummary) -> StudyReport | FleetReport:
    return (read_study_report if run.kind == "study" else read_fleet_report)(ledger, run.name)


def run_routes(ledger: Ledger, watch: Watch | None) -> APIRouter:
    router = APIRouter()

    @router.get("/api/studies/{name}", tags=["study"], responses=documented("NOT_FOUND"))
    def study(name: str) -> StudyResult:
        """As `fleettune status NAME --json` gives it."""
        return read_result(ledger, find_run(ledger, name, "study").name)

    @router.get("/api/bench/jobs/{name}", tags=["bench"], responses=documented("NOT_FOUND"))
    def bench_job(name: str) -> BenchResult:
        """Its reports, and the reason for each case that has none."""
        return bench_result(ledger, find_run(ledger, name, "bench").name)

    @router.get("/api/fleet", tags=["fleet"])
    def fleet(stale_after: Annotated[str, Query(max_length=30)] = "7d") -> FleetHealth:
        """Each device against its peers and its own history."""
        return fleet_health(ledger, duration_s(stale_after))

    @router.get("/api/fleet/report", tags=["fleet"], response_class=Response)
    def fleet_report(form: _Format = "html") -> Response:
        return _download(read_fleet_report(ledger), "fleet", form)

    @router.get("/api/devices", tags=["fleet"])
    def devices() -> Holders:
        """Who holds each device, and who waits."""
        return read_holders(ledger, watch)

    for kind, prefix in PREFIXES.items():
        router.include_router(_shared_routes(ledger, kind), prefix=prefix, tags=[kind])
    return router


def _shared_routes(ledger: Ledger, kind: RunKind) -> APIRouter:
    router = APIRouter()

    @router.get("")
    def list_runs(state: Annotated[list[RunState] | None, Query()] = None) -> list[RunSummary]:
        """Oldest first."""
        return [run for run in ledger.summaries(kind) if not state or run.state in state]

    @router.post("/{name}/cancel", status_code=202, responses=documented("NOT_FOUND", "CONFLICT"))
    def cancel(name: str) -> RunSummary:
        """Asks its driver to end it. `fleettune resume` can take it up again."""
        if (state := find_run(ledger, name, kind).state) not in (*CAN_BE_CANCELLED, "cancelled"):
            raise ApiError("CONFLICT", f"'{name}' has already ended: it is {state}.")
        ledger.request_cancel(name)
        return ledger.summary(name)

    @router.get("/{name}/report", response_class=Response, responses=documented("NOT_FOUND"))
    def report(name: str, form: _Format = "html") -> Response:
        return _download(read_report(ledger, find_run(ledger, name, kind)), name, form)

    return router


def _download(report: StudyReport | FleetReport, name: str, form: _Format) -> Response:
    suffix, media_type = _FILES[form]
    return Response(
        report.model_dump_json(indent=2) if form == "json" else render(report, form),
        media_type=media_type,
        headers={"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}.{suffix}"},
    )
