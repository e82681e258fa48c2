"""What a URL names, and what of it is shown."""

from urllib.parse import unquote

import pytest

import gpuload
from files import (
    assert_same,
    randn,
    write_gguf,
    write_safetensors,
    write_shards,
)
from gpuload.cli.main import main

# Each is larger than the first request for a file.
A, B, C = ({name: randn(256, 256, seed=seed)} for seed, name in enumerate("abc"))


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
        assert_same(gpuload.load(server.open(scheme, key, **options), "cpu"), expected)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(gpuload.CheckpointError, match=f"{scheme}://bucket/models/m: 1 of its 2 files are missing"):
        server.open(scheme, "models/m")


def test_odd_names_lists_and_empty_objects(server):
    write_safetensors(server.folder / "mes modèles [1]/a+b 100%.safetensors", A)
    write_safetensors(server.folder / "b.safetensors", B)
    (server.folder / "empty.gguf").touch()
    assert_same(gpuload.load(server.open("s3", "mes modèles [1]"), "cpu"), A)
    quoted = f"{server.url}/mes%20mod%C3%A8les%20%5B1%5D/a%2Bb%20100%25.safetensors"
    assert_same(gpuload.load([quoted, f"{server.url}/b.safetensors", quoted], "cpu"), A | B)
    assert_same(gpuload.load([quoted, server.folder / "b.safetensors"], "cpu"), A | B)
    with pytest.raises(gpuload.CheckpointError, match=r"empty\.gguf: the file is empty"):
        server.open("http", "empty.gguf")
    with pytest.raises(OSError, match="HTTP cannot list a folder; name a file"):
        server.open("http", "")


def test_a_presigned_url_whose_siblings_are_forbidden(server):
    write_safetensors(server.folder / "m.safetensors", A)
    server.fault = lambda r: None if (r.method, r.name, len(r.query)) == ("GET", "m.safetensors", 1) else 403
    assert_same(gpuload.load(server.open("http", "m.safetensors"), "cpu"), A)


def test_rights_to_list_and_to_read_are_separate(server):
    write_safetensors(server.folder / "m/model.safetensors", A)
    write_safetensors(server.folder / "m/private/blob", B)
    server.fault = lambda request: 403 if "private" in request.query.get("prefix", "") else None
    assert_same(gpuload.load(server.open("s3", "m"), "cpu"), A)
    assert_same(gpuload.load(server.open("s3", "m/private/blob"), "cpu"), B)
    with pytest.raises(PermissionError, match="m/private: the server refused"):
        server.open("s3", "m/private")
    with pytest.raises(FileNotFoundError, match="s3://bucket/other: the server has no such object"):
        server.open("s3", "other")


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


def test_urls_that_differ_only_in_their_queries_are_different_files(server, monkeypatch):
    monkeypatch.setenv("GPULOAD_THREADS", "1")  # so that one lane has both open
    write_safetensors(server.folder / "1.safetensors", A)
    write_safetensors(server.folder / "2.safetensors", B)

    def redirect(request):
        return f"{server.url}/{request.query['id']}.safetensors" if request.name == "get" else None

    server.fault = redirect
    checkpoint = gpuload.open([f"{server.url}/get?id=1", f"{server.url}/get?id=2"])
    assert_same(gpuload.load(checkpoint, "cpu"), A | B)


@pytest.mark.parametrize("spelling", ["m%2Fmodel.safetensors", "m/base%2Blora.safetensors", "m/a+b%3d%7E.safetensors"])
def test_a_url_is_requested_as_it_was_spelt(spelling, server):
    write_safetensors(server.folder / unquote(spelling), A)
    assert_same(gpuload.load(f"{server.url}/{spelling}?sig=a%2Fb+c", "cpu"), A)
    targets = [request.target for request in server.requests if request.name.endswith(".safetensors")]
    assert len(targets) > 1 and set(targets) == {f"/bucket/{spelling}?sig=a%2Fb+c"}


def test_the_siblings_of_a_name_with_escaped_slashes(server):
    write_shards(server.folder / "m", [A, B])
    assert_same(gpuload.load(f"{server.url}/m%2Fmodel.safetensors.index.json?alt=media", "cpu"), A | B)
    assert all(request.target.startswith("/bucket/m%2F") for request in server.requests)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
@pytest.mark.parametrize("key", ["run//log.txt", "run/logs//0.txt", "run/./log.txt", "run/logs/../0.txt", "run/a\tb"])
def test_an_odd_key_does_not_hide_the_model_beside_it(key, scheme, server):
    write_shards(server.folder / "run", [A, B])
    server.odd_keys = [key]
    assert_same(gpuload.load(server.open(scheme, "run"), "cpu"), A | B)


def test_an_odd_key_beside_a_model_of_an_unusual_name(server):
    write_gguf(server.folder / "run/m.gguf", A)
    server.odd_keys = ["run//log.txt"]
    with pytest.raises(OSError, match=r"s3://bucket/run: a key below it holds '//'.*name a file"):
        server.open("s3", "run")
    assert_same(gpuload.load(server.open("s3", "run/m.gguf"), "cpu"), A)
