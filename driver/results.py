"""Reading the ledger. Nothing here needs Ray. A Jobs address as `ledger` reads that cluster's."""

from typing import TYPE_CHECKING, TypeAlias

from ..cluster.ledger.connect import open_ledger
from ..core.errors import InputError
from ..core.ledger import Ledger, RunSummary

if TYPE_CHECKING:
    from .jobs.bench_status import BenchStatus
    from .study.result import StudyResult

RunResult: TypeAlias = "StudyResult | BenchStatus"


def status(name: str, *, ledger: str | None = None) -> RunResult:
    """`name` may also be the id of the run's job."""
    with open_ledger(ledger) as store:
        return read_run(store, run_name(store, name))


def list_runs(*, ledger: str | None = None) -> list[RunSummary]:
    """Studies and bench jobs, oldest first."""
    with open_ledger(ledger) as store:
        return store.summaries()


def cancel(name: str, *, ledger: str | None = None) -> RunSummary:
    """Asks a run's driver to end it. `resume` can take it up again."""
    with open_ledger(ledger) as store:
        try:
            store.request_cancel(name)
        except InputError as missing:
            store.request_cancel(name := _run_of_job(store, name, missing))
        return store.summary(name)


def read_run(store: Ledger, name: str) -> RunResult:
    summary = store.summary(name)
    if summary.kind == "bench":
        from .jobs.bench_status import bench_status

        return bench_status(store, summary)
    from .study.result import read_result

    result = read_result(store, name)
    # Until the driver of its next job writes, its events still end as the last one left them.
    return result.replace(state="queued", error=None) if summary.state == "queued" else result


def run_name(store: Ledger, name_or_job: str) -> str:
    try:
        return store.summary(name_or_job).name
    except InputError as missing:
        return _run_of_job(store, name_or_job, missing)


def _run_of_job(store: Ledger, job: str, missing: InputError) -> str:
    names = [run.name for run in store.summaries() if run.job == job]
    if len(names) > 1:
        raise InputError(f"The job {job} has several runs. Name one of them: {', '.join(names)}.")
    if not names:
        raise missing
    return names[0]
