"""What llama.cpp will allocate for a model, worked out from its GGUF header."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ..errors import InputError
from ..gguf_header import GgufHeader, LongArray
from ..record import Record

_UBATCH = 512
_CACHE_PADDING = 256
_F16, _F32 = 2, 4
_MAX_LAYERS = 1024
_LAYER_TENSOR = re.compile(r"blk\.(\d{1,4})\.(.*)")

# Every nth layer sees the whole context, and the rest a window. llama.cpp knows this by architecture.
_FULL_ATTENTION_EVERY = {
    "gemma2": 2,
    "gemma3": 6,
    "gemma3n": 5,
    "gpt-oss": 2,
    "cohere2": 4,
    "exaone4": 4,
    "olmo2": 4,
}


class Allocation(Record):
    """Bytes."""

    weights: int
    kv_cache: int
    compute: int

    @property
    def total(self) -> int:
        return self.weights + self.kv_cache + self.compute


def estimate(header: GgufHeader, context_tokens: int, flash_attention: bool = True) -> Allocation:
    """For one sequence with an f16 cache. Every expert counts, since all are resident."""
    cells = _padded(context_tokens)
    tokens = min(_UBATCH, context_tokens)
    width = _number(header, "embedding_length")
    logits = (header.vocab_size or 0) + 2 * width
    scores = cells * (1 + (0 if flash_attention else _number(header, "attention.head_count")))
    return Allocation(
        weights=sum(tensor.size_bytes for tensor in header.tensors),
        kv_cache=sum(_cache_bytes(header, cells)),
        compute=tokens * _F32 * max(logits, scores + 4 * width + 3 * _number(header, "feed_forward_length")),
    )


def on_gpu(allocation: Allocation, header: GgufHeader, offload: int) -> Allocation:
    """The part of an allocation that a GPU holds when it is given `offload` layers."""
    layers = _layer_count(header)
    share = min(1, offload / layers)
    output = sum(tensor.size_bytes for tensor in header.tensors if not _LAYER_TENSOR.match(tensor.name))
    repeating = max(allocation.weights - output, 0)
    return allocation.replace(
        weights=round(repeating * share) + (output - _lookup_bytes(header) if offload else 0),
        kv_cache=round(allocation.kv_cache * share),
    )


def active_bytes(header: GgufHeader) -> int:
    """The weights that are read for each generated token."""
    experts, used = _number(header, "expert_count"), _number(header, "expert_used_count")
    routed = used / experts if experts and used else 1
    read = sum(tensor.size_bytes * (routed if "_exps" in tensor.name else 1) for tensor in header.tensors)
    return max(round(read) - _lookup_bytes(header), 1)


def _lookup_bytes(header: GgufHeader) -> int:
    """Embedding tables stay on the host and give a row per token, unless one is the output layer too."""
    sizes = {tensor.name: tensor.size_bytes for tensor in header.tensors}
    untied = sizes.get("token_embd.weight", 0) if "output.weight" in sizes else 0
    return untied + sizes.get("per_layer_token_embd.weight", 0)


def _cache_bytes(header: GgufHeader, cells: int) -> Iterator[int]:
    tensors: defaultdict[int, list[str]] = defaultdict(list)
    for tensor in header.tensors:
        if match := _LAYER_TENSOR.match(tensor.name):
            tensors[int(match[1])].append(match[2])
    # The last layers may reuse earlier layers' cache, or serve only to draft tokens.
    uncached = _number(header, "attention.shared_kv_layers") + _number(header, "nextn_predict_layers")
    for layer in range(_layer_count(header) - uncached):
        names = tensors[layer]
        recurrent = any(name.startswith(("ssm_", "shortconv", "time_mix")) for name in names)
        if recurrent:
            yield _state_bytes(header)
        # In a hybrid model only the layers with an attention block of their own keep a cache.
        if not recurrent or any(name.startswith("attn_output") for name in names):
            window = _window(header, layer)
            kept = min(cells, _padded(window + _UBATCH)) if window else cells
            yield kept * _F16 * _values_per_token(header, layer, bool(window))


def _values_per_token(header: GgufHeader, layer: int, windowed: bool) -> int:
    heads = _number(header, "attention.head_count", layer)
    kv_heads = _number(header, "attention.head_count_kv", layer, default=heads)
    key = _number(
        header, "attention.key_length", default=_number(header, "embedding_length") // max(heads, 1)
    )
    value = _number(header, "attention.value_length", default=key)
    if windowed:
        key = _number(header, "attention.key_length_swa", default=key)
        value = _number(header, "attention.value_length_swa", default=value)
    # Latent attention keeps one compressed vector, from which the values are read too.
    return kv_heads * (key if header.get("attention.key_length_mla") else key + value)


def _window(header: GgufHeader, layer: int) -> int:
    pattern = header.get("attention.sliding_window_pattern", _FULL_ATTENTION_EVERY.get(header.architecture))
    if isinstance(pattern, list):
        windowed = layer < len(pattern) and bool(pattern[layer])
    else:
        windowed = isinstance(pattern, int) and pattern > 0 and (layer + 1) % pattern != 0
    return _number(header, "attention.sliding_window") if windowed else 0


def _state_bytes(header: GgufHeader) -> int:
    inner, state = _number(header, "ssm.inner_size"), _number(header, "ssm.state_size")
    convolved = inner + 2 * _number(header, "ssm.group_count") * state
    return _F32 * (inner * state + max(_number(header, "ssm.conv_kernel") - 1, 0) * convolved)


def _layer_count(header: GgufHeader) -> int:
    if not 0 < (layers := _number(header, "block_count")) <= _MAX_LAYERS:
        raise InputError(
            f"its header ('{header.architecture[:40]}') gives no usable layer count, so it is no language model. "
            "A projector or an adapter cannot be benchmarked alone."
        )
    return layers


def _number(header: GgufHeader, key: str, layer: int | None = None, default: int = 0) -> int:
    """A value that may be given per layer: that layer's, or else the largest."""
    value: Any = header.get(key, default)
    if isinstance(value, list) and all(isinstance(item, int) for item in value):
        value = value[layer] if layer is not None and layer < len(value) else max(value, default=default)
    if isinstance(value, str | float | list | LongArray) or value < 0:
        raise InputError(f"its header's {key} is not a count.")
    return int(value)


def _padded(cells: int) -> int:
    return cells + -cells % _CACHE_PADDING
