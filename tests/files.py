"""Writers and reference readers that owe nothing to gpuload's own."""

import json
import struct

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

from gpuload.benchmarks.synthetic_blocks import random_blocks


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def bits(tensor):
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    """The same names, dtypes, shapes and bits."""
    if isinstance(expected, torch.Tensor):
        actual, expected = {"": actual}, {"": expected}
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        got = actual[name].dequantize() if hasattr(actual[name], "parts") else actual[name]
        assert (got.dtype, got.shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(got), bits(tensor)), name


def assert_equal_values(weights, expected):
    """By value, since one producer decodes -0 as +0."""
    for name, tensor in expected.items():
        assert weights[name].dtype == tensor.dtype and torch.equal(weights[name].cpu(), tensor), name


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_safetensors(path, tensors, config=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    if config is not None:
        write_json(path.parent / "config.json", config)
    return path


def write_shards(
    folder, shards, index="model.safetensors.index.json", name="model-{:05}-of-{:05}.safetensors", first=1
):
    names = [name.format(first + n, len(shards)) for n in range(len(shards))]
    for file, tensors in zip(names, shards, strict=True):
        write_safetensors(folder / file, tensors)
    if index:
        weight_map = {key: file for file, tensors in zip(names, shards, strict=True) for key in tensors}
        write_json(folder / index, {"weight_map": weight_map})
    return folder


def raw_safetensors(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def write_unaligned(path, tensors, padding=0):
    """In the order given and with no alignment, which the format allows and its library never does."""
    names = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.uint8: "U8", torch.int64: "I64"}
    header, data = {}, b""
    for name, tensor in tensors.items():
        span = [len(data), len(data) + tensor.nbytes]
        header[name] = {"dtype": names[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        data += bits(tensor).numpy().tobytes()
    path.write_bytes(raw_safetensors(json.dumps(header).encode() + b" " * padding, data))
    return path


class Blocks:
    """A quantized tensor, and its values by `gguf.quants`."""

    def __init__(self, format, data):
        self.format, self.kind, self.data = format, gguf.GGMLQuantizationType[format], data

    @classmethod
    def random(cls, format, *shape, seed=0):
        block = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0]
        return cls(format, random_blocks(format, int(np.prod(shape)) // block, seed).reshape(*shape[:-1], -1))

    @property
    def values(self):
        return torch.from_numpy(gguf.quants.dequantize(self.data, self.kind))


def write_gguf(path, tensors, architecture="test", settings=None, metadata=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, architecture, **options)
    entries = {f"{architecture}.{key}": value for key, value in (settings or {}).items()} | (metadata or {})
    for key, value in entries.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.kind)
        else:
            writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def gguf_string(text):
    text = text if isinstance(text, bytes) else text.encode()
    return struct.pack("<Q", len(text)) + text


def raw_gguf(tensors=(), keys=(), data=b"", version=3):
    """Tensors are (name, dimensions innermost first, type, offset); keys are (name, type, encoded value)."""
    head = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys))
    head += b"".join(gguf_string(name) + struct.pack("<I", kind) + value for name, kind, value in keys)
    for name, dims, kind, offset in tensors:
        head += gguf_string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)
    return head + bytes(-len(head) % 32) + data
