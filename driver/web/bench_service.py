"""The server's one benchmark at a time, on a device of its own host."""

import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from pydantic import Field

from ...core.bench.refusal import Code, Refusal
from ...core.bench.report import Report
from ...core.bench.selection import select_devices
from ...core.bench.spec import Bench, BenchFile, Devices
from ...core.devices import Device
from ...core.errors import FleettuneError, InputError
from ...core.ledger import Ledger
from ...core.record import Record, Spec
from ...workers.bench.models import find_in_folder
from ...workers.bench.prepare import refusal_before_running
from ...workers.device_lock import holders_of
from ...workers.inventory import local_node
from ...workers.occupancy import check_unoccupied
from ..bench.archive import list_reports
from ..bench.events import BenchResult
from ..bench.job import Progress, Update
from .errors import ApiError, ErrorCode, Problem

COOLDOWN_S = 60

Runner = Callable[[BenchFile, Progress, Callable[[], bool]], BenchResult]


class BenchRequest(Spec):
    model_name: str = Field(min_length=1, max_length=1024)
    """A model of the models folder."""
    device: str | None = Field(None, max_length=200)
    """The UUID of a device of the server's host. By default its first."""
    force: bool = False
    """Measure again, whatever is cached."""


class BenchStatus(Record):
    channel: Literal["bench"] = "bench"
    model_name: str
    state: Literal["queued", "running", "done", "error"]
    progress: str | None = None
    error: Problem | None = None
    report: Report | None = None


class BenchService:
    def __init__(
        self, folder: Path, ledger: Ledger, run: Runner, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.ledger = ledger
        self.listeners: set[Callable[[BenchStatus], None]] = set()
        """Called from any thread."""
        self.current: BenchStatus | None = None
        self._folder, self._run, self._clock = folder, run, clock
        self._statuses: dict[str, BenchStatus] = {}
        self._admission = threading.Lock()
        self._busy_with: str | None = None
        self._ended_at = -math.inf
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()

    def start(self, request: BenchRequest) -> BenchStatus:
        name = self._known_name(request.model_name)
        with self._admission:
            if self._busy_with:
                raise ApiError("CONFLICT", f"The device is busy with the benchmark of {self._busy_with}.")
            if (wait_s := math.ceil(max(self._ended_at + COOLDOWN_S - self._clock(), 0))) > 0:
                raise ApiError("COOLDOWN", f"Try again in {wait_s} s.", {"Retry-After": str(wait_s)})
            self._busy_with = name
        try:
            bench = self._admitted(name, request)
        except BaseException:
            self._busy_with = None
            raise
        queued = self._publish(BenchStatus(model_name=name, state="queued"))
        self._thread = threading.Thread(target=self._work, args=(name, bench))
        self._thread.start()
        return queued

    def status(self, model_name: str) -> BenchStatus:
        """Of the model's last benchmark here, or else its last report in the ledger."""
        name = model_name if model_name in self._statuses else self._known_name(model_name)
        if name in self._statuses:
            return self._statuses[name]
        for report in list_reports(self.ledger, Path(name).name, local_node().hostname, limit=20):
            if report.model_name == Path(name).name:
                report = report.replace(cached=True, age_s=max(time.time() - report.at, 0))
                return BenchStatus(model_name=name, state="done", report=report)
        raise ApiError("NOT_FOUND", f"{name} has not been benchmarked on this host.")

    def close(self) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join()

    def _known_name(self, given: str) -> str:
        if given.startswith(("/", "~")) or ".." in given.replace("\\", "/").split("/"):
            raise ApiError("BAD_INPUT", "model_name is a name inside the models folder, not a path.")
        try:
            return find_in_folder(given, self._folder).path.relative_to(self._folder).as_posix()
        except InputError as error:
            raise ApiError("NOT_FOUND", str(error)) from None

    def _admitted(self, name: str, request: BenchRequest) -> Bench:
        """Raises what can be known before the job starts."""
        try:
            here = local_node()
            wanted = Devices(local=True, uuids=[request.device] if request.device else [])
            ((_, device),) = select_devices([here], wanted, here.hostname)
            _check_free(device)
            bench = Bench(
                models=[str(self._folder / name)],
                devices=wanted.replace(uuids=[device.uuid]),
                deadline_minutes=0,
                force=request.force,
            )
            refusal = refusal_before_running(bench, device)
        except FleettuneError as error:
            refusal = Refusal.of(error)
        if refusal:
            raise ApiError(_api_code(refusal.code), refusal.message)
        return bench

    def _work(self, name: str, bench: Bench) -> None:
        def progress(update: Update) -> None:
            if update.kind == "step":
                self._publish(BenchStatus(model_name=name, state="running", progress=update.text))

        try:
            result = self._run(BenchFile(name="api", bench=bench), progress, self._closing.is_set)
            report = next(iter(result.reports), None)
            refusal = result.skipped[0].refusal if result.skipped else None
        except Exception as error:  # Clients are waiting for a last word.
            report, refusal = None, Refusal.of(error)
        problem = refusal and Problem(code=_api_code(refusal.code), message=refusal.message)
        with self._admission:
            self._ended_at, self._busy_with = self._clock(), None
            self._publish(
                BenchStatus(
                    model_name=name, state="error" if problem else "done", error=problem, report=report
                )
            )

    def _publish(self, status: BenchStatus) -> BenchStatus:
        self._statuses[status.model_name] = status
        self.current = status if status.state in ("queued", "running") else None
        for listener in list(self.listeners):
            listener(status)
        return status


def _api_code(code: Code) -> ErrorCode:
    return "CONFLICT" if code == "DEADLINE" else code


def _check_free(device: Device) -> None:
    if holder := holders_of([device]).get(device.uuid):
        raise ApiError("CONFLICT", f"{device.name} is held by {holder}.")
    if device.is_gpu and not device.logical:
        check_unoccupied(device)
