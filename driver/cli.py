"""The command line. Each module of `commands` adds its own, and imports what it needs when it is run."""

import importlib
import pkgutil
import sys

import typer

from ..core.errors import FleettuneError, InputError
from . import commands
from .terminal import say

app = typer.Typer(
    help="Tune LLM serving engines on your own traffic, and benchmark every device of a fleet.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for module in pkgutil.iter_modules(commands.__path__):
    app.add_typer(importlib.import_module(f"{commands.__name__}.{module.name}").app)


def main() -> None:
    try:
        app(prog_name="fleettune")
    except FleettuneError as error:
        say(f"error: {error}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main()
