"""Hub ids, against a Hub on loopback and, with GPULOAD_HUB=1, against real models."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import load_file

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors, write_shards
from gpuload.cli.main import main

A, B = {"a": randn(2)}, {"b": randn(3)}
COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves a folder as the repository org/name, and records the files that are downloaded."""
    repo, downloads = tmp_path / "repo", []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            path = unquote(urlsplit(self.path).path)
            files = {str(file.relative_to(repo)): file.read_bytes() for file in repo.rglob("*") if file.is_file()}
            name = path.split("/", 5)[-1]
            if "/org/name" not in path:
                body = None
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()}
                    for n, b in files.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                body = json.dumps(
                    {"id": "org/name", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                ).encode()
            else:
                body = files[name]
                downloads.extend([name] * (self.command == "GET"))
            self.send_response(404 if body is None else 200)
            headers = {"X-Error-Code": "RepoNotFound"} if body is None else {"ETag": hashlib.sha1(body).hexdigest()}
            for header in (headers | {"X-Repo-Commit": COMMIT, "Content-Length": len(body or b"")}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_GET = do_HEAD = respond

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.chdir(tmp_path)
    yield repo, downloads
    server.shutdown()
    server.server_close()


def go_offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_only_the_needed_files_are_downloaded_once(hub, monkeypatch):
    repo, downloads = hub
    write_shards(repo, [A, B])
    write_json(repo / "config.json", {})
    needed = sorted(path.name for path in repo.iterdir())
    for name in "consolidated.safetensors", "model.fp16.safetensors", "original/model.safetensors", "pytorch_model.bin":
        write_safetensors(repo / name, A)
    for _ in range(2):
        assert_same(gpuload.load("org/name"), A | B)
    go_offline(monkeypatch)
    assert_same(gpuload.load("org/name"), A | B)
    assert sorted(downloads) == needed


def test_convert_fetches_the_tokenizer_too(hub, tmp_path):
    write_safetensors(hub[0] / "model.safetensors", A, {"model_type": "any"})
    write_json(hub[0] / "tokenizer.json", {})
    assert main(["convert", "org/name", "out"]) == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


def test_a_quantization_by_name(hub, monkeypatch):
    repo, downloads = hub
    write_gguf(repo / "m-Q8_0.gguf", A)
    write_gguf(repo / "Q4_K_M/m-Q4_K_M.gguf", A | B, split_max_tensors=1)
    assert_same(gpuload.load("org/name:q4_k_m"), A | B)
    assert sorted(downloads) == [f"Q4_K_M/m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    go_offline(monkeypatch)
    assert_same(gpuload.load("org/name", variant="Q4_K_M"), A | B)
    with pytest.raises(gpuload.CheckpointError, match="no variant 'Q8_0'"):
        gpuload.open("org/name:Q8_0")


def test_an_ambiguous_repository_downloads_nothing(hub):
    repo, downloads = hub
    for name in "m-Q8_0.gguf", "m-Q4_0.gguf":
        write_gguf(repo / name, A)
    with pytest.raises(gpuload.CheckpointError, match=r"m-Q4_0\.gguf, m-Q8_0\.gguf"):
        gpuload.open("org/name")
    assert not downloads


def test_a_local_path_wins_and_a_mistyped_one_is_a_path(hub, tmp_path, monkeypatch):
    repo, downloads = hub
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
    assert not downloads
    go_offline(monkeypatch)
    with pytest.raises(FileNotFoundError, match="not in the Hub's cache"):
        gpuload.open("some/other")


@pytest.mark.hub
def test_smollm2_is_bit_equal_to_safetensors(device):
    repo = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert_same(gpuload.load(repo, device), load_file(huggingface_hub.hf_hub_download(repo, "model.safetensors")))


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
