"""Prometheus metrics. All come from the ledger, so they cover every driver and outlast a restart."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, get_args

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..core.bench.health import FleetHealth
from ..core.bench.report import TESTS
from ..core.errors import FleettuneError
from ..core.ledger import Ledger, RunKind, RunState, RunSummary
from .bench.fleet_health import fleet_health

if TYPE_CHECKING:
    from fastapi import APIRouter

_RECENT_S = 86_400
"""A study that has ended keeps its own series for this long, which bounds their number."""
_HEALTH_KEPT_S = 60
_STUDY_GAUGES = {
    "gpus_held": "Devices that the study holds.",
    "gpus_wanted": "Devices that the study's trials wait for.",
    "gpu_seconds": "GPU time that the study has used.",
    "trials": "Trials that the study has started.",
    "resumes": "Times that the study has been resumed.",
}


class LedgerCollector(Collector):
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._health: tuple[object, FleetHealth] | None = None

    def collect(self) -> Iterator[Metric]:
        try:
            runs = self._ledger.summaries()
            found = [*_runs(runs), *_studies(runs), *_devices(self._fleet_health(runs))]
        except FleettuneError:
            found = []
        yield _gauge("ledger_up", "Whether the ledger could be read.", [], [([], bool(found))])
        yield from found

    def _fleet_health(self, runs: Sequence[RunSummary]) -> FleetHealth:
        """It reads every bench job's index, so not at each scrape."""
        key = (
            [(run.name, run.updated_at) for run in runs if run.kind == "bench"],
            time.time() // _HEALTH_KEPT_S,
        )
        if self._health is None or self._health[0] != key:
            self._health = key, fleet_health(self._ledger)
        return self._health[1]


def exposition(collector: LedgerCollector) -> bytes:
    registry = CollectorRegistry()
    registry.register(collector)
    return generate_latest(registry)


def metrics_routes(ledger: Ledger) -> "APIRouter":
    from fastapi import APIRouter, Response

    router, collector = APIRouter(), LedgerCollector(ledger)

    @router.get("/metrics", response_class=Response)
    def metrics() -> Response:
        """Prometheus metrics."""
        return Response(exposition(collector), media_type=CONTENT_TYPE_LATEST)

    return router


def _gauge(name: str, text: str, labels: list[str], samples: Iterable[tuple[list[str], float]]) -> Metric:
    family = GaugeMetricFamily(f"fleettune_{name}", text, labels=labels)
    for values, value in samples:
        family.add_metric(values, float(value))
    return family


def _runs(runs: Sequence[RunSummary]) -> Iterator[Metric]:
    counts = Counter((run.kind, run.state) for run in runs)
    states = [
        ([kind, state], counts[kind, state]) for kind in get_args(RunKind) for state in get_args(RunState)
    ]
    yield _gauge("runs", "Runs in the ledger.", ["kind", "state"], states)
    done = {
        run.kind: run.updated_at
        for run in sorted(runs, key=lambda run: run.updated_at)
        if run.state == "done"
    }
    last = [([str(kind)], at) for kind, at in done.items()]
    yield _gauge("last_done_timestamp_seconds", "When a run last finished.", ["kind"], last)


def _studies(runs: Sequence[RunSummary]) -> Iterator[Metric]:
    shown = {}
    for run in runs:
        live = run.state in ("queued", "running")
        if run.kind == "study" and (live or time.time() - run.updated_at < _RECENT_S):
            # A killed driver's summary still lists what it held.
            holds = {} if run.state == "running" else {"gpus_held": 0}
            shown[run.name] = run, run.details | holds | ({} if live else {"gpus_wanted": 0})
    for key, text in _STUDY_GAUGES.items():
        samples = [([name], details.get(key, 0)) for name, (_, details) in shown.items()]
        yield _gauge(f"study_{key}", text, ["study"], samples)
    states = [([name, run.state], 1) for name, (run, _) in shown.items()]
    yield _gauge("study_state", "1 for the study's state.", ["study", "state"], states)
    events = [([name], run.updated_at) for name, (run, _) in shown.items()]
    yield _gauge("study_last_event_timestamp_seconds", "When the study last wrote.", ["study"], events)
    rates = [
        ([name, *(str(details[mark]).lower() for mark in ("simulated", "confirmed"))], rate)
        for name, (_, details) in shown.items()
        if (rate := details.get("request_rate_per_gpu"))
    ]
    labels = ["study", "simulated", "confirmed"]
    yield _gauge(
        "study_request_rate_per_gpu", "The best config's requests per second per GPU.", labels, rates
    )


def _devices(health: FleetHealth) -> Iterator[Metric]:
    labels = ["device", "host", "card"]
    named = [([device.device_id, device.host, device.name], device) for device in health.devices]
    off = [(names, device.off) for names, device in named]
    yield _gauge("device_off", "Whether `bench fleet` finds the device off.", labels, off)
    flags = [([*names, flag], 1) for names, device in named for flag in dict.fromkeys(device.flags)]
    yield _gauge("device_flag", "1 for each of the device's flags.", [*labels, "flag"], flags)
    speeds = [
        ([*names, result.model_name, result.settings, result.series, result.ran_on, test], figure.mean)
        for names, device in named
        for result in device.results
        for test in TESTS
        if (figure := getattr(result, test))
    ]
    labels = [*labels, "model", "settings", "series", "ran_on", "test"]
    yield _gauge("device_tokens_per_second", "The device's newest llama-bench figure.", labels, speeds)
