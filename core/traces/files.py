"""Reading CSV, JSON Lines, JSON and Parquet into a table. The contents tell them apart, not the name."""

import csv
import gzip
import io
import json
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import polars as pl

from ..errors import InputError
from .columns import TEXT_FIELDS, Columns
from .table import Table

MAX_BYTES = 2 << 30
"""After decompression."""
MAX_ROWS = 50_000_000
_MAX_CELL_CHARACTERS = 1 << 26
_MAX_KEY_DEPTH = 4
_MAX_KEYS = 100
_HEADER_LINES = 50
_CHUNK_ROWS = 20_000


def read_table(path: Path, columns: Columns) -> Table:
    try:
        with path.open("rb") as file:
            unzipped = gzip.GzipFile(fileobj=file) if file.peek().startswith(b"\x1f\x8b") else file
            table = _read(io.BufferedReader(_Limited(unzipped, str(path)), 1 << 20), str(path), columns)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}.") from None
    if not len(table):
        raise InputError(f"{path}: holds no requests.")
    return table


class _Limited(io.RawIOBase):
    def __init__(self, stream: io.BufferedIOBase, source: str) -> None:
        self._stream, self._source, self._bytes = stream, source, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._stream.readinto(buffer)
        self._bytes += count
        if self._bytes > MAX_BYTES:
            raise InputError(f"{self._source}: holds over {MAX_BYTES >> 30} GiB. Cut out an hour or a day.")
        return count


def _read(stream: io.BufferedReader, source: str, columns: Columns) -> Table:
    start = stream.peek()[:4]
    if start == b"PAR1":
        return _read_parquet(stream, source, columns)
    if start in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX"):
        raise InputError(f"{source}: is a workbook or an archive. Save it as CSV, or unpack it.")
    text = io.TextIOWrapper(stream, json.detect_encoding(start), errors="replace")
    head = list(islice(text, _HEADER_LINES))
    first = next((line.strip() for line in head if not _is_blank(line)), None)
    if first is None:
        raise InputError(f"{source}: holds no requests.")
    lines = chain(head, text)
    if first in ("[", "{") or first.startswith(("[{", "[ ", "[]")):
        document = "".join("\n" if _is_blank(line) else line for line in lines)
        return _read_objects(_json_items(document, source), "item", source, columns)
    if first.startswith("{"):
        return _read_objects(_json_lines(lines, source), "line", source, columns)
    return _read_csv(head, lines, source, columns)


def _is_blank(line: str) -> bool:
    return not line.strip() or line.lstrip().startswith(("#", "//", "```", "\x1a"))


def _read_csv(head: list[str], lines: Iterator[str], source: str, columns: Columns) -> Table:
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    skipped, separator, header = _find_header(head, columns)
    chosen = columns.choose(header, source)
    wanted = itemgetter(*(header.index(column) for column in chosen.values()), 0)
    reader = csv.reader(islice(lines, skipped, None), delimiter=separator, skipinitialspace=True, strict=True)
    places, chunks, rows, width, done = array("q"), [], [], len(header), skipped
    schema = dict.fromkeys([*chosen, "first"], pl.String)
    try:
        for row in reader:
            line, done = done + 1, skipped + reader.line_num
            if len(row) != width or not row[0].strip() or row[0] == header[0]:
                if not "".join(row).strip() or (len(row) != width and _is_blank(row[0])) or row == header:
                    continue
                if "".join(row[width:]).strip():
                    raise InputError(f"{source}, line {line}: has {len(row)} cells under {width} headings.")
                row += [""] * (width - len(row))
            places.append(line)
            rows.append(wanted(row))
            if len(rows) == _CHUNK_ROWS:
                chunks.append(pl.DataFrame(list(zip(*rows, strict=True)), schema, orient="col"))
                rows = []
                _check_rows(len(places), source)
    except csv.Error as error:
        raise InputError(f"{source}, line {done + 1}: not valid CSV: {error}. Check its quotes.") from None
    frame = pl.concat([*chunks, pl.DataFrame(rows, schema, orient="row")])
    return _table(frame, chosen, np.array(places), "line", source, dots_may_group=separator != ",")


def _find_header(head: list[str], columns: Columns) -> tuple[int, str, list[str]]:
    """The first line, and its separator, with two known names, since a title may stand above the header."""
    options = [
        (number, separator, [name.strip() for name in next(cells)])
        for number, line in enumerate(head, 1)
        if line.strip()
        for separator in ",;\t|"
        for cells in [csv.reader([line[:10_000].lstrip("#")], delimiter=separator, skipinitialspace=True)]
    ]

    def merit(option: tuple[int, str, list[str]]) -> tuple[int, ...]:
        number, _, names = option
        known = len({columns.field_of(name) for name in names} - {None})
        return min(known, 2), not _is_blank(head[number - 1]), -number, known, len(names)

    return max(options, key=merit)


def _json_lines(lines: Iterable[str], source: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, 1):
        if not _is_blank(line):
            yield number, _parse_json(line.strip().lstrip("\ufeff").removesuffix(","), source, number)


def _json_items(document: str, source: str) -> Iterator[tuple[int, Any]]:
    items = _parse_json(document, source, 1)
    if not isinstance(items, list):
        raise InputError(f"{source}: is one JSON object. A trace is a list of them, or one on each line.")
    return enumerate(items, 1)


def _parse_json(text: str, source: str, first_line: int) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        where = f"{source}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON at column {error.colno}. Mend or remove it.") from None


def _read_objects(items: Iterable[tuple[int, Any]], place_name: str, source: str, columns: Columns) -> Table:
    field_of = lru_cache(maxsize=4096)(columns.field_of)
    found: dict[str, list[Any]] = defaultdict(list)
    names: dict[str, None] = {}
    places = array("q")

    def collect(item: dict[str, Any], prefix: str, depth: int) -> None:
        for key, value in item.items():
            name = prefix + key
            if isinstance(value, dict):
                if depth < _MAX_KEY_DEPTH:
                    collect(value, f"{name}.", depth + 1)
            elif (field := field_of(name)) and value is not None:
                if field not in TEXT_FIELDS and not isinstance(value, str):
                    value = orjson.dumps(value).decode()
                if name not in found and len(found) == _MAX_KEYS:
                    raise InputError(f"{source}: has over {_MAX_KEYS} keys that name a request's fields.")
                values = found[name]
                values.extend([None] * (len(places) - len(values)))
                values[len(places) :] = [value]
            elif not places and not field:
                names[name] = None

    for place, item in items:
        if not isinstance(item, dict):
            raise InputError(
                f"{source}, {place_name} {place}: expected a JSON object, with a request's fields."
            )
        collect(item, "", 1)
        places.append(place)
        _check_rows(len(places), source)
    if not places:
        raise InputError(f"{source}: holds no requests.")
    chosen = columns.choose([*found, *names], source)
    values = {
        field: found[name] + [None] * (len(places) - len(found[name])) for field, name in chosen.items()
    }
    texts = {field: values.pop(field) for field in TEXT_FIELDS if field in values}
    cells = {field: _tidy(pl.Series(column, dtype=pl.String)) for field, column in values.items()}
    return Table(source, chosen, cells, texts, np.array(places), place_name)


def _read_parquet(stream: IO[bytes], source: str, columns: Columns) -> Table:
    try:
        lazy = pl.scan_parquet(io.BytesIO(stream.read()))
        _check_rows(lazy.select(pl.len()).collect().item(), source)
        leaves = dict(_leaves(lazy.collect_schema().items()))
        chosen = columns.choose(leaves, source)
        frame = lazy.select(**{field: leaves[column] for field, column in chosen.items()}).collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException):
        raise InputError(f"{source}: is not a whole Parquet file. Copy or export it again.") from None
    return _table(frame, chosen, np.arange(1, len(frame) + 1), "row", source, dots_may_group=False)


def _leaves(
    fields: Iterable[tuple[str, Any]], prefix: str = "", parent: pl.Expr | None = None
) -> Iterator[tuple[str, pl.Expr]]:
    for name, kind in fields:
        column = pl.col(name) if parent is None else parent.struct.field(name)
        if isinstance(kind, pl.Struct):
            yield from _leaves(kind.to_schema().items(), f"{prefix}{name}.", column)
        else:
            yield prefix + name, column


def _table(
    frame: pl.DataFrame,
    chosen: dict[str, str],
    places: Any,
    place_name: str,
    source: str,
    dots_may_group: bool,
) -> Table:
    cells = {field: _tidy(frame[field]) for field in chosen if field not in TEXT_FIELDS}
    texts = {field: frame[field].to_list() for field in chosen if field in TEXT_FIELDS}
    return Table(source, chosen, cells, texts, places, place_name, dots_may_group)


def _tidy(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().replace("", None) if cells.dtype == pl.String else cells


def _check_rows(rows: int, source: str) -> None:
    if rows > MAX_ROWS:
        raise InputError(f"{source}: holds over {MAX_ROWS:,} rows. Cut out an hour or a day.")
