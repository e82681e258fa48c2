"""Checkpoints with real shapes and headers, whose data is a hole in the file. They take no disk, and no time."""

import json
import math
import os

import gguf
import numpy as np

from gpuload.benchmarks import synthetic
from gpuload.formats import BLOCKS, DENSE

GROUP = 128
LLAMA_8B = synthetic.ModelSizes(32, 4096, 14336, vocabulary=128256, keys=1024)
CONFIGS = {
    "bf16": None,
    "fp8_block": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
}


def stored_parts(method, rows, columns, group=GROUP, block=GROUP):
    """The dtype and the shape of each stored part of one matrix. `group` is of 4-bit methods, and `block` of FP8."""
    groups = columns // group
    grouped = {"qzeros": ("I32", groups, rows // 8), "scales": ("F16", groups, rows)}
    fp8 = {"weight": ("F8_E4M3", rows, columns)}
    return {
        "bf16": {"weight": ("BF16", rows, columns)},
        "fp8_block": fp8 | {"weight_scale_inv": ("F32", math.ceil(rows / block), math.ceil(columns / block))},
        "fp8_static": fp8 | {"weight_scale": ("F32",), "input_scale": ("F32",)},
        "awq": grouped | {"qweight": ("I32", columns, rows // 8)},
        "gptq": grouped | {"qweight": ("I32", columns // 8, rows), "g_idx": ("I32", columns)},
        "ct_int4": {
            "weight_packed": ("I32", rows, columns // 8),
            "weight_scale": ("BF16", rows, groups),
            "weight_shape": ("I64", 2),
        },
        "ct_fp8_static": fp8 | {"weight_scale": ("F32", 1), "input_scale": ("F32", 1)},
        "nvfp4": {
            "weight": ("U8", rows, columns // 2),
            "weight_scale": ("F8_E4M3", rows, columns // 16),
            "weight_scale_2": ("F32",),
            "input_scale": ("F32",),
        },
    }[method]


def write_file(path, tensors):
    """Write one safetensors file, from a mapping such as `{"w": ("BF16", 4096, 1024)}`. Returns its header."""
    header = {}
    size = 0
    # The safetensors library puts the widest dtypes first, and then sorts by name.
    for name in sorted(tensors, key=lambda name: (-DENSE[tensors[name][0]].block_bytes, name)):
        dtype, *shape = tensors[name]
        end = size + math.prod(shape) * DENSE[dtype].block_bytes
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}
        size = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size)
    return header


def write_shards(folder, tensors, count, write=write_file):
    """Divide the tensors evenly among so many files, each written by `write(path, tensors)`, and add their index."""
    folder.mkdir(parents=True, exist_ok=True)
    names = list(tensors)
    weight_map = {}
    for number in range(count):
        file = f"model-{number + 1:05}-of-{count:05}.safetensors"
        own = names[number * len(names) // count : (number + 1) * len(names) // count]
        write(folder / file, {name: tensors[name] for name in own})
        weight_map |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def layer_weights(model):
    """The projections and the two main norms of each layer."""
    return [weight for weight in synthetic.weights(model) if weight.name.endswith(("_proj.weight", "layernorm.weight"))]


def write_safetensors(folder, model, method):
    tensors = {}
    for weight in layer_weights(model):
        if len(weight.shape) == 1:
            tensors[weight.name] = ("BF16", *weight.shape)
            continue
        parts = stored_parts(method, *weight.shape[-2:])
        for name in weight.expert_names if weight.is_stacked else [weight.name]:
            tensors |= {name.removesuffix("weight") + part: stored for part, stored in parts.items()}
    path = folder / "model.safetensors"
    write_file(path, tensors)
    (folder / "config.json").write_text(json.dumps({"quantization_config": CONFIGS[method]}))
    return path


def write_q4_k_m(folder, model):
    """Q4_K, with Q6_K for the value and down projections of every other layer."""
    path = folder / "model.gguf"
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_head_count(model.hidden // 128)
    writer.add_head_count_kv(model.keys // 128)
    entries = []
    for weight in layer_weights(model):
        _, layer, module, _ = weight.gguf_name.split(".")
        entries.append((int(layer), module, weight.shape))
    data_bytes = 0
    for layer, module, shape in sorted(entries):
        is_wide = layer % 2 and module in ("attn_v", "ffn_down")
        format = DENSE["F32"] if len(shape) == 1 else BLOCKS["Q6_K" if is_wide else "Q4_K"]
        nbytes = math.prod(shape) // format.block * format.block_bytes
        kind = gguf.GGMLQuantizationType[format.name]
        writer.add_tensor_info(f"blk.{layer}.{module}.weight", shape, np.dtype("float32"), nbytes, kind)
        data_bytes += nbytes
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    header_bytes = path.stat().st_size
    os.truncate(path, header_bytes + -header_bytes % 32 + data_bytes)
    return path
