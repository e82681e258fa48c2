"""Numbered sets of files, with no index."""

import pytest

import gpuload
from files import assert_same, write_gguf, write_safetensors, write_shards
from readers.folders import A, B, C, refused


@pytest.mark.parametrize("first", [0, 1])
def test_shards_without_an_index(first, tmp_path):
    assert_same(gpuload.load(write_shards(tmp_path, [A, B, C], index=None, first=first)), A | B | C)


@pytest.mark.parametrize(
    "names",
    [
        ["MODEL-00001-OF-00002.SAFETENSORS", "MODEL-00002-OF-00002.SAFETENSORS"],
        ["Model-00001-of-00002.safetensors", "model-00002-OF-00002.Safetensors"],
        ["model_1_of_2.safetensors", "model_2_of_2.safetensors"],
        ["model-00001-of-00002 (1).safetensors", "model-00002-of-00002 (1).safetensors"],
        ["model-00001-of-00002 - Copy.safetensors", "model-00002-of-00002 - Copy.safetensors"],
        ["model-00001-of-00002-fp16.safetensors", "model-00002-of-00002-fp16.safetensors"],
        ["model.00001-of-00002.safetensors", "model.00002-of-00002.safetensors"],
        ["00001-of-00002.safetensors", "00002-of-00002.safetensors"],
        ["model-1of2.safetensors", "model-2of2.safetensors"],
    ],
)
def test_a_set_loads_whole_or_not_at_all_however_it_is_spelt(names, tmp_path):
    write_safetensors(tmp_path / names[0], A)
    refused(tmp_path, "1 of its 2 files are missing")
    write_safetensors(tmp_path / names[1], B)
    assert_same(gpuload.load(tmp_path), A | B)


def test_a_numbered_folder_is_no_set(tmp_path):
    write_gguf(tmp_path / "run-1-of-2-a/m.gguf", A)
    write_gguf(tmp_path / "run-2-of-2-a/m.gguf", B)
    refused(tmp_path, "several checkpoints")
