"""Arrival times, from dates or from numbers in a unit that may have to be inferred."""

import numpy as np
import polars as pl

from ..errors import InputError
from .columns import is_mooncake_name, unit_in_name
from .numbers import read_numbers
from .ragged import Floats
from .spec import WorkloadSpec
from .table import Table

_FIELD = "timestamp"
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9, "days": 1 / 86400}
_EPOCH_RANGE_S = (9e8, 5e9)
_SPREADSHEET_RANGE_DAYS = (42_000, 52_000)
_MAX_SPAN_S = 1e10

_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", "%Y%m%d"),
    *("%d %B %Y", "%B %d %Y", "%d-%b-%Y", "%d-%b-%y", "%d/%b/%Y", "%a %d %B %Y", "%A %B %d %Y"),
)
_DAY_FIRST = ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y")
_CLOCKS = ("%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p", "%H%M%S%.f")
_ZONES = ("", "%#z", " %#z")
_RESPELLINGS = (
    (r"(:\d\d),(\d)", "${1}.${2}"),
    (r"(\d)T(\d)", "${1} ${2}"),
    (r"(/\d{4}):", "${1} "),
    (r"\s*(Z|UTC|GMT)$", ""),
    (r"[,\s]+", " "),
)


def read_times(table: Table, spec: WorkloadSpec, block_tokens: int) -> tuple[Floats, list[str]]:
    """Seconds after the earliest, and a note of the unit if one was assumed."""
    cells = table.cells[_FIELD]
    table.refuse(cells.is_null(), _FIELD, "is missing. Mend or remove the row.")
    if cells.dtype.is_temporal():
        micros = cells.dt.total_microseconds() if cells.dtype == pl.Duration else _epoch_us(table, cells)
        return _from_us(micros), []
    if cells.dtype == pl.String and (spec.date_format or cells.head(9).str.contains(r"\d[:/-]\d").any()):
        return _read_dates(table, spec.date_format), []
    numbers = read_numbers(table, _FIELD)
    unit = spec.time_unit or unit_in_name(table.columns[_FIELD])
    notes = []
    if not unit:
        unit = _infer_unit(table, numbers, block_tokens)
        notes.append(f"Times are taken to be in {unit}; set time_unit if they are not.")
    at_s = (numbers - numbers.min()) / _PER_SECOND[unit]
    table.refuse(at_s > _MAX_SPAN_S, _FIELD, "is centuries after the first request. Check it, and time_unit.")
    return at_s, notes


def _infer_unit(table: Table, numbers: Floats, block_tokens: int) -> str:
    for unit in ("s", "ms", "us", "ns"):
        dated = (_EPOCH_RANGE_S[0] < numbers / _PER_SECOND[unit]) & (
            numbers / _PER_SECOND[unit] < _EPOCH_RANGE_S[1]
        )
        if dated.mean() > 0.5:
            table.refuse(
                ~dated, _FIELD, f"is not a Unix time in {unit}, as the rest are. Mend or remove the row."
            )
            return unit
    whole = not (numbers % 1).any()
    if not whole and _SPREADSHEET_RANGE_DAYS[0] < numbers.min() <= numbers.max() < _SPREADSHEET_RANGE_DAYS[1]:
        raise table.error(0, _FIELD, "could be seconds or a spreadsheet's date. Set time_unit to s or days.")
    if not is_mooncake_name(table.columns.get("input_tokens", "")):
        return "s"
    # Mooncake has whole milliseconds and 512-token blocks. Other tools write neither.
    if whole == (block_tokens == 512):
        return "ms" if whole else "s"
    return "ms" if np.ptp(numbers) / len(numbers) >= 20 else "s"


def _read_dates(table: Table, date_format: str | None) -> Floats:
    cells = table.cells[_FIELD]
    if date_format:
        try:
            readings = [_parse(cells, date_format.replace(".%f", "%.f"))]
        except pl.exceptions.PolarsError:
            raise InputError(
                f"date_format '{date_format}' is not a strftime pattern for a date and time."
            ) from None
    elif not (plain := _parse_any(cells, _DATES[:1])).has_nulls():
        readings = [plain]
    else:
        for pattern, replacement in _RESPELLINGS:
            cells = cells.str.replace_all(pattern, replacement)
        readings = [_parse_any(cells, _DATES + order) for order in (_DAY_FIRST, _MONTH_FIRST)]
    best = min(readings, key=pl.Series.null_count)
    table.refuse(best.is_null(), _FIELD, "is not a date and time. Mend the row, or set date_format.")
    at_s = _from_us(best)
    for other in readings:
        if not other.has_nulls():
            problem = "could be day or month first. Set date_format, such as '%d/%m/%Y %H:%M:%S'."
            table.refuse(_from_us(other) != at_s, _FIELD, problem)
    return at_s


def _parse_any(cells: pl.Series, dates: tuple[str, ...]) -> pl.Series:
    """Takes the format of the first unread cell, until all are read or one fits no format."""
    formats = [f"{date} {clock}{zone}" for date in dates for clock in _CLOCKS for zone in _ZONES]
    micros = pl.repeat(None, len(cells), dtype=pl.Int64, eager=True)
    while micros.has_nulls():
        unread = cells.filter(micros.is_null()).head(1)
        fitting = next((each for each in formats if not _parse(unread, each).has_nulls()), None)
        if not fitting:
            break
        formats.remove(fitting)
        micros = micros.zip_with(micros.is_not_null(), _parse(cells, fitting))
    return micros


def _parse(cells: pl.Series, date_format: str) -> pl.Series:
    micros = cells.str.to_datetime(date_format, time_unit="us", strict=False, cache=False).dt.epoch("us")
    # %Y also takes two digits, as a year of the first century.
    return micros.set((micros < 0).fill_null(False), None)


def _epoch_us(table: Table, cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.Datetime:
        raise table.error(0, _FIELD, "needs both a date and a time. Name another column in `columns`.")
    return cells.dt.epoch("us")


def _from_us(micros: pl.Series) -> Floats:
    values = micros.to_numpy()
    return np.asarray((values - values.min()) / 1e6)
