"""Loads from a server on loopback: the same bytes, in few requests, of one version."""

import os
import threading

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import (
    Blocks,
    assert_equal_values,
    assert_same,
    randn,
    write_gguf,
    write_json,
    write_safetensors,
    write_shards,
)
from servers import IMPATIENT, SCHEMES, serving

# Each is larger than the first request for a file.
A, B, C = ({name: randn(256, 256, seed=seed)} for seed, name in enumerate("abc"))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_files_indexes_and_splits(scheme, server, device):
    write_shards(server.folder / "m", [A, B | C])
    write_json(server.folder / "m/config.json", {"model_type": "any"})
    blocks = {"q": Blocks.random("Q4_K", 600, 256), "r": Blocks.random("Q8_0", 600, 256)}
    write_gguf(server.folder / "g/m.gguf", blocks, split_max_tensors=1)

    indexed = server.open(scheme, "m/model.safetensors.index.json")
    assert_same(gpuload.load(indexed, device), A | B | C)
    assert indexed.config == {"model_type": "any"}
    assert_same(gpuload.load(server.open(scheme, "m/model-00001-of-00002.safetensors"), device), A)
    split = server.open(scheme, "g/m-00001-of-00002.gguf")
    for dequantize in True, False:
        weights = gpuload.load(split, device, torch.float32, dequantize=dequantize)
        assert_same(weights, {name: tensor.values for name, tensor in blocks.items()})


@pytest.mark.parametrize("name", ["awq_g128", "ct_int4_g32_asym", "gptq_v2_3bit_g64_asym_ragged", "nvfp4_modelopt"])
@pytest.mark.parametrize("key", ["checkpoint", "checkpoint/model.safetensors"])
def test_sidecars_decide_the_decoding(name, key, request, device):
    folder = request.config.rootpath / "tests/data" / name
    expected = load_file(folder / "expected.safetensors")
    (dtype,) = {tensor.dtype for tensor in expected.values()}
    with serving(folder) as server:
        weights = gpuload.load(server.open("http" if "." in key else "s3", key), device, dtype)
    assert_equal_values(weights, expected)


def test_the_values_that_layout_reads_are_fetched_together(server):
    tensors = {}
    for layer in range(6):
        codes = torch.full((256, 64), 0x19191919, dtype=torch.int32)  # 1 and -7 in turn
        parts = {"packed": codes, "scale": torch.ones(256, 4), "shape": torch.tensor([256, 512], dtype=torch.int32)}
        tensors |= {f"layers.{layer}.weight_{part}": tensor for part, tensor in parts.items()}
    group = {"weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}}
    group["targets"] = ["Linear"]
    quantization = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"g": group}}
    write_safetensors(server.folder / "model.safetensors", tensors, {"quantization_config": quantization})
    meeting(server, 6, beyond=0)
    checkpoint = server.open("s3", "")
    assert len(server.requests) == 3 + 6  # with the listing, the header and config.json
    server.fault = lambda request: None
    assert_same(
        gpuload.load(checkpoint, "cpu", torch.float32)["layers.5.weight"], torch.tensor([1.0, -7]).repeat(256, 256)
    )


def test_only_selected_bytes_are_fetched_and_in_few_requests(server):
    tensors = {f"w{n}": randn(1024, 1024, seed=n) for n in range(4)}
    write_safetensors(server.folder / "m.safetensors", tensors)
    checkpoint = server.open("s3", "m.safetensors")
    assert server.bytes_served == 64 << 10

    rows = checkpoint.shard({"*": 0}, rank=1, world_size=8)
    columns = checkpoint.select("w2").shard({"*": 1}, rank=1, world_size=8)
    for part, expected, most_bytes, most_requests in [
        (checkpoint, tensors, 16 << 20, 5),
        (rows, {name: tensor[128:256] for name, tensor in tensors.items()}, 2 << 20, 4),
        (columns, {"w2": tensors["w2"][:, 128:256]}, 4 << 20, 2),
    ]:
        server.reset()
        assert_same(gpuload.load(part, "cpu"), expected)
        assert server.bytes_served <= most_bytes and len(server.requests) <= most_requests


def meeting(server, count, beyond=-1):
    """Requests for weights that start `beyond` a byte are answered only once so many are in flight."""
    barrier = threading.Barrier(count, timeout=20)

    def wait(request):
        if request.name.endswith(".safetensors") and request.range[0] > beyond:
            barrier.wait()

    server.fault = wait


def test_headers_and_ranges_are_requested_at_once(server):
    shards = [{f"w{n}": randn(256, 256, seed=n)} for n in range(12)]
    write_shards(server.folder / "m", shards)
    meeting(server, 12)
    checkpoint = server.open("s3", "m")
    assert len(server.requests) == 14  # with the listing and the index
    weights = gpuload.load(checkpoint.shard({"*": 0}, rank=1, world_size=2), "cpu")
    assert_same(weights, {name: tensor[128:] for shard in shards for name, tensor in shard.items()})


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("validators", [{"ETag": '"{}"'}, {"ETag": 'W/"{}"'}, {"Last-Modified": "{}"}], ids=str)
@pytest.mark.parametrize("faults", [[503, 429], ["cut", "cut"], ["cut", 500]], ids=str)
def test_passing_faults_are_retried(faults, validators, scheme, server):
    write_safetensors(server.folder / "m.safetensors", A)
    server.validators = validators
    server.fail_next(*faults)
    checkpoint = server.open(scheme, "m.safetensors")
    server.fail_next(*faults)
    assert_same(gpuload.load(checkpoint, "cpu"), A)


def test_a_range_that_is_ignored_on_resuming(server):
    write_safetensors(server.folder / "m.safetensors", A)
    checkpoint = server.open("http", "m.safetensors")
    server.fail_next("cut", "ignore range")
    with pytest.raises(OSError, match="ignores Range"):
        gpuload.load(checkpoint, "cpu")


@pytest.mark.parametrize("moment", ["after opening", "within a body"])
@pytest.mark.parametrize("proof", ["If-Match", "ETag alone", "weak ETag", "Last-Modified"])
def test_an_object_that_changes_is_an_error(proof, moment, server):
    path = write_safetensors(server.folder / "m.safetensors", A)
    os.utime(path, (1000, 1000))
    server.honours_if_match = proof != "ETag alone"
    server.validators = {"weak ETag": {"ETag": 'W/"{}"'}, "Last-Modified": {proof: "{}"}}.get(proof, {"ETag": '"{}"'})
    checkpoint = server.open("s3", "m.safetensors")
    server.reset()

    def change(request):
        if moment == "within a body" and len(server.requests) == 1:
            return "cut"
        write_safetensors(path, {"a": B["b"]})

    server.fault = change
    with pytest.raises(gpuload.CheckpointError, match=r"m\.safetensors: tensor 'a': the object changed"):
        gpuload.load(checkpoint, "cpu")
    server.fault = lambda request: None
    assert_same(gpuload.load(server.open("s3", "m.safetensors"), "cpu"), {"a": B["b"]})


def test_a_server_that_tells_no_version_is_refused(server):
    write_safetensors(server.folder / "m.safetensors", A)
    server.validators = {}
    with pytest.raises(OSError, match="neither ETag nor Last-Modified"):
        server.open("http", "m.safetensors")


def test_a_list_of_objects_is_requested_at_once(server):
    shards = [{f"w{n}": randn(4, seed=n)} for n in range(5)]
    write_shards(server.folder, shards)
    barrier = threading.Barrier(4, timeout=20)

    def wait(request):
        if "of-00005" in request.name and "00001" not in request.name:
            barrier.wait()

    server.fault = wait
    urls = [f"s3://bucket/{path.name}" for path in sorted(server.folder.glob("*.safetensors"))]
    assert len(gpuload.open(urls, storage_options=IMPATIENT)) == 5
