"""What every command shares: its common options, results on stdout and progress on stderr."""

import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, TypeVar

import typer
from rich import box
from rich.console import Console
from rich.table import Table

Result = TypeVar("Result")

NameArgument = Annotated[str, typer.Argument(help="The run's name, as `list` shows it.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document on stdout.")]
LedgerOption = Annotated[
    str | None,
    typer.Option("--ledger", envvar="FLEETTUNE_LEDGER", help="Redis URL, in place of the embedded ledger."),
]
RayOption = Annotated[
    str | None,
    typer.Option("--ray", envvar="RAY_ADDRESS", help="Ray address, in place of the embedded cluster."),
]

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _console(*, stderr: bool) -> Console:
    # Markup is off so that names and log lines stay text; a pipe gets rows that are never folded.
    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=240 if piped else None)


def _plain(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text)


def say(text: str, style: str | None = None) -> None:
    """Progress, on stderr."""
    _console(stderr=True).print(_plain(text), style=style, soft_wrap=True)


def show(text: str = "", style: str | None = None) -> None:
    """Part of a result, on stdout."""
    _console(stderr=False).print(_plain(text), style=style, soft_wrap=True)


def show_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*("–" if cell is None else _plain(str(cell)) for cell in row))
    console = _console(stderr=False)
    with console.capture() as drawn:
        console.print(table)
    print("\n".join(line.rstrip() for line in drawn.get().splitlines()))


def emit(result: Result, as_json: bool, describe: Callable[[Result], None]) -> None:
    """Prints a command's result: records, or plain containers of them."""
    if as_json:
        from pydantic_core import to_json

        print(to_json(result, indent=2, inf_nan_mode="null").decode())
    else:
        describe(result)
