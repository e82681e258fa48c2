"""Shards that an index names."""

import pytest

import gpuload
from files import assert_same, write_json, write_safetensors, write_shards
from readers.folders import OTHER_A, A, B, C, refused


def test_shards_by_folder_index_list_or_alone(tmp_path):
    write_shards(tmp_path, [A, B | C])
    shards = sorted(tmp_path.glob("*.safetensors"))
    for source in tmp_path, str(tmp_path), tmp_path / "model.safetensors.index.json", shards, [*shards, str(shards[0])]:
        assert_same(gpuload.load(source), A | B | C)
    assert_same(gpuload.load(shards[0]), A)


@pytest.mark.parametrize("index", ["model.safetensors.index.json", None])
def test_every_missing_shard_is_listed(index, tmp_path):
    write_shards(tmp_path, [A, B, C], index)
    (tmp_path / "model-00001-of-00003.safetensors").unlink()
    (tmp_path / "model-00003-of-00003.safetensors").unlink()
    (tmp_path / "model-00003-of-00003.safetensors").symlink_to("nowhere")
    refused(tmp_path, "2 of its 3 files are missing: model-00001-of-00003.safetensors, model-00003")


def test_index_names_a_tensor_that_its_shard_lacks(tmp_path):
    write_shards(tmp_path, [A, B | C])
    write_safetensors(tmp_path / "model-00002-of-00002.safetensors", B)
    refused(tmp_path, "'c'.*model-00002-of-00002.safetensors, which lacks it")


def test_the_index_decides_and_omitted_tensors_load_unless_doubled(tmp_path):
    write_shards(tmp_path, [A, B])
    write_safetensors(tmp_path / "model-00002-of-00002.safetensors", B | OTHER_A | C)
    assert_same(gpuload.load(tmp_path), A | B | C)
    write_safetensors(tmp_path / "model-00001-of-00002.safetensors", A | C)
    refused(tmp_path, "00002.safetensors: tensor 'c'.*00001-of-00002.safetensors holds it too")


@pytest.mark.parametrize(
    "bystander",
    [
        "consolidated.safetensors",
        "original/model.safetensors",
        "model-00001-of-00009.safetensors",
        "._model.safetensors",
        "model.fp16.safetensors",
        "model-Q4_K_M.gguf",
    ],
)
def test_the_index_is_followed_past_other_files(bystander, tmp_path):
    write_shards(tmp_path, [A, B])
    write_safetensors(tmp_path / bystander, OTHER_A)
    assert_same(gpuload.load(tmp_path), A | B)


def test_a_single_file_beside_an_index_is_ambiguous_unless_the_index_names_it(tmp_path):
    write_shards(tmp_path, [A, B])
    write_safetensors(tmp_path / "model.safetensors", OTHER_A)
    refused(tmp_path, "ambiguous: model.safetensors.index.json does not name model.safetensors")
    assert_same(gpuload.load(tmp_path / "model.safetensors"), OTHER_A)
    assert_same(gpuload.load(tmp_path / "model.safetensors.index.json"), A | B)
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {"a": "./model.safetensors"}})
    assert_same(gpuload.load(tmp_path), OTHER_A)


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "{}/x.safetensors", "a/../../x.safetensors", r"..\x", "C:x", "", "a\0"]
)
def test_an_index_cannot_leave_its_folder(name, tmp_path):
    write_safetensors(tmp_path / "x.safetensors", A)
    write_json(tmp_path / "m/model.safetensors.index.json", {"weight_map": {"a": name.format(tmp_path)}})
    refused(tmp_path / "m", "not a path inside")


@pytest.mark.parametrize("name", ["config.json", "model_index.json"])
def test_other_json_points_to_the_folder(name, tmp_path):
    refused(write_json(tmp_path / name, {"a": 1}), "no weight_map.*name its folder instead$")


def test_an_index_of_too_many_files(tmp_path):
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {str(n): str(n) for n in range(20_001)}})
    refused(tmp_path, "20001 files, over the limit")
