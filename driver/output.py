"""Writing what a command made to a file."""

import sys
from collections.abc import Iterable
from pathlib import Path

from ..core.errors import InputError
from .terminal import say

STDOUT = Path("-")


def check_distinct(paths: Iterable[Path | None], as_json: bool) -> None:
    places = [*filter(None, paths), *[STDOUT] * as_json]
    if len(set(places)) < len(places):
        raise InputError("Two forms would go to the same place. Give each a file of its own.")


def write_output(path: Path, text: str) -> None:
    """UTF-8 whatever the locale, with line ends as they are."""
    data = text.encode(errors="replace")
    if path == STDOUT:
        sys.stdout.buffer.write(data)
        return
    try:
        path.expanduser().write_bytes(data)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    say(f"Wrote {path}")
