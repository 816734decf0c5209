import json

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from fleettune.core.traces.source import load_trace
from fleettune.core.traces.spec import WorkloadSpec

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'tool' %}{{ raise_exception('refused ' + message.content) }}{% endif %}"
    "{{ message.role }} {{ message.content }} end {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path, model=None, **settings):
    return load_trace(WorkloadSpec(trace=str(path), **settings), model and str(model))


def words(start, count):
    return " ".join(f"w{number}" for number in range(start, start + count))


def write_tokenizer(folder, template=CHAT_TEMPLATE):
    """A tokenizer with one token for each word."""
    names = ["unknown", "system", "user", "assistant", "end", *words(0, 2000).split()]
    tokenizer = Tokenizer(models.WordLevel({name: id for id, name in enumerate(names)}, unk_token="unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def replayed_reuse(schedule):
    """The share of prompt tokens that an endless cache would hit."""
    requests = schedule.requests
    cache = set(schedule.primers.block_ids.tolist()) if schedule.primers else set()
    hits = []
    for index in range(len(requests)):
        blocks = requests.blocks_of(index).tolist()
        hits.append(next((depth for depth, block in enumerate(blocks) if block not in cache), len(blocks)))
        cache.update(blocks)
    tokens = np.minimum(np.array(hits) * requests.block_tokens, requests.prompt_tokens)
    return tokens.sum() / requests.prompt_tokens.sum()
