"""GGUFs in several files."""

import shutil

import pytest

import gpuload
from files import assert_same, write_gguf
from readers.folders import A, B, C, refused, write_split


@pytest.mark.parametrize("small_first_shard", [False, True])
def test_any_part_of_a_split_gguf_opens_the_set(small_first_shard, tmp_path):
    parts = write_split(tmp_path, small_first_shard=small_first_shard)
    blobs = [shutil.copy(part, tmp_path / f"blob{9 - n}") for n, part in enumerate(parts)]
    for source in tmp_path, *parts, parts[::-1], blobs[::-1]:
        weights = gpuload.load(source)
        assert_same(weights, A | B | C)
        assert weights.metadata["note"] == "first"
    refused(blobs[0], "parts, 2, 3.* are missing")
    parts[0].unlink()
    parts[2].unlink()
    refused(parts[1], f"missing: {parts[0].name}, {parts[2].name}")


def test_a_part_under_the_wrong_number(tmp_path):
    parts = write_split(tmp_path)
    shutil.copy(parts[1], parts[2])
    refused(tmp_path, "3 are missing")


def test_an_upper_case_split(tmp_path):
    parts = [part.rename(part.with_name(part.name.upper())) for part in write_split(tmp_path)]
    for source in tmp_path, parts[1]:
        assert_same(gpuload.load(source), A | B | C)


def test_a_model_with_its_mmproj(tmp_path):
    parts = write_split(tmp_path)
    tower = write_gguf(tmp_path / "mmproj.gguf", {"v.w": A["a"]}, "clip", {"has_vision_encoder": True})
    for files in [parts[0], tower], [tower, *parts]:
        weights = gpuload.load(files, names="stored")
        assert_same(weights, A | B | C | {"v.w": A["a"]})
        assert weights.metadata["general.architecture"] == "test" and weights.metadata["clip.has_vision_encoder"]
    refused([parts[0], tower, shutil.copy(tower, tmp_path / "other.gguf")], "several mmproj")


def test_a_part_from_another_split_into_as_many(tmp_path):
    parts = write_split(tmp_path / "mine")
    write_gguf(tmp_path / "other/m-Q4.gguf", dict.fromkeys("uvwxyz", A["a"]), split_max_tensors=2)
    shutil.copy(tmp_path / "other" / parts[1].name, parts[1])
    refused(tmp_path / "mine", "the parts hold 4 tensors, not 3; they are from different sets")
