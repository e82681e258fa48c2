"""A slice of a lazy tensor loads to the same slice of the loaded tensor."""

import os
import random
from pathlib import Path

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, write_gguf, write_safetensors

SCALED = sorted(path.parent / "checkpoint" for path in (Path(__file__).parent / "data").glob("*/ORIGIN.txt"))


def random_index(rng, shape):
    items = []
    for size in shape[: rng.randrange(len(shape) + 1)]:
        bounds = sorted(rng.randrange(size + 2) for _ in range(2))
        items.append(
            rng.choice([slice(*bounds), slice(-bounds[0], None), rng.randrange(-size, size) if size else slice(0)])
        )
    return tuple(items)


def check_random_slices(checkpoint, device, count):
    rng, weights = random.Random(0), gpuload.load(checkpoint, "cpu")
    for name in rng.choices(list(checkpoint), k=count):
        lazy, eager = checkpoint[name], weights[name]
        for _ in range(2):
            index = random_index(rng, eager.shape)
            lazy, eager = lazy[index], eager[index]
        assert lazy.shape == eager.shape
        assert_same(lazy.load(device), eager)


def test_slices_of_a_converted_gguf(converted, device):
    check_random_slices(gpuload.open(converted("mixtral").q8, experts="fused"), device, 40)


@pytest.mark.parametrize("case", SCALED, ids=lambda path: path.parent.name)
def test_slices_of_scaled_weights(case):
    check_random_slices(gpuload.open(case), "cpu", 25)


def test_only_the_blocks_of_those_rows_are_read(tmp_path, monkeypatch):
    blocks = Blocks.random("Q4_K", 64, 512)
    weight = gpuload.open(write_gguf(tmp_path / "m.gguf", {"w": blocks}))["w"]
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(got := preadv(*args)) or got)
    assert_same(weight[2:9, :64].load("cpu", torch.float32), blocks.values[2:9, :64])
    assert counts == [(7 * 2 - 1) * 144]
    assert_same(weight.load("cpu", torch.float32), blocks.values)
    assert_same(weight[..., 3].load("cpu", torch.float32), blocks.values[..., 3])


@pytest.mark.parametrize(
    ("index", "raised"),
    [(4, IndexError), ((0, 0, 0), IndexError), (slice(0, 4, 2), TypeError), ([0], TypeError), (True, TypeError)],
)
def test_other_indices_are_refused(index, raised, tmp_path):
    weight = gpuload.open(write_safetensors(tmp_path / "m.safetensors", {"w": randn(4, 4)}))["w"]
    with pytest.raises(raised):
        weight[index]
