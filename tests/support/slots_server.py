"""An OpenAI-compatible server whose capacity is its number of slots. With 16 or more it runs out of memory.

In a `--witness` folder it keeps its own account of what happened, and takes orders:

  NAME.served   a byte for each request that it completed
  UUID.device   locked while it runs; if another engine has the lock, it leaves UUID.twice
  broken        it exits at once on the node named in this file, and its log gives no cause
  pause         the first engine to pass this many requests renames it to PID.paused, and waits until that goes
"""

import argparse
import asyncio
import fcntl
import json
import os
import sys
from contextlib import suppress
from itertools import count
from pathlib import Path

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--slots", type=int)
parser.add_argument("--mark", help="lets a test find the process")
parser.add_argument("--service-s", type=float, default=0.2)
parser.add_argument("--name")
parser.add_argument("--witness", type=Path)
options = parser.parse_args()
witness = options.witness
print("starting", flush=True)
if witness:
    for uuid in os.environ["FLEETTUNE_DEVICES"].split(","):
        try:
            fcntl.flock(os.open(witness / f"{uuid}.device", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            (witness / f"{uuid}.twice").touch()
    if (witness / "broken").exists() and (witness / "broken").read_text() == os.environ[
        "FLEETTUNE_NODE_NAME"
    ]:
        sys.exit(1)
if options.slots >= 16:
    sys.exit("torch.OutOfMemoryError: CUDA out of memory")
slots = asyncio.Semaphore(options.slots)
arrivals = count(1)


async def pause_if_told():
    number, paused = next(arrivals), witness / f"{os.getpid()}.paused"
    with suppress(FileNotFoundError):
        if number > int((witness / "pause").read_text()):
            (witness / "pause").rename(paused)
    while paused.exists():
        await asyncio.sleep(0.02)


async def complete(request):
    tokens = (await request.json())["max_tokens"]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    if witness:
        await pause_if_told()
    async with slots:
        for _ in range(tokens):
            await asyncio.sleep(options.service_s / tokens)
            await response.write(b'data: {"choices": [{"text": "x"}]}\n\n')
    if witness:
        with (witness / f"{options.name}.served").open("a") as served:
            served.write(".")
    usage = json.dumps({"choices": [], "usage": {"completion_tokens": tokens}})
    await response.write(f"data: {usage}\n\ndata: [DONE]\n\n".encode())
    return response


async def health(_):
    return web.Response()


app = web.Application()
app.add_routes([web.get("/health", health), web.post("/v1/completions", complete)])
web.run_app(app, host="127.0.0.1", port=options.port, handler_cancellation=True, shutdown_timeout=0.1)
