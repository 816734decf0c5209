"""Small GGUF files written by the reference library: real headers over weights that mean nothing."""

import gguf
import numpy as np

LLAMA = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4, "attention.head_count_kv": 2}


def write_gguf(path, architecture="llama", keys=LLAMA, tensors=None, vocabulary=2000, split_every=0):
    """`tensors` maps names to shapes, in float16. Returns the first part."""
    if tensors is None:
        tensors = {"token_embd.weight": (vocabulary, 64)}
        tensors |= {f"blk.{layer}.attn_q.weight": (64, 64) for layer in range(keys["block_count"])}
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split_every)
    for key, value in keys.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_token_list([f"token{number}" for number in range(vocabulary)])
    for name, shape in tensors.items():
        writer.add_tensor(name, np.zeros(shape, np.float16))
    return _finish(writer, path)


def write_runnable_gguf(path, width=64, vocabulary=256):
    """A one-layer Llama with random weights and no tokenizer, which the real llama-bench runs in a moment."""
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": 1024, "vocab_size": vocabulary, "attention.head_count": 2}
    for key, value in (sizes | dict.fromkeys(("embedding_length", "feed_forward_length"), width)).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (vocabulary, width)} | {f"blk.0.{name}": (width, width) for name in matrices}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32))
    return _finish(writer, path)


def _finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
