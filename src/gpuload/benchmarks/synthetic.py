"""Seeded checkpoints for the demo and the benchmarks, written by the `safetensors` and `gguf` packages."""

import json
import math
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
_TOP_EXPONENT_BIT_CLEARED = 0xBFFF  # of a bfloat16, which is then finite and under 2

Shape = tuple[int, ...]


class Model(NamedTuple):
    """The sizes of a Qwen3, or with experts of a Qwen3 MoE."""

    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    experts: int = 0


class Weight(NamedTuple):
    """One tensor of a model, with a layer's experts stacked."""

    name: str  # Hugging Face's
    gguf_name: str
    shape: Shape

    @property
    def is_stacked(self) -> bool:
        return len(self.shape) == 3

    @property
    def expert_names(self) -> list[str]:
        """The names that a stack's experts have in safetensors, where each is a tensor of its own."""
        return [self.name.replace("experts.", f"experts.{expert}.") for expert in range(self.shape[0])]


def weights(model: Model) -> Iterator[Weight]:
    """Every tensor of the model, in the order in which they are written."""
    yield Weight("model.embed_tokens.weight", "token_embd.weight", (model.vocabulary, model.hidden))
    for layer in range(model.layers):
        for name, gguf_name, shape in _layer_weights(model):
            yield Weight(f"model.layers.{layer}.{name}.weight", f"blk.{layer}.{gguf_name}.weight", shape)
    yield Weight("model.norm.weight", "output_norm.weight", (model.hidden,))


def _layer_weights(model: Model) -> list[Weight]:
    """Under the names of their modules within the layer."""
    square = (model.hidden, model.hidden)
    widening = (model.intermediate, model.hidden)
    narrowing = (model.hidden, model.intermediate)
    attention = [
        Weight("input_layernorm", "attn_norm", (model.hidden,)),
        Weight("post_attention_layernorm", "ffn_norm", (model.hidden,)),
        Weight("self_attn.q_norm", "attn_q_norm", (HEAD_DIM,)),
        Weight("self_attn.k_norm", "attn_k_norm", (HEAD_DIM,)),
        Weight("self_attn.q_proj", "attn_q", square),
        Weight("self_attn.k_proj", "attn_k", square),
        Weight("self_attn.v_proj", "attn_v", square),
        Weight("self_attn.o_proj", "attn_output", square),
    ]
    if not model.experts:
        return [
            *attention,
            Weight("mlp.gate_proj", "ffn_gate", widening),
            Weight("mlp.up_proj", "ffn_up", widening),
            Weight("mlp.down_proj", "ffn_down", narrowing),
        ]
    return [
        *attention,
        Weight("mlp.gate", "ffn_gate_inp", (model.experts, model.hidden)),
        Weight("mlp.experts.gate_proj", "ffn_gate_exps", (model.experts, *widening)),
        Weight("mlp.experts.up_proj", "ffn_up_exps", (model.experts, *widening)),
        Weight("mlp.experts.down_proj", "ffn_down_exps", (model.experts, *narrowing)),
    ]


def write_safetensors(model: Model, folder: Path, shard_bytes: int, seed: int = 0) -> None:
    """Write random bfloat16 values into a new folder, as shards with an index."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    shards = _shards(_unstacked_shapes(model), shard_bytes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: _random_bfloat16(shape, random) for name, shape in shard.items()}, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _unstacked_shapes(model: Model) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for weight in weights(model):
        if weight.is_stacked:
            shapes |= dict.fromkeys(weight.expert_names, weight.shape[1:])
        else:
            shapes[weight.name] = weight.shape
    return shapes


def _shards(shapes: dict[str, Shape], shard_bytes: int) -> list[dict[str, Shape]]:
    """A shard ends with the tensor that fills it, even among a layer's experts, as real ones do."""
    shards: list[dict[str, Shape]] = [{}]
    filled = 0
    for name, shape in shapes.items():
        if filled >= shard_bytes:
            shards.append({})
            filled = 0
        shards[-1][name] = shape
        filled += math.prod(shape) * torch.bfloat16.itemsize
    return shards


def _random_bfloat16(shape: Shape, random: np.random.Generator) -> torch.Tensor:
    """Random bits, which cost a fraction of what sampling normal values does."""
    bits = random.integers(1 << 16, size=shape, dtype=np.uint16) & _TOP_EXPONENT_BIT_CLEARED
    return torch.from_numpy(bits).view(torch.bfloat16)


def write_gguf(model: Model, path: Path, formats: Mapping[str, str], seed: int = 0) -> None:
    """Write random blocks, with norms and routers in float32.

    `formats` maps substrings of GGUF names to block types, and the first that a matrix's name holds decides.
    So `{"attn": "Q4_0", "": "Q4_K"}` makes attention Q4_0, and every other matrix Q4_K.
    """
    architecture = "qwen3moe" if model.experts else "qwen3"
    writer = gguf.GGUFWriter(path, architecture, use_temp_file=True)
    _add_settings(writer, model)
    for weight_seed, weight in enumerate(weights(model), seed):
        name = weight.gguf_name
        is_norm = len(weight.shape) == 1
        is_router = "gate_inp" in name
        if is_norm or is_router:
            writer.add_tensor(name, np.random.default_rng(weight_seed).standard_normal(weight.shape, np.float32))
            continue
        format = next(format for substring, format in formats.items() if substring in name)
        blocks = random_blocks(format, math.prod(weight.shape) // BLOCKS[format].block, weight_seed)
        rows = blocks.reshape(*weight.shape[:-1], -1)
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, model: Model) -> None:
    """Enough for `from_pretrained` to build the model."""
    writer.add_block_count(model.layers)
    writer.add_context_length(256)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.intermediate)
    writer.add_head_count(model.hidden // HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(2)
