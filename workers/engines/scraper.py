"""Reading an engine's metrics while a probe runs."""

import threading
from contextlib import suppress
from typing import Self

from ...core.engines.metrics import MetricNames, Scrape, parse_scrape, summarise
from ...core.probe import EngineMetrics
from .endpoint import Endpoint

_EVERY_S = 1.0


def scrape(endpoint: Endpoint, names: MetricNames | None) -> Scrape | None:
    if names and (page := endpoint.get("/metrics")):
        with suppress(ValueError):
            return parse_scrape(page, names) or None
    return None


class Scraper:
    """Nothing is counted before `begin`, so that a probe's primers stay out of its figures."""

    def __init__(self, endpoint: Endpoint, names: MetricNames | None) -> None:
        self._endpoint, self._names = endpoint, names
        self._scrapes: list[Scrape] = []
        self._begun, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._begun.set()
        self._thread.join()

    def begin(self) -> None:
        self._begun.set()

    def finish(self) -> EngineMetrics | None:
        self._take()
        return summarise(self._scrapes, self._names) if self._names else None

    def _run(self) -> None:
        self._begun.wait()
        while not self._ended.is_set():
            self._take()
            self._ended.wait(_EVERY_S)

    def _take(self) -> None:
        if values := scrape(self._endpoint, self._names):
            self._scrapes.append(values)
