"""Gathers what the ledger knows of each device, for `core.bench.health` to judge."""

import time
from collections import defaultdict

from ...core.bench.health import DeviceRecord, FleetHealth, assess
from ...core.bench.report import TESTS
from ...core.ledger import Ledger
from .archive import Place, indexes, read_reports
from .index import Line, Trouble

DAY_S = 86_400
_HISTORY_RUNS = 30
_FORGET_VANISHED_S = 30 * DAY_S


def fleet_health(ledger: Ledger, stale_s: float = 7 * DAY_S, now: float | None = None) -> FleetHealth:
    now = time.time() if now is None else now
    return assess(device_records(ledger, stale_s, now), now, stale_s)


def device_records(ledger: Ledger, stale_s: float, now: float) -> list[DeviceRecord]:
    history: defaultdict[str, list[tuple[Place, Line]]] = defaultdict(list)
    troubles: dict[str, Trouble] = {}
    inventories: dict[str, set[str]] = {}
    last_seen: dict[str, tuple[str, float]] = {}
    for run, index in indexes(ledger):
        for trouble in index.troubles:
            if trouble.device_id not in history:  # No later job has measured it.
                troubles.setdefault(trouble.device_id, trouble)
        for line in index.lines:
            history[line.device_id].append(((run.name, line.seq), line))
        if index.cluster:
            inventories.setdefault(index.cluster, set(index.seen))
            for uuid in index.seen:
                last_seen.setdefault(uuid, (index.cluster, run.updated_at))

    records = {uuid: DeviceRecord(uuid, trouble.name, trouble.host) for uuid, trouble in troubles.items()}
    latest: list[Place] = []
    for device_id, measured in history.items():
        record = records.setdefault(device_id, DeviceRecord(device_id, "", ""))
        latest += _latest(record, measured, stale_s)
    for report in read_reports(ledger, latest):
        record = records[report.device_id]
        record.latest.append(report)
        if not record.name:
            record.name, record.host = report.device.name if report.device else report.card, report.host
    for uuid, trouble in troubles.items():
        # Being busy with our own trials is no fault: it shows as stale in time, unless there is no figure at all.
        if trouble.code != "DEADLINE":
            records[uuid].failure = trouble.message
        elif uuid not in history:
            records[uuid].never_free = trouble.message
    for uuid, (cluster, seen_at) in last_seen.items():
        if uuid in records and uuid not in inventories[cluster]:
            records[uuid].vanished = True
            if now - seen_at > _FORGET_VANISHED_S:
                del records[uuid]
    return list(records.values())


def _latest(record: DeviceRecord, measured: list[tuple[Place, Line]], stale_s: float) -> list[Place]:
    """The newest report of each case that is still being run. Fills in the record's earlier figures."""
    measured.sort(key=lambda pair: (pair[1].at, pair[1].seq), reverse=True)
    newest: dict[str, Place] = {}
    current = set()
    for place, line in measured:
        if line.case not in newest and line.at >= measured[0][1].at - max(stale_s, DAY_S):
            newest[line.case] = place
            current.add(line.series)
        elif line.trusted and line.series in current:
            for test in TESTS:
                earlier = record.earlier.setdefault((line.series, test), [])
                if len(earlier) < _HISTORY_RUNS and (mean := getattr(line, test)):
                    earlier.append(mean)
    return list(newest.values())
