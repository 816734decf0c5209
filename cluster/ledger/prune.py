"""Deletes runs, by name or by age."""

import time
from collections.abc import Sequence
from contextlib import suppress

from ...core.errors import FleettuneError, InputError
from ...core.ledger import RunHeld
from ...core.record import Record
from .store import RedisLedger


class Deleted(Record):
    runs: list[str]
    held: list[str] = []
    """Old enough, but kept because a driver is working on them."""
    dry_run: bool = False


def delete_runs(ledger: RedisLedger, names: Sequence[str], *, dry_run: bool = False) -> Deleted:
    """A wrong name or a live driver refuses them all."""
    chosen = list(dict.fromkeys(names))
    for name in chosen:
        ledger.check_unheld(name)
    if not dry_run:
        for name in chosen:
            ledger.delete(name)
        _free_disk(ledger)
    return Deleted(runs=chosen, dry_run=dry_run)


def delete_older_than(ledger: RedisLedger, age_s: float, *, dry_run: bool = False) -> Deleted:
    """Age counts from a run's last event."""
    cutoff, deleted, held = time.time() - age_s, [], []
    for name in [run.name for run in ledger.summaries() if run.updated_at < cutoff]:
        try:
            with suppress(InputError):  # Someone else has just deleted it.
                (ledger.check_unheld if dry_run else ledger.delete)(name)
                deleted.append(name)
        except RunHeld:
            held.append(name)
    if deleted and not dry_run:
        _free_disk(ledger)
    return Deleted(runs=deleted, held=held, dry_run=dry_run)


def _free_disk(ledger: RedisLedger) -> None:
    """The embedded server's file only grows until it is rewritten, and it rarely lives to do that itself."""
    if ledger.is_embedded:
        with suppress(FleettuneError):  # A rewrite is already under way.
            ledger.read(lambda client: client.bgrewriteaof())
        while ledger.read(lambda client: client.info("persistence"))["aof_rewrite_in_progress"]:
            time.sleep(0.05)
