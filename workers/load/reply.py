"""Reading one streamed completion: when its tokens came, how many there were, and how it ended."""

import json
import math
from typing import Any, NamedTuple

import orjson

from ...core.outcomes import Status
from .sse import EventParser, EventTooLarge

_OUTPUT_FIELDS = ("content", "reasoning", "reasoning_content", "tool_calls", "refusal")
_FAILED_FINISHES = ("abort", "error")
_QUOTE, _LF, _CR = b'"\n\r'


class Tokens(NamedTuple):
    number: int
    first_s: float
    last_s: float


class Reply:
    """A chunk with no text may be a token (a special one, or half a character) or may be nothing.
    Both readings are kept until the server's own count settles it."""

    def __init__(self, asked_tokens: int) -> None:
        self.asked_tokens = asked_tokens
        self.first_s = math.nan
        """The first chunk that may be a token."""
        self.last_s = math.nan
        self.over = False
        """The server has said that it is done, or has failed."""
        self.error: str | None = None
        self.output_tokens: int | None = None
        """As the server counts them, like the next."""
        self.prompt_tokens: int | None = None
        self._events = EventParser()
        self._texts = 0
        self._blanks = 0
        self._first_text_s = self._last_text_s = self._blank_finish_s = math.nan
        self._finish_reason: object = None
        self._frame: tuple[bytes, bytes] | None = None

    def feed(self, piece: bytes, now_s: float) -> None:
        # Nearly every piece is the one before it with another text, and needs no parsing to be counted.
        if self._frame:
            before, after = self._frame
            if piece.startswith(before) and piece.endswith(after):
                text = piece[len(before) : -len(after)]
                if text and _QUOTE not in text and _LF not in text and _CR not in text:
                    self._texts += 1
                    self.last_s = self._last_text_s = now_s
                    return
            self._frame = None
        self._parse(piece, now_s)

    def _parse(self, piece: bytes, now_s: float) -> None:
        data, starts_clean = b"", self._events.between_events
        try:
            events = self._events.feed(piece)
            alone = starts_clean and len(events) == 1 and self._events.between_events
            for kind, data in events:
                if kind == b"error":
                    self.error = error_message(data)
                elif data == b"[DONE]":
                    self.over = True
                elif data and (not kind or kind == b"message"):
                    text = self._take(data, now_s)
                    if alone and text and isinstance(text, str) and text.isascii():
                        self._frame = _frame_around(text, piece)
                if self.over or self.error:
                    self.over = True
                    return
        except EventTooLarge as error:
            self.error, self.over = str(error), True
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError):
            self.error, self.over = f"not a completion chunk: {data.decode(errors='replace')}", True

    def _take(self, data: bytes, now_s: float) -> object:
        """Returns what the chunk generated."""
        try:
            chunk = orjson.loads(data)
        except orjson.JSONDecodeError:
            # A token can end in the middle of a character, which orjson refuses.
            chunk = json.loads(data.decode(errors="replace"))
        if chunk.get("error") or chunk.get("object") == "error":
            self.error = error_message(data)
            return None
        if usage := chunk.get("usage"):
            self.output_tokens = _count(usage.get("completion_tokens"))
            self.prompt_tokens = _count(usage.get("prompt_tokens"))
        if not (choices := chunk.get("choices")):
            return None
        choice = choices[0]
        text = choice.get("text")
        if not text and (delta := choice.get("delta")):
            text = _delta_output(delta)
        if finish_reason := choice.get("finish_reason"):
            self._finish_reason = finish_reason
        if text:
            if not self._texts:
                self._first_text_s = now_s
            self._texts += 1
            self._last_text_s = now_s
        elif finish_reason:
            self._blank_finish_s = now_s
            return None
        elif text is None:
            return None
        else:
            self._blanks += 1
        if self._texts + self._blanks == 1:
            self.first_s = now_s
        self.last_s = now_s
        return text

    def tokens(self) -> Tokens:
        chunks = self._texts + self._blanks
        number = self.output_tokens
        # A running count, or a zero that stands for no count, can be below what we saw.
        if number is None or number < self._texts:
            reached_limit = chunks and self._finish_reason == "length"
            number = max(self._texts, self.asked_tokens if reached_limit else min(chunks, self.asked_tokens))
        if number <= self._texts:
            return Tokens(number, self._first_text_s, self._last_text_s)
        if not math.isnan(self._blank_finish_s) and (number == chunks + 1 or not chunks):
            return Tokens(number, self.first_s if chunks else self._blank_finish_s, self._blank_finish_s)
        return Tokens(number if chunks else 0, self.first_s, self.last_s)

    def ending(self) -> tuple[Status, str | None]:
        """How it ended, once no more will come."""
        number = self.tokens().number
        if self.error:
            return Status.ERROR, self.error
        if self._finish_reason in _FAILED_FINISHES:
            return Status.ERROR, f"the server gave up, with finish_reason {self._finish_reason}"
        if not number:
            return Status.ERROR, "HTTP 200 with no tokens"
        if number >= self.asked_tokens:
            return Status.COMPLETE, None
        if self.over or self._finish_reason:
            return Status.SHORT_OUTPUT, "fewer tokens than were asked for, in spite of ignore_eos"
        return Status.CUT_STREAM, "the stream ended before the reply did"


def _frame_around(text: str, piece: bytes) -> tuple[bytes, bytes] | None:
    parts = piece.split(orjson.dumps(text))
    return (parts[0] + b'"', b'"' + parts[1]) if len(parts) == 2 else None


def _delta_output(delta: dict[str, Any]) -> object:
    """What was generated: empty for a token with no text, None for a chunk that only names the role."""
    for name in _OUTPUT_FIELDS:
        if output := delta.get(name):
            return output
    return None if delta.get("role") else delta.get("content")


def _count(value: object) -> int | None:
    return int(value) if isinstance(value, int | float) and 0 <= value < 2**32 else None


def error_message(body: bytes) -> str:
    """The message in an error's JSON, however it is nested, or else the text itself."""
    text = body.decode(errors="replace")
    try:
        message = orjson.loads(text)
    except orjson.JSONDecodeError:
        return text or "no message"
    while isinstance(message, dict):
        message = message.get("error") or message.get("message") or message.get("detail")
    return message if message and isinstance(message, str) else text
