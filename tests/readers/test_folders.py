"""Folders as people have them."""

import json
import os
import shutil

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors, write_shards

A, B, C = ({name: randn(2, 3, seed=seed)} for seed, name in enumerate("abc"))
OTHER_A = {"a": randn(2, 3, seed=9)}


def refused(source, message, **options):
    with pytest.raises(gpuload.CheckpointError, match=message):
        gpuload.open(source, **options)


def write_split(folder, name="m-Q4.gguf", **options):
    write_gguf(folder / name, A | B | C, metadata={"note": "first"}, split_max_tensors=1, **options)
    return sorted(folder.glob(f"{name[:-5]}-0*"))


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


@pytest.mark.parametrize("first", [0, 1])
def test_shards_without_an_index(first, tmp_path):
    assert_same(gpuload.load(write_shards(tmp_path, [A, B, C], index=None, first=first)), A | B | C)


def test_unrelated_files_are_listed_not_guessed(tmp_path):
    write_safetensors(tmp_path / "x.safetensors", A)
    write_safetensors(tmp_path / "y.safetensors", B)
    refused(tmp_path, "several checkpoints: x.safetensors, y.safetensors")


@pytest.mark.parametrize(
    ("index", "name"),
    [
        (None, "model.fp16.safetensors"),
        ("model.safetensors.index.fp16.json", "model.fp16-{:05}-of-{:05}.safetensors"),
        ("model.safetensors.fp16.index.json", "model-{:05}-of-{:05}.fp16.safetensors"),
        ("model.fp16.safetensors.index.json", "model.fp16-{:05}-of-{:05}.safetensors"),
        (None, "model-{:05}-of-{:05}.fp16.safetensors"),
    ],
)
def test_variants(index, name, tmp_path):
    write_shards(tmp_path, [OTHER_A, C] if "{" in name else [OTHER_A | C], index, name)
    assert_same(gpuload.load(tmp_path), OTHER_A | C)
    write_safetensors(tmp_path / "model.safetensors", A)
    assert_same(gpuload.load(tmp_path), A)
    assert_same(gpuload.load(tmp_path, variant="FP16"), OTHER_A | C)
    refused(tmp_path, "no variant 'bf16'", variant="bf16")


@pytest.mark.parametrize(
    "name", ["diffusion_pytorch_model.safetensors", "adapter_model.safetensors", "MODEL.SAFETENSORS", "sha256-0a1b"]
)
def test_other_names(name, tmp_path):
    path = write_safetensors(tmp_path / name, A)
    (tmp_path / "README").write_text("words")
    assert_same(gpuload.load(tmp_path), A)
    assert_same(gpuload.load(path), A)


def test_content_decides_the_format(tmp_path):
    assert_same(gpuload.load(write_gguf(tmp_path / "sha256-0a1b", A)), A)
    assert_same(gpuload.load(write_gguf(tmp_path / "really-gguf.safetensors", A)), A)


def test_a_pipeline_lists_its_components(tmp_path):
    for part in "unet", "vae":
        write_safetensors(tmp_path / part / "diffusion_pytorch_model.safetensors", A)
    refused(tmp_path, "components: unet, vae")
    write_json(tmp_path / "model_index.json", {})
    write_safetensors(tmp_path / "all_in_one.safetensors", A)
    refused(tmp_path, "pipeline.*unet, vae")


def test_gguf_quantizations(tmp_path):
    names = ["m-Q4_K_M", "m-UD-Q4_K_XL", "m.Q4_K", "m-BF16", "m-F16", "m-Q4_0", "m-Q4_0_4_4", "Q8_0/m-Q8_0"]
    for n, name in enumerate([*names, "mmproj-F16", "m-mmproj-Q4_0", "imatrix", "m.imatrix", "._m-Q4_K_M"]):
        write_gguf(tmp_path / f"{name}.gguf", {"n": torch.tensor([float(n)])})
    refused(tmp_path, r"several checkpoints: Q8_0/m-Q8_0\.gguf, m-BF16\.gguf, .*variant=")
    for n, variant in enumerate(["q4_k_m", "Q4_K_XL", "Q4_K", "bf16", "F16", "Q4_0", "Q4_0_4_4", "Q8_0"]):
        assert gpuload.load(tmp_path, variant=variant)["n"].item() == n
    assert gpuload.load(tmp_path / "mmproj-F16.gguf")["n"].item() == len(names)


def test_safetensors_win_over_a_gguf_unless_the_variant_picks_it(tmp_path):
    write_gguf(tmp_path / "m-Q8_0.gguf", OTHER_A)
    write_gguf(tmp_path / "mmproj-m.gguf", B)
    assert_same(gpuload.load(tmp_path), OTHER_A)
    write_safetensors(tmp_path / "model.safetensors", A)
    assert_same(gpuload.load(tmp_path), A)
    assert_same(gpuload.load(tmp_path, variant="Q8_0"), OTHER_A)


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


def test_cat_parts_and_pickles_are_explained(tmp_path):
    write_gguf(tmp_path / "a/m.gguf.part1of2", A)
    refused(tmp_path / "a", "cat NAME")
    refused(tmp_path / "a/m.gguf.part1of2", "cat NAME")
    (tmp_path / "b").mkdir()
    refused(tmp_path / "b", "no safetensors or GGUF files")
    torch.save(A, tmp_path / "b/pytorch_model.bin")
    refused(tmp_path / "b", "only pickles.*pytorch_model.bin")
    refused(tmp_path / "b/pytorch_model.bin", "never unpickles")


def test_links_into_a_cache_find_their_siblings(tmp_path):
    write_shards(tmp_path / "st", [A, B | C])
    write_split(tmp_path / "gguf")
    (tmp_path / "blobs").mkdir()
    for n, path in enumerate([*tmp_path.glob("st/*"), *tmp_path.glob("gguf/*")]):
        path.rename(tmp_path / f"blobs/{n}")
        path.symlink_to(f"../blobs/{n}")
    for source in "st", "st/model.safetensors.index.json", "gguf/m-Q4-00002-of-00003.gguf":
        assert_same(gpuload.load(tmp_path / source), A | B | C)


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "{}/x.safetensors", "a/../../x.safetensors", r"..\x", "C:x", "", "a\0"]
)
def test_an_index_cannot_leave_its_folder(name, tmp_path):
    write_safetensors(tmp_path / "x.safetensors", A)
    write_json(tmp_path / "m/model.safetensors.index.json", {"weight_map": {"a": name.format(tmp_path)}})
    refused(tmp_path / "m", "not a path inside")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding, tmp_path):
    write_shards(tmp_path, [{"experts.0.w": A["a"]}, B])
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()), indent=1), encoding, newline="\r\n")
    (tmp_path / "config.json").write_text('{"num_experts": 2}', encoding)
    refused(tmp_path, "1 of 2 experts are missing")


def test_a_damaged_config_is_named_and_can_be_passed_by(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", A)
    (tmp_path / "config.json").write_text('{"quantization_config": ')
    refused(tmp_path, "config.json: this is not valid JSON")
    assert_same(gpuload.load(tmp_path, names="stored"), A)


def test_paths_as_people_type_them(tmp_path, monkeypatch):
    write_safetensors(tmp_path / "mes modèles [1]/模型.safetensors", A)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert_same(gpuload.load("~/mes modèles [1]"), A)
    monkeypatch.chdir(tmp_path)
    checkpoint = gpuload.open("mes modèles [1]/")
    monkeypatch.chdir("/")
    assert_same(gpuload.load(checkpoint), A)


@pytest.mark.parametrize(
    "names",
    [
        ["MODEL-00001-OF-00002.SAFETENSORS", "MODEL-00002-OF-00002.SAFETENSORS"],
        ["Model-00001-of-00002.safetensors", "model-00002-OF-00002.Safetensors"],
        ["model_1_of_2.safetensors", "model_2_of_2.safetensors"],
        ["model-00001-of-00002 (1).safetensors", "model-00002-of-00002 (1).safetensors"],
    ],
)
def test_a_set_loads_whole_or_not_at_all_however_it_is_spelt(names, tmp_path):
    write_safetensors(tmp_path / names[0], A)
    refused(tmp_path, "1 of its 2 files are missing")
    write_safetensors(tmp_path / names[1], B)
    assert_same(gpuload.load(tmp_path), A | B)


def test_an_upper_case_split(tmp_path):
    parts = [part.rename(part.with_name(part.name.upper())) for part in write_split(tmp_path)]
    for source in tmp_path, parts[1]:
        assert_same(gpuload.load(source), A | B | C)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["m-1-of-2", "m-2-of-2", "m-3-of-2"], "not one set of 2"),
        (["m-1-of-2", "m-01-of-2", "m-2-of-2"], "not one set of 2"),
        (["m-1-of-0"], "not one set of 0"),
        (["m-1-of-999999"], "over the limit"),
        (["model", "MODEL"], "differ only in their spelling"),
        (["v1", "v1.5"], "several checkpoints"),
        (["layers-0", "layers-1"], "pass them all as a list"),
        (["model-rank-0-part-0", "model-rank-1-part-0"], "several ranks.*merge them"),
        (["model0-mp2", "model1-mp2"], "several ranks.*merge them"),
        (["consolidated.00", "consolidated.01"], "several ranks.*merge them"),
    ],
)
def test_no_file_is_passed_over_in_silence(names, message, tmp_path):
    for name in names:
        write_safetensors(tmp_path / f"{name}.safetensors", A)
    refused(tmp_path, message)


@pytest.mark.parametrize("draft", ["mtp", "dflash", "eagle3", "DSpark"])
def test_a_draft_model_is_not_the_model(draft, tmp_path):
    write_gguf(tmp_path / f"{draft}-M-Q8_0.gguf", OTHER_A)
    refused(tmp_path, "holds no model")
    write_gguf(tmp_path / "Q8_0/M-MTP-Q8_0.gguf", A)
    for variant in None, "Q8_0":
        assert_same(gpuload.load(tmp_path, variant=variant), A)
    assert_same(gpuload.load(tmp_path / f"{draft}-M-Q8_0.gguf"), OTHER_A)


def test_neither_an_adapter_nor_a_near_name_hides_the_model(tmp_path):
    write_gguf(tmp_path / "Q4_0/m-Q4_0.gguf", A)
    write_safetensors(tmp_path / "adapter_model.safetensors", B)
    refused(tmp_path, "several checkpoints")
    write_gguf(tmp_path / "m-Q4_0-draft.gguf", OTHER_A)
    assert_same(gpuload.load(tmp_path, variant="Q4_0"), A)


def test_a_model_with_its_mmproj(tmp_path):
    parts = write_split(tmp_path)
    tower = write_gguf(tmp_path / "mmproj.gguf", {"v.w": A["a"]}, "clip", {"has_vision_encoder": True})
    for files in [parts[0], tower], [tower, *parts]:
        weights = gpuload.load(files, names="stored")
        assert_same(weights, A | B | C | {"v.w": A["a"]})
        assert weights.metadata["general.architecture"] == "test" and weights.metadata["clip.has_vision_encoder"]
    refused([parts[0], tower, shutil.copy(tower, tmp_path / "other.gguf")], "several mmproj")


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


@pytest.mark.parametrize("name", ["config.json", "model_index.json"])
def test_other_json_points_to_the_folder(name, tmp_path):
    refused(write_json(tmp_path / name, {"model_type": "any"}), "name its folder instead$")


def sparse(path):
    with open(path, "wb") as file:
        file.truncate(1 << 40)


ENDLESS_JSON = {
    "pipe": (os.mkfifo, "not a regular file"),
    "device": (lambda path: path.symlink_to("/dev/zero"), "not a regular file"),
    "terabyte": (sparse, "over the limit of 100000000"),
    "values": (lambda path: path.write_text('{"a": [' + "[]," * 9_000_000), "over the limit of 16000000 JSON values"),
    "depth": (lambda path: path.write_text('{"a":' * 600 + "1" + "}" * 600), "nested over the limit"),
    "pointer": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
}


@pytest.mark.parametrize("name", ["config.json", "model.safetensors.index.json"])
@pytest.mark.parametrize("case", ENDLESS_JSON)
def test_json_is_bounded(case, name, tmp_path):
    make, message = ENDLESS_JSON[case]
    write_safetensors(tmp_path / "model.safetensors", A)
    make(tmp_path / name)
    refused(tmp_path, f"{name}: .*{message}")


def test_an_index_of_too_many_files(tmp_path):
    write_json(tmp_path / "model.safetensors.index.json", {"weight_map": {str(n): str(n) for n in range(20_001)}})
    refused(tmp_path, "20001 files, over the limit")
