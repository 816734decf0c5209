import queue

import pytest
from fastapi.testclient import TestClient

from fleettune.cluster.ledger.memory import MemoryLedger
from fleettune.driver.bench.events import BenchResult
from fleettune.driver.bench.job import Update
from fleettune.driver.web.app import create_app
from fleettune.driver.web.bench_service import BenchService


class Api:
    """The real app and admission checks, around a job that ends with whatever is put in `endings`."""

    def __init__(self, folder, cluster=None):
        """`cluster` is the view that the allocator would give, or the error in its place."""
        self.folder, self.ledger, self.now, self.cluster = folder, MemoryLedger(), 0, cluster
        self.endings, self.specs = queue.Queue(), []
        self._watch = None if cluster is None else self._view
        self.service = BenchService(folder, self.ledger, self._run, self._watch, clock=lambda: self.now)

    def app(self, token=None):
        return create_app(self.service, self._watch, token)

    def client(self, token=None):
        return TestClient(self.app(token), base_url="http://127.0.0.1:8642")

    def _view(self):
        if isinstance(self.cluster, Exception):
            raise self.cluster
        return self.cluster

    def _run(self, spec, progress, stop):
        self.specs.append(spec)
        progress(Update("step", "prompt run 1/5"))
        ending = self.endings.get()
        if isinstance(ending, Exception):
            raise ending
        return BenchResult(
            name="api", state="done", devices=1, devices_measured=1, reports=[ending], skipped=[]
        )


@pytest.fixture
def make_api(tmp_path):
    made = []

    def make(cluster=None):
        made.append(Api(tmp_path / "models", cluster))
        return made[-1]

    yield make
    for api in made:
        api.endings.put(RuntimeError("the test has ended"))
        api.service.close()


@pytest.fixture
def api(make_api):
    return make_api()
