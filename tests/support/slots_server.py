"""An OpenAI-compatible server whose capacity is its number of slots. With 16 or more it runs out of memory."""

import argparse
import asyncio
import json
import sys

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--slots", type=int)
parser.add_argument("--mark", help="lets a test find the process")
options = parser.parse_args()
if options.slots >= 16:
    sys.exit("torch.OutOfMemoryError: CUDA out of memory")
slots = asyncio.Semaphore(options.slots)


async def complete(request):
    tokens = (await request.json())["max_tokens"]
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    async with slots:
        for _ in range(tokens):
            await asyncio.sleep(0.2 / tokens)
            await response.write(b'data: {"choices": [{"text": "x"}]}\n\n')
    usage = json.dumps({"choices": [], "usage": {"completion_tokens": tokens}})
    await response.write(f"data: {usage}\n\ndata: [DONE]\n\n".encode())
    return response


async def health(_):
    return web.Response()


app = web.Application()
app.add_routes([web.get("/health", health), web.post("/v1/completions", complete)])
web.run_app(app, host="127.0.0.1", port=options.port, handler_cancellation=True, shutdown_timeout=0.1)
