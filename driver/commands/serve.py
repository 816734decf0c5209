"""`fleettune serve`."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

from ..terminal import JsonFlag, LedgerOption, RayOption, emit, show
from .bench import ModelsDirOption

app = typer.Typer()


@app.command()
def serve(
    host: Annotated[str, typer.Option(help="Any but loopback needs FLEETTUNE_API_TOKEN.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8642,
    models_dir: ModelsDirOption = None,
    ray: RayOption = None,
    ledger: LedgerOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Serve the dashboard and the HTTP API."""
    from ..web import server

    def on_ready(url: str) -> None:
        emit({"url": url}, as_json, lambda _: show(f"Serving on {url}. Ctrl-C ends it."))
        print(end="", flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        server.serve(host, port, models_dir=models_dir, ray=ray, ledger=ledger, on_ready=on_ready)
