import subprocess
import sys

import pytest

from support.redis_server import server  # noqa: F401

_DRIVER = """
import sys, time
from fleettune.cluster.ledger.connect import open_ledger
with open_ledger(sys.argv[1] or None) as ledger:
    writer = ledger.create("study", "chat")
    try:
        writer.append({"type": "started"}, "running", {})
        print(writer.name, flush=True)
        sys.stdin.read()
    except KeyboardInterrupt:
        time.sleep(0.3)  # Long enough for a server that shared the signal to have stopped.
        writer.append({"type": "stopped"}, "interrupted", {})
"""


@pytest.fixture
def start_driver():
    """Starts a process that holds a run until its stdin closes."""
    started = []

    def start(url=""):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([sys.executable, "-c", _DRIVER, url], process_group=0, **pipes))
        assert started[-1].stdout.readline().startswith("chat")
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()
