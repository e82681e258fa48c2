"""Paths, and the options that pick files."""

import pytest

import gpuload
from files import assert_same, write_gguf, write_safetensors, write_shards
from readers.folders import A, B, C, refused, write_split


def test_links_into_a_cache_find_their_siblings(tmp_path):
    write_shards(tmp_path / "st", [A, B | C])
    write_split(tmp_path / "gguf")
    (tmp_path / "blobs").mkdir()
    for n, path in enumerate([*tmp_path.glob("st/*"), *tmp_path.glob("gguf/*")]):
        path.rename(tmp_path / f"blobs/{n}")
        path.symlink_to(f"../blobs/{n}")
    for source in "st", "st/model.safetensors.index.json", "gguf/m-Q4-00002-of-00003.gguf":
        assert_same(gpuload.load(tmp_path / source), A | B | C)


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    write_safetensors(tmp_path / "mes modèles [1]/模型.safetensors", A)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same(gpuload.load("~/mes modèles [1]"), A)
    monkeypatch.chdir(tmp_path)
    checkpoint = gpuload.open("mes modèles [1]/")
    monkeypatch.chdir("/")
    assert_same(gpuload.load(checkpoint), A)


def test_options_that_pick_files_are_never_ignored(tmp_path):
    path = write_gguf(tmp_path / "sub/m-Q8_0.gguf", A)
    write_safetensors(tmp_path / "model.safetensors", B)
    assert_same(gpuload.load(tmp_path, subfolder="sub", revision="main"), A)
    for source in path, [path]:
        assert_same(gpuload.load(source, variant="q8_0"), A)
        refused(source, "not that of a variant 'Q4_0'", variant="Q4_0")
        with pytest.raises(ValueError, match="is a file"):
            gpuload.open(source, subfolder="sub")
        with pytest.raises(ValueError, match="not on the Hub"):
            gpuload.open(source, revision="v2")
