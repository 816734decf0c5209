"""Exact times, on a clock of our own. Each step is a time and what arrives then."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleettune.core.outcomes import Status
from fleettune.workers.load.reply import Reply, error_message
from support.socket_server import DONE, delta, event, text, usage


def read(asked, steps):
    reply = Reply(asked)
    for at, piece in steps.items():
        reply.feed(piece, at)
    return reply


WHOLE = {
    "role first": (1, {5: delta(role="assistant", content=""), 200: delta(content="a")}, (1, 200, 200)),
    "role beside text": (1, {5: delta(role="assistant", content="a")}, (1, 5, 5)),
    "reasoning": (2, {100: delta(reasoning="a"), 900: delta(content="b")}, (2, 100, 900)),
    "reasoning_content": (2, {100: delta(reasoning_content="a"), 900: delta(content="b")}, (2, 100, 900)),
    "tool call": (1, {5: delta(content=None), 70: delta(tool_calls=[{"index": 0}])}, (1, 70, 70)),
    "several tokens a chunk": (
        9,
        {100: text(), 140: text("abcd"), 180: text("abcd"), 400: text("", "length") + usage(9)},
        (9, 100, 180),
    ),
    "blank first token": (2, {10: text(""), 20: text(), 30: usage(2)}, (2, 10, 20)),
    "blank last token": (2, {10: text(), 20: text("", "length"), 30: usage(2)}, (2, 10, 20)),
    "blank only token": (1, {10: text("", "length"), 30: usage(1)}, (1, 10, 10)),
    "blank that is no token": (2, {1: text(""), 10: text(), 20: text(), 30: usage(2)}, (2, 10, 20)),
    "closing chunk": (2, {10: text(), 20: text(), 90: text("", "length") + usage(2)}, (2, 10, 20)),
    "no usage": (2, {1: text(""), 10: text(), 20: text(), 90: text("", "length")}, (2, 10, 20)),
    "no usage, merged chunks": (9, {10: text(), 20: text("abcdefgh", "length")}, (9, 10, 20)),
    "usage of zero": (2, {10: text(), 20: text(), 30: usage(0)}, (2, 10, 20)),
    "named ping": (1, {1: b"event: ping\ndata: hello\n\n", 10: text()}, (1, 10, 10)),
    "half a character": (1, {10: b'data: {"choices":[{"text":"\xe2\x82"}]}\n\n'}, (1, 10, 10)),
    "lone surrogate": (1, {10: text("\ud83d")}, (1, 10, 10)),
    "null error": (1, {10: text(error=None, usage=None)}, (1, 10, 10)),
}


@pytest.mark.parametrize(("asked", "steps", "tokens"), WHOLE.values(), ids=WHOLE)
def test_which_chunks_are_tokens(asked, steps, tokens):
    reply = read(asked, steps)
    assert reply.tokens() == tokens
    assert reply.ending() == (Status.COMPLETE, None)


@pytest.mark.parametrize(
    ("stream", "status", "words"),
    [
        (text() + event(object="error", message="boom"), Status.ERROR, "boom"),
        (text() + b"event: error\ndata: boom\n\n", Status.ERROR, "boom"),
        (text() + text("", "abort") + DONE, Status.ERROR, "abort"),
        (text() + b"data: <html>\n\n", Status.ERROR, "<html>"),
        (text("", "length") + DONE, Status.ERROR, "no tokens"),
        (usage(3) + DONE, Status.ERROR, "no tokens"),
        (text() + DONE, Status.SHORT_OUTPUT, "fewer"),
        (text("x", "length") + usage(1), Status.SHORT_OUTPUT, "fewer"),
        (text() * 2, Status.CUT_STREAM, "ended"),
    ],
)
def test_how_a_reply_fails(stream, status, words):
    ending, message = read(3, {1: stream}).ending()
    assert ending == status
    assert words in message


@pytest.mark.parametrize(
    "body", ['{"error": {"message": "no"}}', '{"error": "no"}', '{"detail": "no"}', "no"]
)
def test_error_messages_are_unwrapped(body):
    assert error_message(body.encode()) == "no"


KEYS = st.sampled_from(
    ["choices", "text", "delta", "content", "usage", "completion_tokens", "error", "finish_reason"]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(st.lists(ANY_JSON, max_size=3))
def test_any_json_ends_in_a_status_and_a_failure_has_a_message(chunks):
    reply = read(2, {1: b"".join(f"data: {json.dumps(chunk)}\n\n".encode() for chunk in chunks)})
    status, message = reply.ending()
    assert (status == Status.COMPLETE) == (message is None)


TEXTS = st.sampled_from(["a", "bb", "", "text", '"', "\\", "\n", "é", 'a", "finish_reason": "abort'])
PIECES = st.one_of(
    st.builds(text, TEXTS),
    st.builds(text, TEXTS, st.sampled_from([None, "length"])),
    st.builds(delta, content=TEXTS),
    st.sampled_from([text("a") * 2, text("a") + text("")[:20], text("")[20:], b"event: ping\n", usage(3)]),
)


@settings(max_examples=300)
@given(st.lists(PIECES, max_size=8))
def test_counting_a_repeated_chunk_unparsed_changes_nothing(pieces):
    whole, halved = Reply(3), Reply(3)
    for at, piece in enumerate([text("a"), text("a"), *pieces]):
        whole.feed(piece, at)
        for half in (piece[:3], piece[3:]):
            if not halved.over:
                halved.feed(half, at)
        assert (whole.tokens(), whole.ending()) == (halved.tokens(), halved.ending())
        if whole.over:
            break
