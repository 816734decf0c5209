"""Measuring logs of prompts, messages and conversations. Only lengths and hashes leave this module."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import orjson

from ..errors import InputError
from .blocks import mix
from .ragged import Ids, Ints
from .table import Table
from .tokenizer import Tokenizer

MAX_TURNS = 1000
"""In a conversation that is replayed turn by turn."""
MAX_BLOCKS = 200_000_000
_BATCH = 256
_ROLES = {"human": "user", "developer": "system"} | dict.fromkeys(
    ("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"
)


@dataclass(frozen=True)
class Measured:
    """One entry per request. A conversation's row gives several."""

    rows: Ints
    prompt_tokens: Ints
    """0 for a prompt that is empty or that the chat template refuses."""
    reply_tokens: Ints
    ids: Ids
    id_counts: Ints
    notes: list[str]


@dataclass(frozen=True)
class _Request:
    row: int
    prompt: str | list[int]
    reply: str
    templated: bool = False


def measure(table: Table, tokenizer: Tokenizer, block_tokens: int, *, every_turn: bool) -> Measured:
    cautions: set[str] = set()
    requests = _requests(table, tokenizer, every_turn, cautions)
    weights = mix(np.arange(block_tokens))
    counts, ids, blocks = [], [np.empty(0, np.uint64)], 0
    while batch := list(islice(requests, _BATCH)):
        replies = tokenizer.encode([request.reply for request in batch], add_special_tokens=False)
        for request, tokens, reply in zip(batch, _prompt_tokens(batch, tokenizer), replies, strict=True):
            whole = len(tokens) // block_tokens
            counts.append((request.row, len(tokens), len(reply), whole))
            ids.append(
                mix(np.array(tokens[: whole * block_tokens], np.int64)).reshape(-1, block_tokens) @ weights
            )
            blocks += whole
        if blocks > MAX_BLOCKS:
            raise InputError(f"{table.source}: holds over {MAX_BLOCKS * block_tokens:,} tokens. Cut it down.")
    rows, prompts, outputs, id_counts = np.array(counts, np.int64).reshape(-1, 4).T
    notes = [f"Measured with the tokenizer of {tokenizer.name}.", *sorted(cautions)]
    return Measured(rows, prompts, outputs, np.concatenate(ids), id_counts, notes)


def _prompt_tokens(batch: list[_Request], tokenizer: Tokenizer) -> Iterator[list[int]]:
    # A chat template writes the special tokens itself.
    encoded = {
        templated: iter(
            tokenizer.encode(
                [
                    each.prompt
                    for each in batch
                    if isinstance(each.prompt, str) and each.templated == templated
                ],
                add_special_tokens=not templated,
            )
        )
        for templated in (False, True)
    }
    return (next(encoded[each.templated]) if isinstance(each.prompt, str) else each.prompt for each in batch)


def _requests(table: Table, tokenizer: Tokenizer, every_turn: bool, cautions: set[str]) -> Iterator[_Request]:
    for row in range(len(table)):
        cells = {field: column[row] for field, column in table.texts.items()}
        reply = _text(cells.get("response"), cautions)
        prompt = cells.get("prompt")
        is_chat = isinstance(prompt, list) and any(isinstance(item, dict) for item in prompt)
        field = "messages" if cells.get("messages") else "prompt" if is_chat else None
        if not field:
            yield _Request(row, _plain_prompt(table, row, prompt, cautions), reply)
            continue
        messages = [_message(table, row, field, each, cautions) for each in _list(table, row, field)]
        tools = _list(table, row, "tools") if cells.get("tools") else None
        turns = [place for place, each in enumerate(messages) if place and each["role"] == "assistant"]
        answered = len(messages) - 1 in turns
        if not (every_turn and turns and (answered or "from" in messages[0])):
            turns = [len(messages) - 1 if answered else len(messages)]
        if len(turns) > MAX_TURNS:
            raise table.error(row, field, f"has over {MAX_TURNS:,} turns. Split or remove the row.")
        for turn in turns:
            answer = messages[turn]["content"] if turn < len(messages) else reply
            rendered = tokenizer.render(messages[:turn], tools) if turn else None
            yield _Request(row, rendered or [], answer, templated=True)


def _plain_prompt(table: Table, row: int, prompt: Any, cautions: set[str]) -> str | list[int]:
    if not prompt:
        return []
    if isinstance(prompt, list) and all(type(token) is int and 0 <= token < 2**32 for token in prompt):
        return prompt
    if isinstance(prompt, list) and len(prompt) == 1:
        prompt = prompt[0]
    if not isinstance(prompt, str):
        raise table.error(row, "prompt", "is neither a text nor token ids. Mend or remove the row.")
    return _text(prompt, cautions)


def _list(table: Table, row: int, field: str) -> list[Any]:
    value = table.texts[field][row]
    try:
        value = orjson.loads(value) if isinstance(value, str) else value
    except orjson.JSONDecodeError:
        value = None
    if not isinstance(value, list):
        raise table.error(row, field, "is not a JSON list. Mend or remove the row.")
    return value


def _message(table: Table, row: int, field: str, message: Any, cautions: set[str]) -> dict[str, Any]:
    role = message.get("role") or message.get("from") if isinstance(message, dict) else None
    if not isinstance(role, str):
        raise table.error(row, field, "has a message with no `role` or `from`. Mend or remove the row.")
    content = _text(message.get("content") or message.get("value"), cautions)
    given = {key: value for key, value in message.items() if value is not None}
    role = role.strip().lower()
    return given | {"role": _ROLES.get(role, role), "content": content}


def _text(content: Any, cautions: set[str]) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            cautions.add("Images and other parts that are not text count for no tokens.")
        content = "\n".join(part for part in parts if isinstance(part, str))
    text = "" if content is None else str(content)
    if "\ufffd" in text:
        cautions.add("Some text is not valid UTF-8, so its token counts are inexact. Save the file as UTF-8.")
    return text
