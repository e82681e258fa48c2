"""Checkpoints with real shapes and headers, whose data is a hole in the file. They take no disk, and no time."""

import json
import math
import os
from typing import NamedTuple

import gguf
import numpy as np

from gpuload.formats import BLOCKS, DENSE

GROUP = 128


class Shapes(NamedTuple):
    hidden: int
    queries: int
    keys: int
    intermediate: int
    experts: int = 0


LLAMA_8B = Shapes(4096, 4096, 1024, 14336)
QWEN_30B = Shapes(2048, 4096, 512, 768, experts=128)
CONFIGS = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
}


def stored_parts(method, rows, columns):
    """Each part of one matrix, as its dtype and its shape."""
    groups = columns // GROUP
    grouped = {"qzeros": ("I32", [groups, rows // 8]), "scales": ("F16", [groups, rows])}
    return {
        "bf16": {"weight": ("BF16", [rows, columns])},
        "fp8": {"weight": ("F8_E4M3", [rows, columns]), "weight_scale_inv": ("F32", [rows // GROUP, groups])},
        "awq": {"qweight": ("I32", [columns, rows // 8]), **grouped},
        "gptq": {"qweight": ("I32", [columns // 8, rows]), "g_idx": ("I32", [columns]), **grouped},
    }[method]


def matrices(shapes):
    """Those of one layer: Hugging Face's name, llama.cpp's, and the shape."""
    hidden, queries, keys, intermediate, experts = shapes
    yield "self_attn.q_proj", "attn_q", (queries, hidden)
    yield "self_attn.k_proj", "attn_k", (keys, hidden)
    yield "self_attn.v_proj", "attn_v", (keys, hidden)
    yield "self_attn.o_proj", "attn_output", (hidden, queries)
    for mlp in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        yield f"{mlp}.gate_proj", "ffn_gate", (intermediate, hidden)
        yield f"{mlp}.up_proj", "ffn_up", (intermediate, hidden)
        yield f"{mlp}.down_proj", "ffn_down", (hidden, intermediate)


def write_safetensors(folder, shapes, method, layers):
    tensors = {}
    for layer in range(layers):
        for norm in "input_layernorm", "post_attention_layernorm":
            tensors[f"model.layers.{layer}.{norm}.weight"] = "BF16", [shapes.hidden]
        for name, _, shape in matrices(shapes):
            for part, stored in stored_parts(method, *shape).items():
                tensors[f"model.layers.{layer}.{name}.{part}"] = stored

    def library_order(name):  # the widest dtypes first, and then by name
        dtype, _ = tensors[name]
        return -DENSE[dtype].block_bytes, name

    header = {}
    reached = 0
    for name in sorted(tensors, key=library_order):
        dtype, shape = tensors[name]
        nbytes = math.prod(shape) * DENSE[dtype].block_bytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [reached, reached + nbytes]}
        reached += nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path = folder / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + reached)
    (folder / "config.json").write_text(json.dumps({"quantization_config": CONFIGS[method]}))
    return path


def write_q4_k_m(folder, shapes, layers):
    """Q4_K, with Q6_K for the value and down projections of every other layer."""
    path = folder / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(shapes.queries // 128)
    writer.add_head_count_kv(shapes.keys // 128)
    data_bytes = 0
    for layer in range(layers):
        entries = [(norm, (shapes.hidden,), DENSE["F32"]) for norm in ("attn_norm", "ffn_norm")]
        for _, name, shape in matrices(shapes):
            is_wide = layer % 2 and name in ("attn_v", "ffn_down")
            entries.append((name, shape, BLOCKS["Q6_K" if is_wide else "Q4_K"]))
        for name, shape, format in sorted(entries):
            nbytes = math.prod(shape) // format.block * format.block_bytes
            kind = gguf.GGMLQuantizationType[format.name]
            writer.add_tensor_info(f"blk.{layer}.{name}.weight", shape, np.dtype("float32"), nbytes, kind)
            data_bytes += nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header_bytes = path.stat().st_size
    os.truncate(path, header_bytes + -header_bytes % 32 + data_bytes)
    return path
