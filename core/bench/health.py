"""Which devices of a fleet are off: against their peers, against their own past, or not heard from."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic import AwareDatetime

from ..record import Record
from .peers import Comparison, compare, differs, standing, tolerance
from .report import TESTS, Figure, RanOn, Report, Test
from .spec import duration_text

Flag = Literal[
    "slow", "slower_group", "fast", "regressed", "improved", "fell_back",
    "unstable", "throttled", "above_ceiling", "failed", "unmeasured", "stale", "vanished",
]  # fmt: skip

_GOOD_NEWS = ("fast", "improved")
_SETTINGS = {"driver": "driver", "ecc": "ECC", "power_limit_w": "power limit"}
_DOUBTS: dict[Flag, str] = {
    "fell_back": "fell back to the CPU",
    "unstable": "gave unstable samples",
    "throttled": "was throttled",
    "above_ceiling": "gave a figure above its bandwidth ceiling",
}


@dataclass
class DeviceRecord:
    """What the ledger knows of one device."""

    device_id: str
    name: str
    host: str
    latest: list[Report] = field(default_factory=list)
    """The newest report of each case."""
    earlier: dict[tuple[str, Test], list[float]] = field(default_factory=dict)
    """Trusted means before those, by series and test."""
    failure: str | None = None
    """What went wrong on it in its last job."""
    never_free: str | None = None
    """Who held it, if that is why it has no figure at all."""
    vanished: bool = False


class Finding(Record):
    flag: Flag
    text: str
    series: str | None = None
    """Of the report that it is about. None where it is about the device."""
    test: Test | None = None


class Result(Record):
    """A device's newest figures for one case."""

    series: str
    model_name: str
    settings: str
    pp512: Figure | None
    tg128: Figure | None
    ran_on: RanOn
    measured_at: AwareDatetime | None
    off: bool
    flags: list[Flag]


class DeviceHealth(Record):
    device_id: str
    name: str
    host: str
    off: bool
    flags: list[Flag]
    findings: list[Finding]
    results: list[Result]


class PeerGroup(Record):
    series: str
    card: str
    model_name: str
    build_commit: str | None
    settings: str
    devices: int
    comparisons: list[Comparison]


class FleetHealth(Record):
    groups: list[PeerGroup]
    devices: list[DeviceHealth]
    off: int


def assess(records: list[DeviceRecord], now: float, stale_s: float) -> FleetHealth:
    by_series: defaultdict[str, list[Report]] = defaultdict(list)
    for record in records:
        for report in record.latest:
            if not report.fell_back:
                by_series[report.series].append(report)
    findings: defaultdict[str, list[Finding]] = defaultdict(list)
    groups = []
    for series, reports in by_series.items():
        comparisons = [found for test in TESTS if (found := compare(reports, test))]
        first = reports[0]
        groups.append(
            PeerGroup(
                series=series,
                card=first.card,
                model_name=first.model_name,
                build_commit=first.build_commit,
                settings=first.settings,
                devices=len(reports),
                comparisons=comparisons,
            )
        )
        usual = _usual_settings(reports)
        for report in reports:
            findings[report.device_id] += _against_peers(report, comparisons, usual)
    devices = [
        _health(record, [*findings[record.device_id], *_by_itself(record, now, stale_s)])
        for record in records
    ]
    return FleetHealth(
        groups=sorted(groups, key=lambda group: (group.card, group.model_name, group.settings)),
        devices=sorted(
            devices, key=lambda device: (not device.off, device.name, device.host, device.device_id)
        ),
        off=sum(device.off for device in devices),
    )


def _health(record: DeviceRecord, findings: list[Finding]) -> DeviceHealth:
    results = []
    for report in record.latest:
        flags = _flags(finding for finding in findings if finding.series == report.series)
        shared = report.model_dump(include=set(Result.model_fields))
        shared |= {"series": report.series, "settings": report.settings, "flags": flags}
        results.append(Result(off=_is_off(flags), **shared))
    return DeviceHealth(
        device_id=record.device_id,
        name=record.name,
        host=record.host,
        off=_is_off(_flags(findings)),
        flags=_flags(findings),
        findings=findings,
        results=sorted(results, key=lambda result: (result.model_name, result.settings)),
    )


def _flags(findings: Iterable[Finding]) -> list[Flag]:
    return list(dict.fromkeys(finding.flag for finding in findings))


def _is_off(flags: list[Flag]) -> bool:
    return any(flag not in _GOOD_NEWS for flag in flags)


def _usual_settings(reports: list[Report]) -> dict[str, object]:
    devices = [report.device for report in reports if report.device]
    return {
        name: statistics.mode(getattr(device, name) for device in devices) for name in _SETTINGS if devices
    }


def _against_peers(
    report: Report, comparisons: list[Comparison], usual: dict[str, object]
) -> Iterator[Finding]:
    unusual = "".join(
        f"; its {_SETTINGS[name]} is {value}, most have {common}"
        for name, common in usual.items()
        if report.device and (value := getattr(report.device, name)) != common
    )
    for comparison in comparisons:
        if (flag := standing(report, comparison)) != "ok":
            whom = "the faster group" if comparison.split else "its peers"
            text = f"{_gap(report, comparison.test, comparison.reference)} {whom}{unusual}"
            yield Finding(flag=flag, text=text, series=report.series, test=comparison.test)


def _by_itself(record: DeviceRecord, now: float, stale_s: float) -> Iterator[Finding]:
    for report in record.latest:
        for flag, text in _DOUBTS.items():
            if getattr(report, flag):
                yield Finding(flag=flag, text=f"{text} on {report.model_name}", series=report.series)
        for test in TESTS:
            figure, past = getattr(report, test), record.earlier.get((report.series, test))
            if figure and past and differs(figure, usual := statistics.median(past), tolerance(report)):
                yield Finding(
                    flag="regressed" if figure.mean < usual else "improved",
                    text=f"{_gap(report, test, usual)} its own {len(past)} earlier runs",
                    series=report.series,
                    test=test,
                )
    # An imported file is a record of its day: nobody is expected to measure that machine again.
    measured = [report.at for report in record.latest if report.device]
    if record.vanished:
        yield Finding(flag="vanished", text="is no longer in its cluster")
        return
    if record.failure:
        yield Finding(flag="failed", text=record.failure)
    if record.never_free:
        yield Finding(flag="unmeasured", text=record.never_free)
    if measured and now - max(measured) > stale_s:
        yield Finding(flag="stale", text=f"was last measured {duration_text(now - max(measured))} ago")


def _gap(report: Report, test: Test, reference: float) -> str:
    figure: Figure = getattr(report, test)
    change = figure.mean / reference - 1
    case = ", ".join(filter(None, (report.model_name, report.settings)))
    return (
        f"{test} of {figure.mean:.1f} tok/s ({case}) is {abs(change):.0%} "
        f"{'above' if change > 0 else 'below'} the {reference:.1f} of"
    )
