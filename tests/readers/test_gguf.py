"""GGUF headers that are odd or large. test_headers.py has the damaged ones."""

import os
import struct

import gguf
import pytest
import torch

import gpuload
from files import Blocks, assert_same, gguf_string, raw_gguf, write_gguf
from gpuload.formats import GGUF_TYPES


def nested(depth):
    return struct.pack("<IQ", 9, 1) * depth + struct.pack("<IQ", 0, 0)


def test_the_type_table_agrees_with_gguf():
    theirs = {kind.value: (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    theirs |= {9: ("Q8_1", 32, 36), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)}  # ggml's own sizes
    assert {id: (f.name, f.block, f.block_bytes) for id, f in GGUF_TYPES.items()} == {
        id: theirs[id] for id in GGUF_TYPES
    }
    assert set(theirs) & set(range(44)) == set(GGUF_TYPES)


@pytest.mark.parametrize("version", [2, 3])
def test_odd_but_valid_gguf(version, tmp_path):
    data = b"\x07" + struct.pack("<2f", 1.5, 2.5)
    tensors = [("f" * 200, [1, 1, 1, 1, 1], 0, 5), ("byte", [1], 24, 0), ("scalar", [], 0, 1), ("none", [0, 2], 8, 0)]
    keys = [("text", 8, gguf_string(b"caf\xe9")), ("nest", 9, nested(2))]
    (tmp_path / "m.gguf").write_bytes(raw_gguf(tensors, keys, data, version))
    weights = gpuload.load(tmp_path / "m.gguf")
    expected = {"f" * 200: torch.full([1] * 5, 2.5), "byte": torch.tensor([7]).char(), "scalar": torch.tensor(1.5)}
    assert_same(weights, expected | {"none": torch.empty(2, 0).bfloat16()})
    assert dict(weights.metadata) == {"text": "caf\\xe9", "nest": [[[]]]}


def test_metadata_of_every_type_and_a_million_tokens(tmp_path):
    metadata = {"a": 3, "b": 0.5, "c": True, "d": "é", "e": [1, 2], "f": list(range(5000))}
    assert (
        metadata.items() <= dict(gpuload.open(write_gguf(tmp_path / "a.gguf", {}, metadata=metadata)).metadata).items()
    )
    tokens = struct.pack("<IQ", 8, 10**6) + b"".join(gguf_string(str(n)) for n in range(10**6))
    (tmp_path / "b.gguf").write_bytes(raw_gguf([("w", [1], 0, 0)], [("tokens", 9, tokens)], bytes(4)))
    checkpoint = gpuload.open(tmp_path / "b.gguf")
    assert repr(checkpoint.metadata) == "{'tokens': '<1000000 items>'}"
    assert checkpoint.metadata["tokens"][-2:] == ["999998", "999999"]


def test_comfyui_shapes(tmp_path):
    blocks = Blocks.random("Q4_K", 9, 256)
    path = write_gguf(tmp_path / "m.gguf", {"conv": blocks}, metadata={"comfy.gguf.orig_shape.conv": [16, 16, 3, 3]})
    for dequantize in True, False:
        assert_same(
            gpuload.load(path, dtype=torch.float32, dequantize=dequantize)["conv"], blocks.values.view(16, 16, 3, 3)
        )
    with pytest.raises(gpuload.CheckpointError, match="cross rows"):
        gpuload.open(path).shard({"conv": 0}, rank=0, world_size=2)


@pytest.mark.parametrize(
    ("value_type", "value", "cause"),
    [
        (9, struct.pack("<IQ", 0, 32_000_001), "items, over the limit"),
        (9, struct.pack("<IQ", 9, 20_000_000), "nested arrays are over"),
        (9, struct.pack("<IQIQ", 9, 1, 0, 10_000_000), "nested arrays are over"),
        (8, struct.pack("<Q", 256 << 20), "the header is over the limit"),
    ],
    ids=["items", "arrays", "inner items", "bytes"],
)
def test_limits_hold_in_a_file_that_is_long_enough(value_type, value, cause, tmp_path):
    path = tmp_path / "m.gguf"
    path.write_bytes(raw_gguf(keys=[("k", value_type, value)]))
    os.truncate(path, 1 << 30)
    with pytest.raises(gpuload.CheckpointError, match=f"'k'.*{cause}"):
        gpuload.open(path)


def test_an_unknown_type_takes_the_room_up_to_the_next_tensor(tmp_path):
    tensors = [("a", [4], 31, 0), ("b", [4], 0, 32), ("c", [4], 31, 64)]
    (tmp_path / "m.gguf").write_bytes(raw_gguf(tensors, data=bytes(69)))
    checkpoint = gpuload.open(tmp_path / "m.gguf", names="stored")
    assert [tensor.nbytes for tensor in checkpoint.values()] == [32, 16, 5]
