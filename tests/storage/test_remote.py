"""URLs, against a server on loopback that can misbehave."""

import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
from datetime import timedelta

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
from gpuload.benchmarks import fetching
from gpuload.cli.main import main
from servers import serving

# Each is larger than the first request for a file.
A, B, C = ({name: randn(256, 256, seed=seed)} for seed, name in enumerate("abc"))
MOMENT = timedelta(milliseconds=1)
IMPATIENT = {
    "retry_config": {"max_retries": 2, "backoff": {"init_backoff": MOMENT, "max_backoff": MOMENT * 2, "base": 2}}
}
SCHEMES = ["s3", "gs", "az", "http"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    for variable in list(os.environ):
        if variable.startswith(("AWS_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with serving(tmp_path / "served") as server:
        server.folder.mkdir()
        yield server


def url_and_options(server, scheme, key):
    """Every client is given this server as its endpoint, and needs no credentials from elsewhere."""
    url, options = {
        "s3": ("s3://bucket", server.s3_options),
        "gs": ("gs://bucket", {"base_url": server.endpoint, "bearer_token": "dummy-secret"}),
        "az": ("az://bucket", {"endpoint": server.endpoint, "account_name": "dummy", "sas_key": "sig=dummy-secret"}),
        "http": (server.url, {}),
    }[scheme]
    query = "?signature=dummy-secret" if scheme == "http" else ""
    return f"{url}/{key}{query}", options | IMPATIENT


def opened(server, scheme, key, **options):
    url, storage_options = url_and_options(server, scheme, key)
    return gpuload.open(url, storage_options=storage_options | options.pop("more", {}), **options)


def failing(server, *faults):
    """The next requests get these faults, in turn."""
    remaining = iter(faults)
    server.fault = lambda request: next(remaining, None)


def assert_no_secret(error):
    assert error.__cause__ is None
    while error is not None:
        assert "dummy-" not in "".join(traceback.format_exception_only(error))
        error = error.__context__


@pytest.mark.parametrize("scheme", SCHEMES)
def test_files_indexes_and_splits(scheme, server, device):
    write_shards(server.folder / "m", [A, B | C])
    write_json(server.folder / "m/config.json", {"model_type": "any"})
    blocks = {"q": Blocks.random("Q4_K", 600, 256), "r": Blocks.random("Q8_0", 600, 256)}
    write_gguf(server.folder / "g/m.gguf", blocks, split_max_tensors=1)

    indexed = opened(server, scheme, "m/model.safetensors.index.json")
    assert_same(gpuload.load(indexed, device), A | B | C)
    assert indexed.config == {"model_type": "any"}
    assert_same(gpuload.load(opened(server, scheme, "m/model-00001-of-00002.safetensors"), device), A)
    split = opened(server, scheme, "g/m-00001-of-00002.gguf")
    for dequantize in True, False:
        weights = gpuload.load(split, device, torch.float32, dequantize=dequantize)
        assert_same(weights, {name: tensor.values for name, tensor in blocks.items()})


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_prefix_behaves_as_a_folder(scheme, server):
    folder = write_shards(server.folder / "models/m", [A, B])
    write_safetensors(folder / "model.fp16.safetensors", C)
    write_gguf(folder / "Q8_0/m-Q8_0.gguf", A | C, split_max_tensors=1)
    write_safetensors(server.folder / "models/m2/model.safetensors", C)
    write_gguf(server.folder / "blobs/sha256-0a", B)
    for key, options, expected in [
        ("models/m", {}, A | B),
        ("models/m/", {"variant": "fp16"}, C),
        ("models/m", {"variant": "Q8_0"}, A | C),
        ("", {"subfolder": "models/m2"}, C),
        ("blobs/sha256-0a", {}, B),
        ("blobs", {}, B),
    ]:
        assert_same(gpuload.load(opened(server, scheme, key, **options), "cpu"), expected)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(gpuload.CheckpointError, match=f"{scheme}://bucket/models/m: 1 of its 2 files are missing"):
        opened(server, scheme, "models/m")


def test_odd_names_lists_and_empty_objects(server):
    write_safetensors(server.folder / "mes modèles [1]/a+b 100%.safetensors", A)
    write_safetensors(server.folder / "b.safetensors", B)
    (server.folder / "empty.gguf").touch()
    assert_same(gpuload.load(opened(server, "s3", "mes modèles [1]"), "cpu"), A)
    quoted = f"{server.url}/mes%20mod%C3%A8les%20%5B1%5D/a%2Bb%20100%25.safetensors"
    assert_same(gpuload.load([quoted, f"{server.url}/b.safetensors", quoted], "cpu"), A | B)
    assert_same(gpuload.load([quoted, server.folder / "b.safetensors"], "cpu"), A | B)
    with pytest.raises(gpuload.CheckpointError, match=r"empty\.gguf: the file is empty"):
        opened(server, "http", "empty.gguf")
    with pytest.raises(OSError, match="HTTP cannot list a folder; name a file"):
        opened(server, "http", "")


@pytest.mark.parametrize("name", ["awq_g128", "ct_int4_g32_asym", "gptq_v2_3bit_g64_asym_ragged", "nvfp4_modelopt"])
@pytest.mark.parametrize("key", ["checkpoint", "checkpoint/model.safetensors"])
def test_sidecars_decide_the_decoding(name, key, request, device):
    folder = request.config.rootpath / "tests/data" / name
    expected = load_file(folder / "expected.safetensors")
    (dtype,) = {tensor.dtype for tensor in expected.values()}
    with serving(folder) as server:
        weights = gpuload.load(opened(server, "http" if "." in key else "s3", key), device, dtype)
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
    checkpoint = opened(server, "s3", "")
    assert len(server.requests) == 3 + 6  # with the listing, the header and config.json
    server.fault = lambda request: None
    assert_same(
        gpuload.load(checkpoint, "cpu", torch.float32)["layers.5.weight"], torch.tensor([1.0, -7]).repeat(256, 256)
    )


def test_only_selected_bytes_are_fetched_and_in_few_requests(server):
    tensors = {f"w{n}": randn(1024, 1024, seed=n) for n in range(4)}
    write_safetensors(server.folder / "m.safetensors", tensors)
    checkpoint = opened(server, "s3", "m.safetensors")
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
    checkpoint = opened(server, "s3", "m")
    assert len(server.requests) == 14  # with the listing and the index
    weights = gpuload.load(checkpoint.shard({"*": 0}, rank=1, world_size=2), "cpu")
    assert_same(weights, {name: tensor[128:] for shard in shards for name, tensor in shard.items()})


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("validators", [{"ETag": '"{}"'}, {"ETag": 'W/"{}"'}, {"Last-Modified": "{}"}], ids=str)
@pytest.mark.parametrize("faults", [[503, 429], ["cut", "cut"], ["cut", 500]], ids=str)
def test_passing_faults_are_retried(faults, validators, scheme, server):
    write_safetensors(server.folder / "m.safetensors", A)
    server.validators = validators
    failing(server, *faults)
    checkpoint = opened(server, scheme, "m.safetensors")
    failing(server, *faults)
    assert_same(gpuload.load(checkpoint, "cpu"), A)


LASTING_FAULTS = {
    404: (FileNotFoundError, "no such object"),
    403: (PermissionError, "refused access"),
    401: (PermissionError, "refused access"),
    429: (OSError, "limiting the rate"),
    503: (OSError, "keeps failing"),
    "stall": (TimeoutError, "timed out"),
    "cut": (ConnectionError, "keeps breaking"),
    "ignore range": (OSError, "ignores Range"),
}


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("fault", LASTING_FAULTS)
def test_lasting_faults_say_which_and_keep_secrets(fault, scheme, server, caplog):
    caplog.set_level(logging.DEBUG)
    kind, message = LASTING_FAULTS[fault]
    write_safetensors(server.folder / "m.safetensors", A)
    more = {"client_options": {"read_timeout": "500ms"}, "retry_config": {"max_retries": 0}} if fault == "stall" else {}
    checkpoint = opened(server, scheme, "m.safetensors", more=more)
    server.fault = lambda request: fault
    for action in lambda: gpuload.load(checkpoint, "cpu"), lambda: opened(server, scheme, "m.safetensors", more=more):
        with pytest.raises(kind, match=f"/m.safetensors: .*{message}") as caught:
            action()
        assert_no_secret(caught.value)
    assert "dummy-" not in caplog.text + repr(checkpoint["a"].pieces) + repr(vars(checkpoint))


def test_a_range_that_is_ignored_on_resuming(server):
    write_safetensors(server.folder / "m.safetensors", A)
    checkpoint = opened(server, "http", "m.safetensors")
    failing(server, "cut", "ignore range")
    with pytest.raises(OSError, match="ignores Range"):
        gpuload.load(checkpoint, "cpu")


def test_a_closed_port(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(ConnectionError, match="ConnectionRefused") as caught:
        opened(server, "http", "m.safetensors")
    assert_no_secret(caught.value)


@pytest.mark.parametrize("moment", ["after opening", "within a body"])
@pytest.mark.parametrize("proof", ["If-Match", "ETag alone", "weak ETag", "Last-Modified"])
def test_an_object_that_changes_is_an_error(proof, moment, server):
    path = write_safetensors(server.folder / "m.safetensors", A)
    os.utime(path, (1000, 1000))
    server.honours_if_match = proof != "ETag alone"
    server.validators = {"weak ETag": {"ETag": 'W/"{}"'}, "Last-Modified": {proof: "{}"}}.get(proof, {"ETag": '"{}"'})
    checkpoint = opened(server, "s3", "m.safetensors")
    server.reset()

    def change(request):
        if moment == "within a body" and len(server.requests) == 1:
            return "cut"
        write_safetensors(path, {"a": B["b"]})

    server.fault = change
    with pytest.raises(gpuload.CheckpointError, match=r"m\.safetensors: tensor 'a': the object changed"):
        gpuload.load(checkpoint, "cpu")
    server.fault = lambda request: None
    assert_same(gpuload.load(opened(server, "s3", "m.safetensors"), "cpu"), {"a": B["b"]})


def test_a_server_that_tells_no_version_is_refused(server):
    write_safetensors(server.folder / "m.safetensors", A)
    server.validators = {}
    with pytest.raises(OSError, match="neither ETag nor Last-Modified"):
        opened(server, "http", "m.safetensors")


def test_a_presigned_url_whose_siblings_are_forbidden(server):
    write_safetensors(server.folder / "m.safetensors", A)
    server.fault = lambda r: None if (r.method, r.name, len(r.query)) == ("GET", "m.safetensors", 1) else 403
    assert_same(gpuload.load(opened(server, "http", "m.safetensors"), "cpu"), A)


def test_rights_to_list_and_to_read_are_separate(server):
    write_safetensors(server.folder / "m/model.safetensors", A)
    write_safetensors(server.folder / "m/private/blob", B)
    server.fault = lambda request: 403 if "private" in request.query.get("prefix", "") else None
    assert_same(gpuload.load(opened(server, "s3", "m"), "cpu"), A)
    assert_same(gpuload.load(opened(server, "s3", "m/private/blob"), "cpu"), B)
    with pytest.raises(PermissionError, match="m/private: the server refused"):
        opened(server, "s3", "m/private")
    with pytest.raises(FileNotFoundError, match="s3://bucket/other: the server has no such object"):
        opened(server, "s3", "other")


def test_a_bucket_in_another_region(server):
    server.fault = lambda request: 301
    with pytest.raises(OSError, match="set AWS_REGION"):
        opened(server, "s3", "m")


def test_the_benchmarks_rivals_fetch_the_same_checkpoint(server):
    write_shards(server.folder, [A, B])
    url, cpu = f"{server.url}/model.safetensors.index.json", torch.device("cpu")
    assert_same(fetching.download_first(url, [], cpu)(), A | B)
    bare = fetching.bare_requests(url, [], cpu)
    server.reset()
    bare()
    assert server.bytes_served == sum(path.stat().st_size for path in server.folder.glob("*.safetensors"))


def test_a_password_in_the_url_is_sent_and_not_shown(server, capsys):
    write_safetensors(server.folder / "m.safetensors", A)
    url = server.url.replace("//", "//me:dummy-secret@") + "/m.safetensors?dummy-query"
    for command in ["inspect", url], ["inspect", url, "--json"], ["load", url, "--device", "cpu"]:
        assert main(command) == 0
    assert main(["load", url.replace("m.safe", "other.safe")]) == 1
    assert {request.headers["authorization"] for request in server.requests} == {"Basic bWU6ZHVtbXktc2VjcmV0"}
    printed = "".join(capsys.readouterr())
    assert f"{server.url}/m.safetensors" in printed and "dummy-" not in printed


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("ftp://127.0.0.1/m?dummy-secret", {}, "but not ftp://"),
        ("s3://me:dummy-secret@bucket/m", {}, "pass credentials in storage_options"),
        ("s3://bucket/m?sig=dummy-secret", {}, "pass credentials in storage_options"),
        ("http://me:dummy-secret/x@127.0.0.1/m", {}, "percent-encode"),
        ("s3://bucket/m", {"local_files_only": True}, "forbids"),
        ("s3://bucket/m", {"storage_options": {"secrt": "dummy-secret"}}, "'secrt' is not valid"),
    ],
)
def test_mistakes_are_refused_before_any_request(url, options, message, server):
    options["storage_options"] = server.s3_options | options.get("storage_options", {})
    with pytest.raises(ValueError, match=message) as caught:
        gpuload.open(url, **options)
    assert "dummy-" not in str(caught.value) and not server.requests


def test_credentials_from_the_environment(server, monkeypatch):
    write_safetensors(server.folder / "m/model.safetensors", A)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "from-environment")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    assert_same(gpuload.load("s3://bucket/m", "cpu"), A)
    assert all("Credential=from-environment/" in request.headers["authorization"] for request in server.requests)


def test_credentials_from_an_aws_profile(server, tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    write_safetensors(server.folder / "m/model.safetensors", A)
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/credentials").write_text("[p]\naws_access_key_id=from-profile\naws_secret_access_key=dummy\n")
    (tmp_path / ".aws/config").write_text("[profile p]\nregion=eu-north-1\n")
    monkeypatch.setenv("AWS_PROFILE", "p")
    options = {"endpoint": server.endpoint, "metadata_endpoint": server.endpoint}
    checkpoint = pickle.loads(pickle.dumps(gpuload.open("s3://bucket/m", storage_options=options)))
    assert_same(gpuload.load(checkpoint, "cpu"), A)
    for request in server.requests:
        assert (
            "=from-profile/" in request.headers["authorization"] and "/eu-north-1/" in request.headers["authorization"]
        )


def test_no_credentials_at_all(server):
    options = {"endpoint": server.endpoint, "metadata_endpoint": server.endpoint, **IMPATIENT}
    with pytest.raises(PermissionError, match=r"no credentials were found.*skip_signature"):
        gpuload.open("s3://bucket/m", storage_options=options)


def test_another_process_reads_a_pickled_checkpoint_but_a_forked_one_raises(server):
    write_safetensors(server.folder / "m.safetensors", A)
    checkpoint = opened(server, "s3", "m.safetensors")
    assert_same(gpuload.load(pickle.loads(pickle.dumps(checkpoint)), "cpu"), A)
    script = (
        "import os, sys, gpuload\n"
        "gpuload.open(sys.argv[1])\n"
        "if os.fork():\n"
        "    os.wait()\n"
        "print(list(gpuload.open(sys.argv[1])), 'torch' in sys.modules, 'numpy' in sys.modules)"
    )
    command = [sys.executable, "-c", script, f"{server.url}/m.safetensors"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.stdout == "['a'] False False\n" and "RuntimeError: this process was forked" in done.stderr
