"""Seeded checkpoints for the demo and the benchmarks, written by the `safetensors` and `gguf` packages."""

import itertools
import json
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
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
_STARTS = 1 << 16  # the places in a pool of random values at which a tensor may begin

Shape = tuple[int, ...]


class ModelSizes(NamedTuple):
    """The sizes of a Qwen3, or with experts of a Qwen3 MoE."""

    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    experts: int = 0
    queries: int = 0  # the rows of q_proj, if they are not `hidden`
    keys: int = 0  # the same for k_proj and v_proj


QWEN3_8B = ModelSizes(36, 4096, 12288, vocabulary=151936, keys=1024)
QWEN3_30B_A3B = ModelSizes(48, 2048, 768, vocabulary=151936, experts=128, queries=4096, keys=512)

MODELS = ("dense", "moe", "gguf")  # what `generate` can write
# With real shapes: each one's sizes, and the bytes of a layer in its files, rounded down.
_REAL_MODELS = {"dense": (QWEN3_8B, 0.385e9), "moe": (QWEN3_30B_A3B, 1.24e9), "gguf": (QWEN3_30B_A3B, 0.40e9)}
_Q4_K_M = {"ffn_down": "Q6_K", "attn_v": "Q6_K", "": "Q4_K"}
_REAL_SHARD_BYTES = 4 * 10**9


class TensorSpec(NamedTuple):
    """One tensor of a model, with a layer's experts stacked.

    An example is
    `TensorSpec("model.layers.0.mlp.experts.up_proj.weight", "blk.0.ffn_up_exps.weight", (128, 768, 2048))`.
    """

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


def generate(name: str, gigabytes: float, folder: Path, real_shapes: bool = False) -> Path:
    """Write one of `MODELS` into the folder, and return its path.

    `gigabytes` is about the model's size in bfloat16, and "gguf" is the dense model in Q4_K. With `real_shapes` the
    layers are a published model's, `gigabytes` is the least size of the files, and "gguf" is the MoE in Q4_K_M.
    """
    if real_shapes:
        published, layer_bytes = _REAL_MODELS[name]
        model = published._replace(layers=math.ceil(gigabytes * 1e9 / layer_bytes))
        shard_bytes = _REAL_SHARD_BYTES
    else:
        model = _moe_model(gigabytes) if name == "moe" else _dense_model(gigabytes)
        shard_bytes = int(gigabytes * 1e9 / 3.9)  # four shards, even if the model comes out a little large
    path = folder / name
    if name == "gguf":
        write_gguf(model, path, _Q4_K_M if real_shapes else {"": "Q4_K"})
    else:
        write_safetensors(model, path, shard_bytes)
    return path


def generate_each(
    names: Iterable[str], gigabytes: float, folder: Path | None = None, real_shapes: bool = False
) -> Iterator[tuple[str, str]]:
    """Each model's name and path. One is on the disk at a time, below `folder` or else in the temporary folder."""
    for name in names:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            yield name, str(generate(name, gigabytes, Path(scratch), real_shapes))


def _dense_model(gigabytes: float) -> ModelSizes:
    """A model of few, large tensors, with as many layers as make up that size in bfloat16."""
    parameters = gigabytes * 1e9 / torch.bfloat16.itemsize
    hidden = 2048 if gigabytes >= 0.5 else 256
    intermediate = 3 * hidden
    in_a_layer = 4 * hidden * hidden + 3 * hidden * intermediate
    layers = round(parameters / in_a_layer) - 1  # the embedding is about as large as one more
    return ModelSizes(max(layers, 1), hidden, intermediate, vocabulary=12 * hidden)


def _moe_model(gigabytes: float) -> ModelSizes:
    """A model of many small tensors. From 2 GB up it has Qwen3-30B-A3B's 48 layers, and only its experts widen."""
    parameters = gigabytes * 1e9 / torch.bfloat16.itemsize
    hidden = 256
    experts = 128
    layers = min(max(round(24 * gigabytes), 1), 48)
    matrices = layers * experts * 3
    width = parameters / (matrices * hidden)
    intermediate = 8 * max(round(width / 8), 1)
    return ModelSizes(layers, hidden, intermediate, vocabulary=4096, experts=experts)


def weights(model: ModelSizes) -> Iterator[TensorSpec]:
    """Every tensor of the model, in the order in which they are written."""
    yield TensorSpec("model.embed_tokens.weight", "token_embd.weight", (model.vocabulary, model.hidden))
    for layer in range(model.layers):
        for name, gguf_name, shape in _layer_weights(model):
            yield TensorSpec(f"model.layers.{layer}.{name}.weight", f"blk.{layer}.{gguf_name}.weight", shape)
    yield TensorSpec("model.norm.weight", "output_norm.weight", (model.hidden,))


def _layer_weights(model: ModelSizes) -> list[TensorSpec]:
    """The weights of one layer, under the names of their modules within the layer."""
    queries = model.queries or model.hidden
    keys = model.keys or model.hidden
    widening = (model.intermediate, model.hidden)
    narrowing = (model.hidden, model.intermediate)
    attention = [
        TensorSpec("input_layernorm", "attn_norm", (model.hidden,)),
        TensorSpec("post_attention_layernorm", "ffn_norm", (model.hidden,)),
        TensorSpec("self_attn.q_norm", "attn_q_norm", (HEAD_DIM,)),
        TensorSpec("self_attn.k_norm", "attn_k_norm", (HEAD_DIM,)),
        TensorSpec("self_attn.q_proj", "attn_q", (queries, model.hidden)),
        TensorSpec("self_attn.k_proj", "attn_k", (keys, model.hidden)),
        TensorSpec("self_attn.v_proj", "attn_v", (keys, model.hidden)),
        TensorSpec("self_attn.o_proj", "attn_output", (model.hidden, queries)),
    ]
    if not model.experts:
        return [
            *attention,
            TensorSpec("mlp.gate_proj", "ffn_gate", widening),
            TensorSpec("mlp.up_proj", "ffn_up", widening),
            TensorSpec("mlp.down_proj", "ffn_down", narrowing),
        ]
    return [
        *attention,
        TensorSpec("mlp.gate", "ffn_gate_inp", (model.experts, model.hidden)),
        TensorSpec("mlp.experts.gate_proj", "ffn_gate_exps", (model.experts, *widening)),
        TensorSpec("mlp.experts.up_proj", "ffn_up_exps", (model.experts, *widening)),
        TensorSpec("mlp.experts.down_proj", "ffn_down_exps", (model.experts, *narrowing)),
    ]


def write_safetensors(model: ModelSizes, folder: Path, shard_bytes: int, seed: int = 0) -> None:
    """Write random bfloat16 values into a new folder, as shards with an index."""
    folder.mkdir(parents=True)
    random = np.random.default_rng(seed)
    shapes = _unstacked_shapes(model)
    largest = max(map(math.prod, shapes.values()))
    pool = random.integers(1 << 16, size=largest + _STARTS, dtype=np.uint16) & _TOP_EXPONENT_BIT_CLEARED
    starts = _starts(random)
    shards = _shards(shapes, shard_bytes)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {}
        for name, shape in shard.items():
            bits = pool[next(starts) :][: math.prod(shape)]
            tensors[name] = torch.from_numpy(bits).view(torch.bfloat16).view(shape)
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _unstacked_shapes(model: ModelSizes) -> dict[str, Shape]:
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


def _starts(random: np.random.Generator) -> Iterator[int]:
    """Where each tensor begins in its pool. Tensors are views of one, as drawing values takes longer than writing them.

    No two in a shard begin at the same place, which safetensors would take for a tie.
    """
    return itertools.cycle(random.permutation(_STARTS).tolist())


def write_gguf(model: ModelSizes, path: Path, formats: Mapping[str, str], seed: int = 0) -> None:
    """Write random blocks, with norms and routers in float32.

    `formats` maps substrings of GGUF names to block types, and the first that a matrix's name holds decides.
    So `{"attn": "Q4_0", "": "Q4_K"}` makes attention Q4_0, and every other matrix Q4_K.
    """
    architecture = "qwen3moe" if model.experts else "qwen3"
    writer = gguf.GGUFWriter(path, architecture)
    _add_settings(writer, model)
    random = np.random.default_rng(seed)
    starts = _starts(random)
    largest = max(math.prod(weight.shape) for weight in weights(model))
    pools = {name: random_blocks(name, largest // BLOCKS[name].block + _STARTS, seed) for name in formats.values()}
    for weight in weights(model):
        name = weight.gguf_name
        is_norm = len(weight.shape) == 1
        is_router = "gate_inp" in name
        if is_norm or is_router:
            writer.add_tensor(name, random.standard_normal(weight.shape, np.float32))
            continue
        format = next(format for substring, format in formats.items() if substring in name)
        count = math.prod(weight.shape) // BLOCKS[format].block
        blocks = pools[format][next(starts) :][:count]
        rows = blocks.reshape(*weight.shape[:-1], -1)
        writer.add_tensor(name, rows, raw_dtype=gguf.GGMLQuantizationType[format])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_settings(writer: gguf.GGUFWriter, model: ModelSizes) -> None:
    """Add the metadata that `from_pretrained` needs to build the model."""
    writer.add_block_count(model.layers)
    writer.add_context_length(256)
    writer.add_embedding_length(model.hidden)
    writer.add_feed_forward_length(model.intermediate)
    writer.add_head_count((model.queries or model.hidden) // HEAD_DIM)
    writer.add_head_count_kv((model.keys or model.hidden) // HEAD_DIM)
    writer.add_key_length(HEAD_DIM)
    writer.add_layer_norm_rms_eps(1e-6)
    if model.experts:
        writer.add_expert_count(model.experts)
        writer.add_expert_used_count(2)
