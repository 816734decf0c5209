"""Finds the runs that `resume --all` takes up."""

import time
from collections.abc import Collection

from ...cluster.ledger.store import RedisLedger
from ...core.ledger import RunSummary

_POLL_S = 0.5


def abandoned_runs(ledger: RedisLedger, live_jobs: Collection[str] | None = None) -> list[RunSummary]:
    """Those that are interrupted. Given a cluster's `live_jobs`, also those whose job went with an earlier head.

    The drivers of such runs may still have leases, which are waited out. One that is renewed has a live driver.
    """
    runs = [run for run in ledger.summaries() if run.state in ("queued", "running", "interrupted")]
    if live_jobs is not None:
        runs = [run for run in runs if run.job not in live_jobs]
    orphans = [run.name for run in runs if run.job and live_jobs is not None]
    leases = {name: ledger.lease_until(name) for name in orphans}
    while any(until and ledger.lease_until(name) == until for name, until in leases.items()):
        time.sleep(_POLL_S)
    free = {name for name in orphans if ledger.lease_until(name) is None}
    now = [ledger.summary(run.name) for run in runs]
    return [run for run in now if run.state == "interrupted" or (run.state == "queued" and run.name in free)]
