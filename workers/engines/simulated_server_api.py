"""The simulated server's HTTP routes: the part of vLLM's API that fleettune uses."""

import time
import uuid
from contextlib import aclosing, suppress
from functools import partial
from typing import Any

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from ...core.sim.facts import VERSION
from ...core.sim.replay import too_long_message
from .simulated_server_engine import LiveEngine

_MAX_BODY_BYTES = 64 * 2**20
_WORD = " word"


class _StreamOptions(BaseModel):
    include_usage: bool = False


class _Body(BaseModel):
    model: str
    max_tokens: PositiveInt = 16
    stream: bool = False
    stream_options: _StreamOptions | None = None


class _CompletionBody(_Body):
    prompt: list[int] | str = Field(min_length=1)

    def tokens(self) -> list[Any]:
        """A word counts as a token."""
        return self.prompt if isinstance(self.prompt, list) else self.prompt.split() or [self.prompt]


class _Message(BaseModel):
    role: str
    content: str


class _ChatBody(_Body):
    messages: list[_Message] = Field(min_length=1)

    def tokens(self) -> list[Any]:
        return [word for message in self.messages for word in (message.role, *message.content.split())]


def _refusal(status: int, message: str) -> web.Response:
    kind = "NotFoundError" if status == 404 else "BadRequestError"
    return web.json_response({"error": {"message": message, "type": kind, "code": status}}, status=status)


def _event(payload: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(payload) + b"\n\n"


async def _complete(engine: LiveEngine, http: web.Request, chat: bool) -> web.StreamResponse:
    try:
        body = (_ChatBody if chat else _CompletionBody).model_validate_json(await http.read())
    except ValidationError as error:
        first = error.errors()[0]
        return _refusal(400, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}")
    if body.model != engine.served_name:
        return _refusal(404, f"The model `{body.model}` does not exist. Valid aliases: {engine.served_name}.")
    prompt, limit = body.tokens(), engine.deployment.max_tokens
    if len(prompt) >= limit:
        return _refusal(400, too_long_message(limit, len(prompt)))
    if isinstance(prompt[0], int) and max(prompt) >= engine.deployment.shape.vocab_size:
        return _refusal(400, f"Token id {max(prompt)} is out of vocabulary")
    tokens = min(body.max_tokens, limit - len(prompt))
    usage = {"prompt_tokens": len(prompt), "completion_tokens": tokens, "total_tokens": len(prompt) + tokens}
    kind = "chat.completion" + ".chunk" * body.stream if chat else "text_completion"
    head = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": body.model,
    }

    def reply(text: str, finish_reason: str | None) -> dict[str, Any]:
        message = {"delta" if body.stream else "message": {"role": "assistant", "content": text}}
        choice = {"index": 0, **(message if chat else {"text": text}), "finish_reason": finish_reason}
        return {**head, "choices": [choice]}

    async with aclosing(engine.generate(prompt, tokens)) as progress:
        if not body.stream:
            async for _ in progress:
                pass
            return web.json_response({**reply(_WORD * tokens, "length"), "usage": usage})
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(http)
        token, ending = _event(reply(_WORD, None)), _event(reply(_WORD, "length"))
        if body.stream_options and body.stream_options.include_usage:
            ending += _event({**head, "choices": [], "usage": usage})
        sent = 0
        with suppress(ConnectionError):
            async for made in progress:
                if made < tokens:
                    await response.write(token * (made - sent))
                else:
                    await response.write_eof(token * (made - sent - 1) + ending + b"data: [DONE]\n\n")
                sent = made
        return response


def application(engine: LiveEngine) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        return web.Response()

    async def version(_: web.Request) -> web.Response:
        return web.json_response({"version": VERSION})

    async def models(_: web.Request) -> web.Response:
        model = {"id": engine.served_name, "object": "model", "max_model_len": engine.deployment.max_tokens}
        return web.json_response({"object": "list", "data": [model]})

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(engine), headers={"Content-Type": CONTENT_TYPE_LATEST})

    app = web.Application(client_max_size=_MAX_BODY_BYTES)
    app.router.add_get("/health", health)
    app.router.add_get("/version", version)
    app.router.add_get("/v1/models", models)
    app.router.add_get("/metrics", metrics)
    app.router.add_post("/v1/completions", partial(_complete, engine, chat=False))
    app.router.add_post("/v1/chat/completions", partial(_complete, engine, chat=True))
    return app
