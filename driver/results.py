"""Reading the ledger. Nothing here needs Ray."""

from typing import TYPE_CHECKING

from ..cluster.ledger.connect import open_ledger
from ..core.ledger import RunSummary

if TYPE_CHECKING:
    from .study.result import StudyResult


def status(name: str, *, ledger: str | None = None) -> "StudyResult":
    from .study.result import read_result

    with open_ledger(ledger) as store:
        return read_result(store, name)


def list_runs(*, ledger: str | None = None) -> list[RunSummary]:
    """Studies and bench jobs, oldest first."""
    with open_ledger(ledger) as store:
        return store.summaries()


def cancel(name: str, *, ledger: str | None = None) -> RunSummary:
    """Asks a run's driver to end it. `resume` can take it up again."""
    with open_ledger(ledger) as store:
        store.request_cancel(name)
        return store.summary(name)
