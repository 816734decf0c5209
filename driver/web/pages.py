"""The dashboard. Pages are made here, and a small script fetches each again to keep it live."""

import hashlib
import threading
import time
from collections import Counter
from collections.abc import Hashable
from functools import cache, lru_cache
from importlib.resources import files
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import HTMLResponse
from jinja2 import Environment
from markupsafe import Markup

from ...core.bench.spec import duration_text
from ...core.ledger import RunKind, RunState
from ..reports.api import document_of
from ..reports.document import as_cell, state_badge
from ..reports.fleet_report import read_fleet_report
from ..reports.html import html_templates, render_body, stylesheet
from ..study.wording import counted, describe_time, printable
from . import overview
from .admission import device_choices
from .bench_service import BenchService
from .errors import ApiError
from .holders import Watch, read_holders
from .run_routes import CAN_BE_CANCELLED, PREFIXES, find_run, read_report

_KEPT_REPORTS = 32
_MOST_NAMED = 12
_FLEET_AGES_S = 600
"""Devices go stale with no new event, so the fleet's report is made again this often."""


@cache
def _templates() -> Environment:
    environment = html_templates(__package__)
    environment.filters |= {
        "as_cell": as_cell,
        "badge": state_badge,
        "counted": counted,
        "duration": duration_text,
        "segment": lambda name: quote(name, safe=""),
        "utc": describe_time,
    }
    environment.globals |= {"overview": overview, "api": PREFIXES, "can_be_cancelled": CAN_BE_CANCELLED}
    return environment


def _page(request: Request, template: str, status: int = 200, **values: Any) -> Response:
    body = printable(_templates().get_template(template).render(url=request.url, **values)).encode()
    version = f'"{hashlib.sha256(body).hexdigest()[:16]}"'
    if status == 200 and request.headers.get("if-none-match") == version:
        return Response(status_code=304, headers={"ETag": version})
    return HTMLResponse(body, status, {"ETag": version})


def error_page(request: Request, error: ApiError) -> Response:
    return _page(request, "error.html", error.status, problem=error.problem)


def page_routes(bench: BenchService, watch: Watch | None) -> APIRouter:
    router, ledger, drawing = APIRouter(include_in_schema=False), bench.ledger, threading.Lock()

    @lru_cache(_KEPT_REPORTS)
    def _drawn(name: str | None, version: Hashable) -> Markup:
        report = read_fleet_report(ledger) if name is None else read_report(ledger, find_run(ledger, name))
        return render_body(document_of(report))

    def report_body(name: str | None, version: Hashable) -> Markup:
        # Charts take about a second. One at a time, so that ten viewers of a study cost what one does.
        with drawing:
            return _drawn(name, version)

    def add_listing(path: str, kind: RunKind) -> None:
        @router.get(path)
        def runs(
            request: Request,
            q: Annotated[str, Query(max_length=200)] = "",
            state: RunState | None = None,
            page: Annotated[int, Query(ge=1)] = 1,
        ) -> Response:
            listing = overview.listing(ledger.summaries(kind), q, state, page)
            return _page(request, "runs.html", kind=kind, listing=listing, q=q, state=state, ledger=ledger)

    add_listing("/", "study")
    add_listing("/jobs", "bench")

    @router.get("/runs/{name}")
    def run(request: Request, name: str) -> Response:
        found = find_run(ledger, name)
        # A run exists for a moment before its first event does.
        body = report_body(name, (found.updated_at, found.state)) if found.details else None
        return _page(request, "run.html", run=found, body=body)

    @router.get("/devices")
    def devices(request: Request) -> Response:
        holders = read_holders(ledger, watch)
        held = Counter(slot.owner for slot in holders.slots if slot.owner)
        most_held = [(owner, count) for owner, count in held.most_common(_MOST_NAMED) if count > 1]
        known = {run.name for run in ledger.summaries()}
        return _page(request, "devices.html", holders=holders, most_held=most_held, known=known)

    @router.get("/fleet")
    def fleet(request: Request) -> Response:
        jobs = tuple((job.name, job.updated_at) for job in ledger.summaries("bench"))
        body = report_body(None, (jobs, time.time() // _FLEET_AGES_S))
        return _page(request, "fleet.html", body=body, bench=bench, choices=device_choices(watch))

    @router.get("/dashboard.css")
    def css() -> Response:
        return Response(stylesheet() + _asset("dashboard.css"), media_type="text/css")

    @router.get("/dashboard.js")
    def script() -> Response:
        return Response(_asset("dashboard.js"), media_type="text/javascript")

    return router


def _asset(name: str) -> str:
    return files(__package__).joinpath("templates", name).read_text("utf-8")
