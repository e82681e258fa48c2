"""Headers of either format, and files that only claim to have one."""

import gc
import random
import struct

import pytest
import torch

import gpuload
from files import Blocks, assert_same, randn, raw_gguf, raw_safetensors, write_gguf, write_safetensors


def entry(begin=0, end=4, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": list(shape), "data_offsets": [begin, end]}


def nested(depth):
    return struct.pack("<IQ", 9, 1) * depth + struct.pack("<IQ", 0, 0)


ONE = struct.pack("<I", 1)
BAD = {
    "empty.safetensors": (b"", "empty"),
    "zeros.gguf": (bytes(999), "starts with zeros"),
    "lfs.safetensors": (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
        "Git LFS pointer.*git lfs pull",
    ),
    "page.gguf": (b"\xef\xbb\xbf\n <!DOCTYPE html><html>", "HTML page"),
    "model.zip": (b"PK\x03\x04" + bytes(40), "zip archive.*never unpickles"),
    "model.bin": (b"\x80\x02}q\x00.", "pickle.*never unpickles"),
    "old.bin": (b"tjgg" + ONE, "GGML"),
    "notes.txt": (b"some words", "neither GGUF's magic nor"),
    "long.safetensors": (struct.pack("<Q", 10**8 + 1) + b"{", "over the limit"),
    "cut.safetensors": (raw_safetensors({"a": entry()}, b"1"), "'a'.*3 bytes are missing"),
    "stray.safetensors": (raw_safetensors({"a": entry()}, bytes(6)), "2 stray bytes"),
    "gap.safetensors": (raw_safetensors({"a": entry(4, 8)}, bytes(8)), "'a'.*gap of 4"),
    "overlap.safetensors": (raw_safetensors({"a": entry(), "b": entry(2, 6)}, bytes(6)), "'b'.*overlaps 'a'"),
    "size.safetensors": (raw_safetensors({"a": entry(shape=[2])}, bytes(4)), "'a'.*needs 8 bytes"),
    "true.safetensors": (raw_safetensors({"a": entry(shape=[True])}, bytes(4)), "'a'.*whole numbers"),
    "back.safetensors": (raw_safetensors({"a": entry(4, 0)}, bytes(4)), r"'a'.*\[4, 0\].*a begin and an end"),
    "field.safetensors": (raw_safetensors({"a": {"dtype": "F32", "shape": [1]}}), "'a'.*missing data_offsets"),
    "wide.safetensors": (raw_safetensors({"a": entry(0, 0, [0, 2**62, 4])}), "'a'.*overflows"),
    "rank.safetensors": (raw_safetensors({"a": entry(shape=[1] * 33)}, bytes(4)), "'a'.*33 dimensions"),
    "f6.safetensors": (raw_safetensors({"a": entry(0, 3, [4], "F6_E2M3")}, bytes(3)), "'a'.*F6_E2M3"),
    "twice.safetensors": (raw_safetensors(b'{"a": 1, "a": 2}'), "duplicate key 'a'"),
    "deep.safetensors": (raw_safetensors(b'{"a":' + b"[" * 10**6), "not valid UTF-8 JSON.*recursion"),
    "meta.safetensors": (raw_safetensors({"__metadata__": {"a": 1}}), "map of strings"),
    "v1.gguf": (raw_gguf(version=1), "version 1"),
    "big.gguf": (raw_gguf(version=3 << 24), "big-endian"),
    "cut.gguf": (raw_gguf([("a", [4], 0, 0)], data=bytes(10)), "'a'.*6 bytes are missing"),
    "overlap.gguf": (raw_gguf([("a", [4], 0, 0), ("b", [4], 0, 8)], data=bytes(32)), "'b'.*overlaps 'a'"),
    "twice.gguf": (raw_gguf([("a", [1], 0, 0), ("a", [1], 0, 4)], data=bytes(8)), "'a'.*duplicate"),
    "row.gguf": (raw_gguf([("a", [16, 2], 8, 0)], data=bytes(34)), "'a'.*not whole Q8_0 blocks"),
    "type.gguf": (raw_gguf([("a", [4], 31, 0)], data=bytes(16)), "'a'.*type 31"),
    "key.gguf": (raw_gguf(keys=[("k", 4, ONE)] * 2), "duplicate key 'k'"),
    "nameless.gguf": (raw_gguf(keys=[("", 4, ONE)]), "the key is empty"),
    "align.gguf": (raw_gguf(keys=[("general.alignment", 4, struct.pack("<I", 24))]), "power of two"),
    "nest.gguf": (raw_gguf(keys=[("k", 9, nested(40))]), "'k'.*nested"),
    "array.gguf": (raw_gguf(keys=[("k", 9, struct.pack("<IQ", 8, 2**20))]), "'k'.*bytes are missing"),
    "items.gguf": (raw_gguf(keys=[("k", 9, struct.pack("<IQ", 0, 2**50))]), "'k'.*bytes are missing"),
    "count.gguf": (b"GGUF" + struct.pack("<IQQ", 3, 2**40, 0), "tensors, over the limit"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_files_name_the_file_and_the_cause(name, tmp_path):
    content, cause = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(gpuload.CheckpointError, match=f"{name}: .*{cause}"):
        gpuload.load(tmp_path / name, dequantize=False)


def test_a_header_length_that_looks_like_a_pickle(tmp_path):
    (tmp_path / "blob").write_bytes(raw_safetensors(b"{}".ljust(0x280)))
    assert gpuload.load(tmp_path / "blob") == {}


@pytest.mark.parametrize("layers", [100, pytest.param(2000, marks=pytest.mark.slow)])
def test_a_hundred_experts_in_each_of_many_layers(layers, tmp_path):
    header = {f"l.{n // 100}.experts.{n % 100}.w": entry(4 * n, 4 * n + 4, dtype="I32") for n in range(100 * layers)}
    values = torch.arange(100 * layers, dtype=torch.int32)
    (tmp_path / "m.safetensors").write_bytes(raw_safetensors(header, values.numpy().tobytes()))
    weights = gpuload.load(tmp_path / "m.safetensors", "cpu")
    assert_same(torch.cat([weights[f"l.{n}.experts.w"] for n in range(layers)]), values[:, None])


def test_text_from_a_file_stays_text_in_errors(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(raw_safetensors({"\x1b[2J\n\ud800": entry(shape=[2])}, bytes(4)))
    with pytest.raises(gpuload.CheckpointError) as caught:
        gpuload.open(tmp_path / "m.safetensors")
    assert r"\x1b[2J\n\ud800" in str(caught.value)


def mutations(rng, original, header_bytes):
    data, at = bytearray(original), rng.randrange(header_bytes)
    match rng.randrange(5):
        case 0:
            del data[rng.choice([at, rng.randrange(len(data))]) :]
        case 1:
            data[at] ^= 1 << rng.randrange(8)
        case 2:
            data[at : at + 8] = struct.pack("<Q", rng.choice([0, 1, 2, 32, 2**31, 2**32, 2**63, 2**64 - 1]))
        case 3:
            data[at] = rng.choice(b'0123456789-[]{}",.e\x00\x01\x02\x08\x09\x1f')
        case 4:
            other = rng.randrange(header_bytes)
            data[at : at + 4] = original[other : other + 4]
    return bytes(data)


def seed_files(folder):
    stored = {"token_embd.weight": Blocks.random("Q4_0", 2, 32), "blk.0.attn_q.weight": Blocks.random("Q8_0", 4, 32)}
    stored |= {f"blk.0.ffn_{x}_exps.weight": randn(2, 2, 2) for x in ("gate", "up")}
    stored |= {"blk.0.ffn_down.0.weight": randn(2, 2), "blk.0.ffn_down.1.weight": randn(2, 2)}
    settings, metadata = {"attention.head_count": 2, "expert_count": 2}, {"tokens": ["a", "b"], "split.count": 0}
    experts = {f"experts.{n}.{x}.weight": randn(2, 3) for n in range(2) for x in ("w1", "w3")}
    return {
        "gguf": (write_gguf(folder / "m.gguf", stored, "llama", settings, metadata), 600),
        "safetensors": (write_safetensors(folder / "m.safetensors", experts | {"i": torch.arange(3)}), 380),
    }


@pytest.mark.filterwarnings("ignore:.*llama.cpp's names")
@pytest.mark.parametrize("kind", ["gguf", "safetensors"])
def test_mutated_headers_load_or_raise_checkpoint_error(kind, tmp_path):
    path, header_bytes = seed_files(tmp_path)[kind]
    rng, original, outcomes = random.Random(0), path.read_bytes(), set()
    for _ in range(1500):
        path.write_bytes(mutations(rng, original, header_bytes))
        try:
            gpuload.load(
                path, "cpu", dequantize=rng.random() < 0.5, experts=rng.choice(["stacked", "fused", "separate"])
            )
            outcomes.add("loaded")
        except gpuload.CheckpointError as error:
            assert str(tmp_path) in str(error)
            outcomes.add("refused")
    assert outcomes == {"loaded", "refused"}


def test_an_unknown_dtype_stays_text(tmp_path):
    (tmp_path / "m.safetensors").write_bytes(raw_safetensors({"a": entry(dtype="\x1b[2J")}, bytes(4)))
    assert r"\x1b[2J" in repr(gpuload.open(tmp_path / "m.safetensors")["a"])


def test_the_collector_is_left_as_it_was(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {"a": randn(1)})
    gc.disable()
    try:
        gpuload.open(path)
        assert not gc.isenabled()
    finally:
        gc.enable()
    thresholds = gc.get_threshold()
    gpuload.open(path)
    assert gc.isenabled() and gc.get_threshold() == thresholds
