"""An OpenAI-compatible server that answers as the simulator says that vLLM would. It runs no model."""

import argparse
import asyncio
import signal
import sys
from pathlib import Path

import uvloop
from aiohttp import web

from ...core.engines.facts import EngineFacts
from ...core.engines.space import Space
from ...core.errors import FleettuneError
from ...core.record import Config, Record
from ...core.sim.facts import VERSION, deployment_of
from ...core.spec import Study
from .simulated_server_api import application
from .simulated_server_engine import LiveEngine

_BACKLOG = 2048


class _Setup(Record):
    study: Study
    facts: EngineFacts
    longest_request_tokens: int
    config: Config


async def _serve(setup: _Setup, host: str, port: int, served_name: str) -> None:
    space = Space(setup.study, setup.facts, setup.longest_request_tokens)
    deployment = deployment_of(space, space.canonical(setup.config))
    settings = setup.study.engine.simulated
    print(
        f"INFO version {VERSION}: {setup.study.model} on {deployment.gpus} × {deployment.gpu.name}",
        flush=True,
    )
    await asyncio.sleep(settings.launch_s or 0)
    if failure := deployment.refusal():
        sys.exit("\n".join([*failure.log_lines, "RuntimeError: Engine core initialization failed."]))
    print(f"INFO Using max model len {deployment.max_tokens}")
    print(f"INFO GPU KV cache size: {deployment.kv_cache_tokens:,} tokens", flush=True)
    app = application(LiveEngine(deployment, settings, served_name))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        await stopping.wait()
    finally:
        await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--setup", type=Path, required=True, help="JSON: " + ", ".join(_Setup.model_fields))
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--served-model-name")
    arguments = parser.parse_args()
    try:
        setup = _Setup.model_validate_json(arguments.setup.read_bytes())
        name = arguments.served_model_name or setup.study.model
        uvloop.run(_serve(setup, arguments.host, arguments.port, name))
    except (OSError, ValueError, FleettuneError) as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
