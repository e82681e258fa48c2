"""What a save is named, and what it writes. test_replacing.py stops saves half-way."""

import os
import re

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import assert_same, randn, write_safetensors
from gpuload.cli.main import main
from gpuload.saving import writing


def test_a_file_that_lands_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "a.safetensors"

    def fetch(_):
        gpuload.WeightMap({"other": torch.ones(1)}).save(path)
        return {"mine": torch.zeros(1)}

    with pytest.raises(FileExistsError):
        writing.write_weights(path, writing.plan_shards(path, "a", {"mine": 4}), fetch, overwrite=False)
    assert list(load_file(path)) == ["other"] and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("name", ["out.gguf", "out.pt", "OUT.PTH", "pytorch_model.bin", "a.onnx", "s3://bucket/key"])
def test_names_that_promise_something_else(name, tmp_path, monkeypatch, capsys):
    source = write_safetensors(tmp_path / "source/model.safetensors", {"w": randn(1)}, {"model_type": "any"}).parent
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"only safetensors|URL"):
        gpuload.WeightMap({"w": torch.ones(1)}).save(name)
    assert main(["convert", str(source), name]) == 1
    assert re.search(r"only safetensors|URL", capsys.readouterr().err)
    assert os.listdir() == ["source"]


def test_names_that_are_taken(tmp_path):
    weights = gpuload.WeightMap({"w": torch.ones(1)})
    (tmp_path / "file").touch()
    (tmp_path / "folder.safetensors").mkdir()
    with pytest.raises(NotADirectoryError):
        weights.save(tmp_path / "file", overwrite=True)
    with pytest.raises(IsADirectoryError):
        weights.save(tmp_path / "folder.safetensors", overwrite=True)
    with pytest.raises(ValueError, match="__metadata__"):
        gpuload.WeightMap({"__metadata__": torch.ones(1)}).save(tmp_path / "out")
    weights.save(tmp_path / "Llama-3.1-8B.Q4_K_M")
    assert_same(gpuload.load(tmp_path / "Llama-3.1-8B.Q4_K_M", "cpu"), weights)


def test_views_are_saved_by_value(tmp_path):
    numbers = torch.complex(randn(1), randn(1, seed=1))
    gpuload.WeightMap({"conjugate": numbers.conj(), "negated": numbers.conj().imag}).save(tmp_path / "a.safetensors")
    expected = {"conjugate": torch.conj_physical(numbers), "negated": -numbers.imag}
    assert_same(load_file(tmp_path / "a.safetensors"), expected)
