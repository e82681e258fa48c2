"""Random trees of lazy operations against the same trees in eager torch."""

import random

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_unaligned
from gpuload import lazy
from gpuload.checkpoint import tensors_of, with_tensors

FORMATS = ("Q4_0", "Q8_0", "Q5_1", "MXFP4")


def grow(rng, leaves, depth):
    """A lazy tensor and its eager twin."""
    if depth == 0:
        return rng.choice(leaves)
    tensor, eager = grow(rng, leaves, depth - 1)
    dim = rng.randrange(eager.dim())
    other, other_eager = rng.choice(leaves)
    if other.shape != tensor.shape:
        other, other_eager = tensor, eager
    match rng.choice(["stack", "fuse", "slice", "slice", "transpose", "flatten", "index", "shuffle", "reshape"]):
        case "stack" if eager.dim() < 4:
            return lazy.stack([tensor, other, tensor], dim), torch.stack([eager, other_eager, eager], dim)
        case "fuse":
            return lazy.cat([other, tensor], dim), torch.cat([other_eager, eager], dim)
        case "slice":
            unit = rng.choice([1, 32]) if eager.shape[dim] % 32 == 0 else 1
            start, stop = (unit * n for n in sorted(rng.sample(range(eager.shape[dim] // unit + 1), 2)))
            return lazy.narrow(tensor, dim, start, stop), eager.narrow(dim, start, stop - start)
        case "transpose" if eager.dim() > 1:
            return lazy.transpose(tensor), eager.mT
        case "flatten" if dim + 1 < eager.dim():
            return lazy.flatten(tensor, dim), eager.flatten(dim, dim + 1)
        case "shuffle" if eager.shape[dim] % 6 == 0:
            sizes = (1, *rng.sample([2, 3], 2), eager.shape[dim] // 6)
            shuffled = eager.unflatten(dim, sizes).transpose(dim + 1, dim + 2).flatten(dim, dim + 3)
            return lazy.transpose_runs(tensor, dim, sizes), shuffled
        case "shuffle" if eager.shape[dim] % 32 == 0:
            sizes = (eager.shape[dim] // 32, 2, 4, 4)
            shuffled = eager.unflatten(dim, sizes).transpose(dim + 1, dim + 2).flatten(dim, dim + 3)
            return lazy.transpose_runs(tensor, dim, sizes), shuffled
        case "reshape":
            reshaped = eager.reshape(rng.choice([n for n in (1, 2, 3, 4) if eager.numel() % n == 0]), 1, -1)
            return lazy.reshape(tensor, reshaped.shape), reshaped
        case "index" if eager.dim() > 1:
            row = rng.randrange(len(eager))
            return lazy.unbind(lazy.narrow(tensor, 0, row, row + 1))[0], eager[row]
    return tensor, eager


@pytest.mark.parametrize("seed", range(12))
def test_random_plans(seed, tmp_path, device, backend, monkeypatch):
    rng, interpreted = random.Random(seed), (backend, device.type) == ("triton", "cpu")
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", str(rng.randrange(512, 4000)))
    monkeypatch.setenv("GPULOAD_IO", rng.choice(["buffered", "direct"]))
    if seed % 2:
        stored = {f"t{n}": Blocks.random(rng.choice(FORMATS), 12, 96, seed=n) for n in range(3)}
        source, values = write_gguf(tmp_path / "m.gguf", stored), {name: t.values for name, t in stored.items()}
    else:
        dtypes = [torch.float32, torch.bfloat16, torch.float16]
        values = {f"t{n}": randn(12, 35, dtype=rng.choice(dtypes), seed=n) for n in range(3)}
        odd = {"byte": torch.ones(rng.randrange(1, 4), dtype=torch.uint8)}
        source = write_unaligned(tmp_path / "m.safetensors", odd | values, padding=rng.randrange(8))
    checkpoint = gpuload.open(source)
    leaves = [(tensors_of(checkpoint)[name], eager.float()) for name, eager in values.items()]
    for tensor, eager in leaves[:2]:
        leaves.append((lazy.unzip_rows(tensor, 2), eager.unflatten(0, (2, 3, 2)).transpose(1, 2).flatten(0, 2)))

    for tensor, eager in leaves[:1] if seed % 2 else ():
        sizes = (3, 2, 4, 4)
        leaves.append((lazy.transpose_runs(tensor, 1, sizes), eager.unflatten(1, sizes).transpose(2, 3).flatten(1)))
        leaves.append((lazy.apply_fixup(tensor, lazy.Fixup("scale", 0.375)), eager * 0.375))

    plans = {}
    while len(plans) < (2 if interpreted else 40):
        try:
            plans[str(len(plans))] = grow(rng, leaves, rng.randrange(3 if interpreted else 6))
        except gpuload.CheckpointError as error:
            assert seed % 2 and "falls inside" in str(error)
    planned = with_tensors(checkpoint, {name: tensor for name, (tensor, _) in plans.items()})
    dtype = rng.choice([torch.float32, torch.bfloat16, torch.float16, torch.float64])
    expected = {name: eager.to(dtype) for name, (_, eager) in plans.items()}
    for dequantize in True, False:
        assert_same(gpuload.load(planned, device, dtype, dequantize=dequantize, backend=backend), expected)
