"""Runs the app."""

import os
import socket
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import uvicorn

from ...cluster.jobs.address import is_jobs_address
from ...cluster.ledger.connect import open_ledger
from ...core.errors import InputError
from ...workers.bench.models import models_folder
from .app import create_app
from .bench_service import BenchService
from .guard import MAX_BODY_BYTES, is_loopback
from .ray_calls import ClusterWatch, bench_apart

TOKEN_VARIABLE = "FLEETTUNE_API_TOKEN"
_SHORTEST_TOKEN = 16


def serve(
    host: str,
    port: int,
    *,
    models_dir: str | None = None,
    ray: str | None = None,
    ledger: str | None = None,
    on_ready: Callable[[str], None] = lambda url: None,
) -> None:
    """Until it is interrupted. Port 0 takes a free one."""
    token = os.environ.pop(TOKEN_VARIABLE, "").strip() or None  # Ray and llama-bench are not to inherit it.
    if not is_loopback(host) and len(token or "") < _SHORTEST_TOKEN:
        raise InputError(
            f"Other machines could reach '{host}', so the server needs a token. Set {TOKEN_VARIABLE} to "
            f"at least {_SHORTEST_TOKEN} characters, such as the output of `openssl rand -hex 24`."
        )
    if is_jobs_address(ray) or is_jobs_address(ledger):
        raise InputError(
            "The server needs the ledger and the cluster themselves, not the Jobs API. Run it on the head "
            "with --ray auto, or unset RAY_ADDRESS and give --ledger redis://HOST:6379/0."
        )
    folder = models_folder(models_dir)
    if models_dir and not folder.is_dir():
        raise InputError(f"The models folder, {folder}, does not exist.")
    with _listen(host, port) as listener, open_ledger(ledger) as store, ExitStack() as stack:
        watch = stack.enter_context(closing(ClusterWatch(ray))).view if ray and ray != "local" else None
        service = BenchService(folder, store, partial(bench_apart, ray, ledger), watch)
        stack.callback(service.close)
        config = uvicorn.Config(
            create_app(service, watch, token),
            log_level="warning",
            ws_max_size=MAX_BODY_BYTES,
            timeout_graceful_shutdown=5,
            server_header=False,
        )
        on_ready(f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Change --host or --port.") from None
