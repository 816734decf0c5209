import json

import pytest

from fleettune.core.errors import InputError
from fleettune.workers.load.prompts import PIECE_TOKENS, body_pieces
from fleettune.workers.load.target import Target
from support.socket_server import requests_at

URL = "http://127.0.0.1:1/v1"


def body(requests, index, api="completions", vocab_size=32000, model="m"):
    target = Target(URL, model, vocab_size, api)
    return json.loads(b"".join(body_pieces(requests, index, target, int(requests.prompt_tokens[index]))))


def prompt(requests, index, api="completions", **options):
    sent = body(requests, index, api, **options)
    return sent["prompt"] if api == "completions" else sent["messages"][0]["content"].split()


def shared_tokens(one, other):
    return [*(a == b for a, b in zip(one, other, strict=False)), False].index(False)


@pytest.mark.parametrize("api", ["completions", "chat"])
@pytest.mark.parametrize("length", [1, 5, PIECE_TOKENS, PIECE_TOKENS + 1, 100_000])
def test_a_prompt_has_its_length(api, length):
    assert len(prompt(requests_at([0], length, blocks=[[1, 2, 3]]), 0, api)) == length


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_prompts_share_their_common_blocks_and_no_more(api):
    paths = [[1, 2, 3], [1, 2, 4], [1, 2, 3], [1], [9], [], []]
    requests = requests_at([0] * 7, [14, 14, 10, 14, 14, 14, 14], blocks=paths)
    first, *others = (prompt(requests, index, api) for index in range(7))
    assert [shared_tokens(first, other) for other in others] == [8, 10, 4, 0, 0, 0]
    assert shared_tokens(*others[-2:]) == 0


@pytest.mark.parametrize(
    ("vocab_size", "plain"),
    [(131_072, range(1000, 131_072)), (128_256, range(128_000)), (49_152, range(17, 49_152)), (1, range(1))],
    ids=["mistral", "llama 3", "smollm", "tiny"],
)
def test_no_special_tokens(vocab_size, plain):
    ids = prompt(requests_at([0], 200_000), 0, vocab_size=vocab_size)
    assert min(ids) in plain
    assert max(ids) in plain
    assert len(set(ids)) > vocab_size / 2


def test_a_model_name_stays_text():
    name = 'a","prompt":"b\n'
    assert body(requests_at([0]), 0, model=name)["model"] == name


@pytest.mark.parametrize(
    "url",
    [
        "ftp://h/v1",
        "http:///v1",
        "http://u:secret@h/v1",
        "http://h/v1?key=secret",
        "http://h:x/v1",
        "http://h/\r\nA: b",
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(InputError) as refusal:
        Target(url, "m", 100)
    assert "secret" not in str(refusal.value)


def test_a_key_cannot_add_a_header_or_be_printed():
    with pytest.raises(InputError, match="line break"):
        Target(URL, "m", 100, api_key="secret\r\nA: b")
    assert "secret" not in repr(Target(URL, "m", 100, api_key="secret"))
