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

    def __init__(self, folder):
        self.folder, self.ledger, self.now = folder, MemoryLedger(), 0
        self.endings = queue.Queue()
        self.service = BenchService(folder, self.ledger, self._run, clock=lambda: self.now)

    def client(self, token=None):
        return TestClient(create_app(self.service, token=token), base_url="http://127.0.0.1:8642")

    def _run(self, spec, progress, stop):
        progress(Update("step", "prompt run 1/5"))
        ending = self.endings.get()
        if isinstance(ending, Exception):
            raise ending
        return BenchResult(
            name="api", state="done", devices=1, devices_measured=1, reports=[ending], skipped=[]
        )


@pytest.fixture
def api(tmp_path):
    api = Api(tmp_path / "models")
    yield api
    api.endings.put(RuntimeError("the test has ended"))
    api.service.close()
