"""The demo: load a small model in both formats, and compare it with what the formats' own libraries read."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from safetensors.torch import load_file

from gpuload.benchmarks import synthetic
from gpuload.weight_map import WeightMap
from gpuload.weights import load

MODEL = synthetic.ModelSizes(layers=2, hidden=256, intermediate=256, vocabulary=512, experts=4)

Tensors = dict[str, torch.Tensor]


class DemoLoad(NamedTuple):
    """One load, held against another library's reading of the same files."""

    title: str
    library: str
    weights: WeightMap
    seconds: float
    wrong: list[str]  # the names of the tensors that differ


def run_checks(device: torch.device, backend: str) -> Iterator[DemoLoad]:
    """Write `MODEL` in each format, load it, and compare every bit."""

    def compare(title: str, source: Path, library: str, expected: Tensors) -> DemoLoad:
        start = time.perf_counter()
        weights = load(source, device, backend=backend, progress=False)
        seconds = time.perf_counter() - start
        return DemoLoad(title, library, weights, seconds, _differences(weights, expected))

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "moe.gguf")
        synthetic.write_gguf(MODEL, file, {"attn": "Q4_0", "": "Q4_K"})
        yield compare("GGUF, Q4_0 and Q4_K", file, "gguf.quants", _read_by_gguf(file))

        folder = Path(scratch, "moe")
        synthetic.write_safetensors(MODEL, folder, shard_bytes=1 << 20)
        yield compare("sharded safetensors", folder, "safetensors", _read_by_safetensors(folder))


def _read_by_gguf(path: Path) -> Tensors:
    """The tensors in the dtypes that `load` gives by default: float32 stays so, and blocks become bfloat16."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    expected = {}
    for weight in synthetic.weights(MODEL):
        tensor = stored[weight.gguf_name]
        values = torch.tensor(gguf.quants.dequantize(tensor.data, tensor.tensor_type))
        is_dense = tensor.tensor_type == gguf.GGMLQuantizationType.F32
        expected[weight.name] = values if is_dense else values.bfloat16()
    return expected


def _read_by_safetensors(folder: Path) -> Tensors:
    """The tensors of all shards, with each layer's experts stacked."""
    stored: Tensors = {}
    for shard in folder.glob("*.safetensors"):
        stored |= load_file(shard)
    expected = {}
    for weight in synthetic.weights(MODEL):
        if weight.is_stacked:
            expected[weight.name] = torch.stack([stored[name] for name in weight.expert_names])
        else:
            expected[weight.name] = stored[weight.name]
    return expected


def _differences(weights: WeightMap, expected: Tensors) -> list[str]:
    """The names that only one side has, or if there are none, those whose bits differ."""
    if weights.keys() != expected.keys():
        return sorted(weights.keys() ^ expected.keys())
    return [name for name in weights if not torch.equal(_bytes(weights[name]), _bytes(expected[name]))]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().view(torch.uint8)
