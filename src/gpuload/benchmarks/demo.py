"""Both formats, end to end, against the libraries that define them."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from safetensors.torch import load_file

from gpuload.benchmarks import synthetic
from gpuload.weights import WeightMap, load

MODEL = synthetic.Model(layers=2, hidden=256, intermediate=256, vocabulary=512, experts=4)


class Comparison(NamedTuple):
    title: str
    library: str  # the reference
    weights: WeightMap
    seconds: float
    wrong: list[str]  # the names that differ from the reference's


def _by_gguf(path: Path) -> dict[str, torch.Tensor]:
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    expected = {}
    for name, gguf_name, _ in synthetic.weights(MODEL):
        data, kind = stored[gguf_name].data, stored[gguf_name].tensor_type
        values = torch.tensor(gguf.quants.dequantize(data, kind))
        expected[name] = values if kind == gguf.GGMLQuantizationType.F32 else values.bfloat16()
    return expected


def _by_safetensors(folder: Path) -> dict[str, torch.Tensor]:
    stored = {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    return {
        name: stored[name]
        if len(shape) < 3
        else torch.stack([stored[name.replace("experts.", f"experts.{e}.")] for e in range(MODEL.experts)])
        for name, _, shape in synthetic.weights(MODEL)
    }


def _differing(weights: WeightMap, expected: dict[str, torch.Tensor]) -> list[str]:
    if weights.keys() != expected.keys():
        return sorted(weights.keys() ^ expected.keys())
    bits = {name: tensor.cpu().view(torch.uint8) for name, tensor in weights.items()}
    return [name for name in weights if not torch.equal(bits[name], expected[name].view(torch.uint8))]


def comparisons(device: torch.device, backend: str) -> Iterator[Comparison]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "moe.gguf")
        folder = Path(scratch, "moe")
        synthetic.write_gguf(MODEL, file, {"attn": "Q4_0", "": "Q4_K"})
        synthetic.write_safetensors(MODEL, folder, shard_bytes=1 << 20)
        for title, source, library, reference in (
            ("GGUF, Q4_0 and Q4_K", file, "gguf.quants", _by_gguf),
            ("sharded safetensors", folder, "safetensors", _by_safetensors),
        ):
            start = time.perf_counter()
            weights = load(source, device, backend=backend, progress=False)
            seconds = time.perf_counter() - start
            yield Comparison(title, library, weights, seconds, _differing(weights, reference(source)))
