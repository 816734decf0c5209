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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]
