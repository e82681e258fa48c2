"""Text from a file stays text, wherever it is printed."""

import io
import os
import subprocess
import sys

import pytest
import torch

import gpuload
from files import randn, write_gguf, write_safetensors
from gpuload.cli import load as load_command
from gpuload.cli.main import main
from gpuload.errors import warn

NASTY = "é\x1b[31m\x9b\u202e"


def assert_harmless(text):
    assert "\\x1b[31m" in text and all(line.isprintable() for line in text.split("\n")), ascii(text)


@pytest.fixture
def path(tmp_path):
    tensors = {f"{NASTY}.{n}.weight": randn(2, 2) * 1e9 for n in range(2)}
    return write_gguf(tmp_path / f"{NASTY}.gguf", tensors, NASTY, metadata={"general.name": NASTY})


def test_inspect_on_an_ascii_terminal(path):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-m", "gpuload", "inspect", path], capture_output=True, env=environment)
    assert done.returncode == 0, done.stderr
    assert_harmless((done.stdout + done.stderr).decode("ascii"))


@pytest.mark.parametrize("options", [["--dtype", "float16"], ["--names", "hf"]], ids=str)
def test_loads_errors_on_an_ascii_terminal(options, path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    assert main(["load", *options, str(path)]) == 1
    assert_harmless(terminal.buffer.getvalue().decode("ascii"))


def test_a_warning_on_the_terminal(path, monkeypatch, capsys):
    monkeypatch.setattr(load_command, "load", lambda *args, **more: warn(NASTY) or gpuload.load(*args, **more))
    assert main(["load", str(path)]) == 0
    assert_harmless(capsys.readouterr().err)


def test_reprs_and_reports(path):
    weights = gpuload.load(path, "cpu")
    for shown in repr(gpuload.open(path)), repr(weights), str(weights.report), repr(weights.report):
        assert_harmless(shown)


MISTAKES = {
    "shard": lambda checkpoint: checkpoint.shard({"*": 5}, rank=0, world_size=2),
    "rename": lambda checkpoint: checkpoint.rename(lambda name: name[:-9]),
    "near names": lambda checkpoint: gpuload.load(checkpoint, "cpu")[f"{NASTY}.0.weigh"],
    "load_into": lambda checkpoint: gpuload.load_into(torch.nn.Linear(2, 2), checkpoint),
    "from_pretrained": lambda checkpoint: gpuload.from_pretrained(checkpoint),
    "load_tokenizer": lambda checkpoint: gpuload.load_tokenizer(checkpoint),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_errors(mistake, path):
    with pytest.raises((ValueError, KeyError)) as caught:
        MISTAKES[mistake](gpuload.open(path))
    assert_harmless(str(caught.value))


def test_prefixes_that_fit_equally_well(tmp_path):
    path = write_safetensors(tmp_path / "m.safetensors", {f"{NASTY}{n}.weight": randn(2, 2) for n in range(2)})
    with pytest.raises(gpuload.CheckpointError) as caught:
        gpuload.load_into(torch.nn.Linear(2, 2, bias=False), path)
    assert_harmless(str(caught.value))


def test_a_url_in_the_wrong_place_does_not_show_its_secrets(tmp_path):
    url = "http://me:dummy-secret@127.0.0.1:9/m.safetensors?signature=dummy-secret"  # it is never requested
    path = write_safetensors(tmp_path / "m.safetensors", {"w": randn(1)})
    for call in lambda: gpuload.load(path).save(url), lambda: gpuload.from_pretrained(path, config=url):
        with pytest.raises(ValueError, match="URL") as caught:
            call()
        assert "dummy-secret" not in str(caught.value)
