"""Hub ids, against a Hub on loopback and, with GPULOAD_HUB=1, against real models."""

import json
import sys
import threading

import huggingface_hub
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors, write_shards
from gpuload.cli.main import main
from gpuload.readers.locate import find_matching, locate_companions
from gpuload.storage.access import Access
from gpuload.storage.waiting import watch
from servers import IMPATIENT, serving

A, B = {"a": randn(2)}, {"b": randn(3)}
LARGE, OTHER_LARGE = ({"w": randn(512, 512, seed=seed)} for seed in (0, 1))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a folder as the repository org/name."""
    with serving(tmp_path / "repo") as server:
        constants, template = huggingface_hub.constants, "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.endpoint + template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.endpoint)
        monkeypatch.chdir(tmp_path)
        yield server


def downloads(server):
    return sorted(request.name for request in server.requests if request.name and request.method == "GET")


def commit(server, revision, letter):
    """A new commit, which the revision then names. Returns its folder."""
    server.revisions[revision] = letter * 40
    return server.commits.setdefault(letter * 40, server.folder.with_name(letter))


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_only_the_needed_files_are_downloaded_once(server, monkeypatch):
    repo = server.folder
    write_shards(repo, [A, B])
    write_json(repo / "config.json", {})
    needed = sorted(path.name for path in repo.iterdir())
    for name in "consolidated.safetensors", "model.fp16.safetensors", "original/model.safetensors", "pytorch_model.bin":
        write_safetensors(repo / name, A)
    for _ in range(2):
        assert_same(gpuload.load("org/name"), A | B)
    go_offline(monkeypatch)
    assert_same(gpuload.load("org/name"), A | B)
    assert downloads(server) == needed


def test_convert_fetches_the_tokenizer_too(server, tmp_path):
    write_safetensors(server.folder / "model.safetensors", A, {"model_type": "any"})
    write_json(server.folder / "tokenizer.json", {})
    assert main(["convert", "org/name", "out"]) == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_a_quantization_by_name(server, monkeypatch):
    repo = server.folder
    write_gguf(repo / "m-Q8_0.gguf", A)
    write_gguf(repo / "Q4_K_M/m-Q4_K_M.gguf", A | B, split_max_tensors=1)
    assert_same(gpuload.load("org/name:q4_k_m"), A | B)
    assert downloads(server) == [f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    go_offline(monkeypatch)
    assert_same(gpuload.load("org/name", variant="Q4_K_M"), A | B)
    with pytest.raises(gpuload.CheckpointError, match="no variant 'Q8_0'"):
        gpuload.open("org/name:Q8_0")


def test_an_ambiguous_repository_downloads_nothing(server):
    repo = server.folder
    for name in "m-Q8_0.gguf", "m-Q4_0.gguf":
        write_gguf(repo / name, A)
    with pytest.raises(gpuload.CheckpointError, match=r"m-Q4_0\.gguf, m-Q8_0\.gguf"):
        gpuload.open("org/name")
    assert not downloads(server)


def test_a_local_path_wins_and_a_mistyped_one_is_a_path(server, tmp_path, monkeypatch):
    repo = server.folder
    write_safetensors(repo / "model.safetensors", A)
    with pytest.raises(FileNotFoundError, match="'org/other' is neither a path here nor a Hub repository"):
        gpuload.open("org/other")
    (tmp_path / "org").mkdir()
    for typo in "org/name", "models/x.gguf", "./a/b", "x":
        with pytest.raises(FileNotFoundError, match=f"No such file or folder.*{tmp_path}"):
            gpuload.open(typo)
    write_gguf(tmp_path / "org/name/m-Q4_0.gguf", B)
    for source in "org/name", "org/name:Q4_0":
        assert_same(gpuload.load(source), B)
    assert not downloads(server)
    go_offline(monkeypatch)
    with pytest.raises(FileNotFoundError, match="not in the Hub's cache"):
        gpuload.open("some/other")


@pytest.mark.parametrize("source", ["org/name", "hf://org/name"])
def test_revision_subfolder_and_token(source, server):
    write_safetensors(server.folder / "model.safetensors", A)
    write_shards(commit(server, "refs/pr/1", "b") / "text/encoder", [A, B])
    options = {"revision": "refs/pr/1", "subfolder": "text/encoder/", "token": "dummy-token"}
    assert_same(gpuload.load(source, **options), A | B)
    assert {request.headers["authorization"] for request in server.requests} == {"Bearer dummy-token"}
    assert "dummy-token" not in repr(vars(gpuload.open(source, **options)))
    assert_same(gpuload.load(source), A)
    with pytest.raises(FileNotFoundError, match="has no revision 'v9'"):
        gpuload.open(source, revision="v9")


def test_cache_dir_and_local_files_only(server, tmp_path):
    write_safetensors(commit(server, "v2", "b") / "sub/model.safetensors", B)
    options = {"revision": "v2", "subfolder": "sub", "cache_dir": tmp_path / "mine"}
    with pytest.raises(FileNotFoundError, match=r"not in the Hub's cache.*local_files_only"):
        gpuload.open("org/name", local_files_only=True, **options)
    assert not server.requests
    assert_same(gpuload.load("org/name", **options), B)
    server.reset()
    for source in "org/name", "hf://org/name":
        assert_same(gpuload.load(source, local_files_only=True, **options), B)
    assert not server.requests and not (tmp_path / "cache").exists()


def test_urls_name_a_revision_and_a_path_and_leave_no_copy(server, tmp_path, device):
    write_safetensors(server.folder / "model.safetensors", LARGE)
    write_gguf(commit(server, "refs/pr/1", "b") / "Q8_0/m-Q8_0.gguf", OTHER_LARGE | B, split_max_tensors=1)
    assert_same(gpuload.load("hf://org/name/model.safetensors", device), LARGE)
    for rest in "@refs/pr/1", "@refs%2Fpr%2F1/Q8_0", f"@{'b' * 40}/Q8_0/m-Q8_0-00002-of-00002.gguf":
        assert_same(gpuload.load(f"hf://org/name{rest}", device), OTHER_LARGE | B)
    assert not (tmp_path / "cache").exists()
    with pytest.raises(FileNotFoundError, match=f"hf://org/name@{'a' * 40}/other.gguf"):
        gpuload.open("hf://org/name/other.gguf")
    with pytest.raises(ValueError, match="names one revision"):
        gpuload.open("hf://org/name@main", revision="v2")


@pytest.mark.parametrize("source", ["org/name", "hf://org/name"])
def test_a_push_during_a_load_mixes_nothing(source, server):
    write_shards(server.folder, [A, LARGE])
    write_shards(commit(server, "next", "b"), [{"a": randn(2, seed=1)}, OTHER_LARGE])

    def push(request):
        if request.name:
            server.revisions["main"] = "b" * 40

    server.fault = push
    assert_same(gpuload.load(source), A | LARGE)


def test_the_token_does_not_follow_a_redirect(server):
    write_safetensors(server.folder / "model.safetensors", LARGE)
    with serving(server.folder) as cdn:
        server.fault = lambda request: request.name and f"{cdn.url}/{request.name}?signature=dummy"
        checkpoint = gpuload.open("hf://org/name", token="dummy-token")
        cdn.validators = {"ETag": '"another edge {}"'}
        assert_same(gpuload.load(checkpoint), LARGE)
        assert cdn.requests and not any("authorization" in request.headers for request in cdn.requests)
        cdn.fault = lambda request: 403
        with pytest.raises(PermissionError) as caught:
            gpuload.load(checkpoint)
    assert "dummy" not in str(caught.value)


def test_inspect_reads_only_headers(server, tmp_path, capsys):
    folder = commit(server, "v2", "b")
    write_safetensors(folder / "model.safetensors", LARGE, {"model_type": "any"})
    write_json(folder / "onnx/config.json", {})
    (folder / "onnx/model.onnx").touch()
    assert main(["inspect", "org/name", "--revision", "v2", "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["components"]
    assert report["stats"]["nbytes"] == 1 << 20 and report["identity"] == {"architecture": "any"}
    assert server.bytes_served < 70_000 and not (tmp_path / "cache").exists()


def test_without_the_extra_inspect_says_that_it_downloads(server, monkeypatch, capsys):
    write_safetensors(server.folder / "model.safetensors", A)
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert main(["inspect", "org/name"]) == 0
    assert "gpuload[remote]" in capsys.readouterr().err
    with pytest.raises(ImportError, match=r"gpuload\[remote\]"):
        gpuload.open("hf://org/name")


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [("stall", TimeoutError, "timed out"), (429, OSError, "limiting the rate"), (403, PermissionError, "refused")],
)
def test_a_failing_hub_is_not_a_missing_repository(fault, kind, message, server, monkeypatch):
    write_safetensors(server.folder / "model.safetensors", A)
    server.fault = lambda request: fault
    with monkeypatch.context() as impatient:
        impatient.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        with pytest.raises(OSError, match=message) as caught:
            gpuload.open("org/name", token="dummy-token", storage_options=IMPATIENT)
    assert type(caught.value) is kind and caught.value.__context__ is None and "dummy" not in str(caught.value)

    server.fault = lambda request: None
    gpuload.open("org/name")
    server.fault = lambda request: 429
    assert_same(gpuload.load("org/name"), A)


def test_companions_come_without_the_weights(server):
    write_safetensors(server.folder / "model.safetensors", A)
    for name in "tokenizer.json", "templates/a.json", "tokenizer_2/vocab.json":
        write_json(server.folder / name, {})
    globs = ["tokenizer*", "templates/*"]
    found = find_matching(locate_companions("org/name", globs, Access()), globs)
    assert sorted(found) == downloads(server) == ["templates/a.json", "tokenizer.json"]
    over_http = locate_companions(f"{server.url}/model.safetensors", globs)
    assert find_matching(over_http, [*globs, "tokenizer.json", "vocab.txt"]) == ["tokenizer.json"]


def test_a_name_without_its_owner(server):
    with pytest.raises(FileNotFoundError, match="a Hub id has the form org/name"):
        gpuload.open("gpt2")


def test_a_file_of_a_commit_that_changes_its_size_is_an_error(server):
    write_safetensors(server.folder / "model.safetensors", LARGE)
    checkpoint = gpuload.open("hf://org/name")
    write_safetensors(server.folder / "model.safetensors", OTHER_LARGE | A)
    with pytest.raises(gpuload.CheckpointError, match="the object changed"):
        gpuload.load(checkpoint, "cpu")


@pytest.mark.hub
@pytest.mark.parametrize("scheme", ["", "hf://"])
def test_smollm2_is_bit_equal_to_safetensors(scheme, device):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = load_file(huggingface_hub.hf_hub_download(repo, "model.safetensors"))
    assert_same(gpuload.load(scheme + repo, device), expected)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("repo", "kind"),
    [("openai-community/gpt2", "GPT2LMHeadModel"), ("google-bert/bert-base-uncased", "BertForPreTraining")],
)
def test_real_models_give_their_librarys_outputs(repo, kind):
    reference = getattr(transformers, kind).from_pretrained(repo)
    with init_empty_weights():
        module = type(reference)(reference.config).eval()
    assert gpuload.load_into(module, repo, device="cpu") == ([], [])
    with torch.no_grad():
        assert_same(*(model(torch.arange(1000, 1012)[None])[0] for model in (module, reference)))


def resolves(server):
    return [request for request in server.requests if "/resolve/" in request.target]


@pytest.fixture
def cdn(server, monkeypatch):
    """The Hub redirects to it, with a signature that holds until `cdn.signature` changes."""
    monkeypatch.setenv("GPULOAD_STAGING_BYTES", "131072")  # so that a file takes many requests
    write_safetensors(server.folder / "model.safetensors", LARGE)
    with serving(server.folder) as cdn:
        cdn.signature = "first"
        cdn.fault = lambda request: None if request.query["signature"] == cdn.signature else 403
        server.fault = lambda request: request.name and f"{cdn.url}/{request.name}?signature={cdn.signature}"
        yield cdn


def test_a_file_is_resolved_once_and_again_when_its_url_expires(server, cdn):
    checkpoint = gpuload.open("hf://org/name")
    assert_same(gpuload.load(checkpoint, "cpu"), LARGE)
    assert len(resolves(server)) == 1 and len(cdn.requests) > 4
    cdn.signature = "second"
    assert_same(gpuload.load(checkpoint, "cpu"), LARGE)
    assert [request.range for request in resolves(server)] == [None, None]


def test_a_mirror_that_signs_for_one_method(server, cdn):
    server.fault = lambda request: request.name and f"{cdn.url}/{request.name}?signature={request.method}"
    cdn.signature = "GET"
    assert_same(gpuload.load("hf://org/name", "cpu"), LARGE)
    assert len(resolves(server)) == 3


@pytest.mark.parametrize("limited", ["/api/", "/resolve/"])
def test_the_rate_limit_is_waited_out(limited, server, clock):
    write_safetensors(server.folder / "model.safetensors", LARGE)
    refusal = (429, {"RateLimit": '"resolvers";r=0;t=280'})
    server.fault = lambda request: refusal if limited in request.target and clock.now < 280 else None
    assert_same(gpuload.load("hf://org/name", "cpu"), LARGE)
    assert len(clock.sleeps) == 1 and 280 <= clock.now < 281


def test_a_gated_repository_says_so(server):
    write_safetensors(server.folder / "model.safetensors", A)
    server.fault = lambda request: request.name and (403, {"X-Error-Code": "GatedRepo"})
    for source in "org/name", "hf://org/name":
        with pytest.raises(OSError, match="gated"):
            gpuload.open(source, token="dummy-token")


@pytest.mark.parametrize("code", ["RepoNotFound", "GatedRepo"])
def test_a_private_repository_in_the_cache_needs_no_token(code, server):
    write_safetensors(server.folder / "model.safetensors", A)
    server.fault = lambda request: None if "authorization" in request.headers else (401, {"X-Error-Code": code})
    with pytest.raises(OSError, match=r"that you can read|gated"):
        gpuload.open("org/name")
    gpuload.open("org/name", token="dummy-token")
    assert_same(gpuload.load("org/name", "cpu"), A)


@pytest.mark.parametrize("source", ["org/name", "hf://org/name"])
@pytest.mark.parametrize("stalled", ["/api/", "/resolve/"])
def test_a_watcher_ends_a_wait_for_the_hub(stalled, source, server):
    write_safetensors(server.folder / "model.safetensors", A)
    is_stalled, is_over = threading.Event(), threading.Event()

    def stall(request):
        if stalled in request.target:
            is_stalled.set()
            is_over.wait(20)

    def watcher():
        if is_stalled.is_set():
            raise TimeoutError("the deadline")

    server.fault = stall
    with watch(watcher), pytest.raises(TimeoutError, match="the deadline"):
        gpuload.open(source)
    is_over.set()
    for thread in threading.enumerate():
        if thread.name == "gpuload-open":  # a download that was left behind must end while its Hub is there
            thread.join(20)
