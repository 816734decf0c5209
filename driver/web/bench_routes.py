"""The bench API: three routes and a WebSocket channel."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, WebSocket, WebSocketDisconnect

from ...core.bench.report import Report
from ..bench.archive import list_reports
from .admission import BenchRequest
from .bench_service import BenchService, BenchStatus
from .errors import documented

MAX_LISTENERS = 256
_BACKLOG = 256
_TRY_AGAIN_LATER = 1013

_Text = Annotated[str | None, Query(max_length=1024)]


def bench_routes(service: BenchService) -> APIRouter:
    router = APIRouter(tags=["bench"])

    @router.get("/api/models")
    def models() -> list[str]:
        """The names that `model_name` may take."""
        return service.models()

    @router.post(
        "/api/models/bench",
        status_code=202,
        responses=documented("BAD_INPUT", "NOT_FOUND", "CONFLICT", "OVER", "COOLDOWN", "NOT_SUPPORTED"),
    )
    def start_bench(request: BenchRequest) -> BenchStatus:
        """Starts a benchmark. Follow it by its status, or on the WebSocket at /ws/bench."""
        return service.start(request)

    @router.get("/api/models/bench/status", responses=documented("BAD_INPUT", "NOT_FOUND"))
    def bench_status(name: Annotated[str, Query(min_length=1, max_length=1024)]) -> BenchStatus:
        """The state of a model's last benchmark."""
        return service.status(name)

    @router.get("/api/models/bench/list", responses=documented("BAD_INPUT"))
    def bench_list(
        model: _Text = None, device: _Text = None, limit: Annotated[int, Query(ge=1, le=5000)] = 200
    ) -> list[Report]:
        """The reports that were stored last, of every device in the ledger."""
        return list_reports(service.ledger, model, device, limit)

    @router.websocket("/ws/bench")
    async def bench_channel(socket: WebSocket) -> None:
        if len(service.listeners) >= MAX_LISTENERS:
            await socket.close(_TRY_AGAIN_LATER)
            return
        loop = asyncio.get_running_loop()
        backlog: asyncio.Queue[BenchStatus] = asyncio.Queue(_BACKLOG)

        def keep(status: BenchStatus) -> None:
            if backlog.full():  # A client that does not read loses the oldest.
                backlog.get_nowait()
            backlog.put_nowait(status)

        def listener(status: BenchStatus) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(keep, status)

        async def forward() -> None:
            with suppress(WebSocketDisconnect, RuntimeError):
                while True:
                    await socket.send_text((await backlog.get()).model_dump_json())

        service.listeners.add(listener)
        try:
            if (last := service.last) and last.state in ("queued", "running"):
                keep(last)
            await socket.accept()
            sender = asyncio.create_task(forward())
            try:
                while (await socket.receive())["type"] != "websocket.disconnect":
                    pass
            finally:
                sender.cancel()
        finally:
            service.listeners.discard(listener)

    return router
