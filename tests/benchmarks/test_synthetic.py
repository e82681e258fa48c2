import numpy as np
import pytest

import gpuload
from gpuload.benchmarks import synthetic
from gpuload.benchmarks.synthetic_blocks import random_blocks, reference_values
from gpuload.formats import DECODABLE


@pytest.mark.parametrize("format", DECODABLE)
def test_random_blocks_decode_to_small_finite_values(format):
    """A new type fails here until the tables of synthetic_blocks.py say where its scales are."""
    values = reference_values(format, random_blocks(format, 512))
    assert 0 < np.abs(values).max() < 64


def test_both_formats_hold_the_same_model(tmp_path):
    model = synthetic.ModelSizes(layers=2, hidden=64, intermediate=32, vocabulary=8, experts=3)
    synthetic.write_safetensors(model, tmp_path / "shards", shard_bytes=40_000)
    synthetic.write_gguf(model, tmp_path / "m.gguf", {"attn": "Q8_0", "": "Q4_0"})
    expected = {weight.name: weight.shape for weight in synthetic.weights(model)}
    for source in tmp_path / "shards", tmp_path / "m.gguf":
        assert {name: tensor.shape for name, tensor in gpuload.open(source).items()} == expected
    assert len(list(tmp_path.glob("shards/*.safetensors"))) == 4
    assert gpuload.open(tmp_path / "m.gguf").stats.formats == {"F32": 11, "Q8_0": 8, "Q4_0": 7}
