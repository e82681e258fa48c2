"""Seeded checkpoints for the demo and the benchmarks, written by the `safetensors` and `gguf` packages."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from gpuload.benchmarks.synthetic_blocks import random_blocks
from gpuload.formats import BLOCKS

HEAD_DIM = 64


class Model(NamedTuple):
    """A Qwen3, or with experts a Qwen3 MoE."""

    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    experts: int = 0


class Weight(NamedTuple):
    name: str  # Hugging Face's, with experts stacked
    gguf_name: str
    shape: tuple[int, ...]


def weights(model: Model) -> Iterator[Weight]:
    hidden, wide = model.hidden, model.intermediate
    yield Weight("model.embed_tokens.weight", "token_embd.weight", (model.vocabulary, hidden))
    block = [
        ("input_layernorm", "attn_norm", (hidden,)),
        ("post_attention_layernorm", "ffn_norm", (hidden,)),
        *((f"self_attn.{x}_norm", f"attn_{x}_norm", (HEAD_DIM,)) for x in "qk"),
        *((f"self_attn.{x}_proj", f"attn_{x}", (hidden, hidden)) for x in "qkv"),
        ("self_attn.o_proj", "attn_output", (hidden, hidden)),
        *([("mlp.gate", "ffn_gate_inp", (model.experts, hidden))] if model.experts else []),
    ]
    for x, shape in ("gate", (wide, hidden)), ("up", (wide, hidden)), ("down", (hidden, wide)):
        stacked = (f"mlp.experts.{x}_proj", f"ffn_{x}_exps", (model.experts, *shape))
        block.append(stacked if model.experts else (f"mlp.{x}_proj", f"ffn_{x}", shape))
    for layer in range(model.layers):
        for name, gguf_name, size in block:
            yield Weight(f"model.layers.{layer}.{name}.weight", f"blk.{layer}.{gguf_name}.weight", size)
    yield Weight("model.norm.weight", "output_norm.weight", (hidden,))


def write_safetensors(model: Model, folder: Path, shard_bytes: int, seed: int = 0) -> None:
    """Random bfloat16 values, with a tensor for each expert. Shards end wherever they fill up."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    shards: list[dict[str, tuple[int, ...]]] = [{}]
    held = 0
    for name, _, shape in weights(model):
        each = {name.replace("experts.", f"experts.{e}."): shape[1:] for e in range(model.experts)}
        for key, size in (each if len(shape) == 3 else {name: shape}).items():
            if held >= shard_bytes:
                shards, held = [*shards, {}], 0
            shards[-1][key] = size
            held += 2 * int(np.prod(size))
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        # Clearing an exponent bit keeps every value finite, at a fraction of the cost of sampling normals.
        bits = {key: random.integers(1 << 16, size=size, dtype=np.uint16) & 0xBFFF for key, size in shard.items()}
        save_file({key: torch.from_numpy(array).view(torch.bfloat16) for key, array in bits.items()}, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def write_gguf(model: Model, path: Path, formats: Mapping[str, str], seed: int = 0) -> None:
    """Random blocks. `formats` maps a part of a name to a type; the first that a matrix's name holds decides."""
    writer = gguf.GGUFWriter(path, "qwen3moe" if model.experts else "qwen3", use_temp_file=True)
    writer.add_block_count(model.layers)
    writer.add_context_length(256)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.intermediate)
    writer.add_head_count(model.hidden // HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(2)
    for number, (_, name, shape) in enumerate(weights(model), seed):
        if len(shape) == 1 or "gate_inp" in name:
            writer.add_tensor(name, np.random.default_rng(number).standard_normal(shape, np.float32))
            continue
        format = next(format for part, format in formats.items() if part in name)
        blocks = random_blocks(format, int(np.prod(shape)) // BLOCKS[format].block, number)
        writer.add_tensor(name, blocks.reshape(*shape[:-1], -1), raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
