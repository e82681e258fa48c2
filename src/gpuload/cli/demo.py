"""`gpuload demo`: both formats, end to end, against the libraries that define them."""

import argparse
import tempfile
import time
from pathlib import Path

import gguf
import torch
from safetensors.torch import load_file

from gpuload.cli import options, synthetic
from gpuload.manifest import size_text
from gpuload.quant.decode import choose_backend
from gpuload.quant.memory import resolve_device
from gpuload.weights import load

MODEL = synthetic.Model(layers=2, hidden=256, intermediate=256, vocabulary=512, experts=4)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)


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


def run(args: argparse.Namespace) -> int:
    device = resolve_device(args.device)
    backend = choose_backend(args.backend, device)
    print(f"device: {device}" + (f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""))
    print(f"backend: {backend}" + (" (interpreted)" if (backend, device.type) == ("triton", "cpu") else ""))
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        file, folder = Path(scratch, "moe.gguf"), Path(scratch, "moe")
        synthetic.write_gguf(MODEL, file, {"attn": "Q4_0", "": "Q4_K"})
        synthetic.write_safetensors(MODEL, folder, shard_bytes=1 << 20)
        for title, source, library, reference in (
            ("GGUF, Q4_0 and Q4_K", file, "gguf.quants", _by_gguf),
            ("sharded safetensors", folder, "safetensors", _by_safetensors),
        ):
            start = time.perf_counter()
            weights = load(source, device, backend=backend, progress=False)
            seconds, expected = time.perf_counter() - start, reference(source)
            wrong = sorted(weights.keys() ^ expected.keys()) or [
                name
                for name, t in weights.items()
                if not torch.equal(t.cpu().view(torch.uint8), expected[name].view(torch.uint8))
            ]
            verdict = f"DIFFERENT from {library}: {', '.join(wrong)}" if wrong else f"bit-equal to {library}"
            print(f"{title}: {len(weights)} tensors, {size_text(weights.nbytes)} in {seconds:.2f} s, {verdict}")
            failed |= bool(wrong)
    print(f"\n{weights!r}")
    return int(failed)
