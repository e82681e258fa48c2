"""Which files of a folder are the checkpoint."""

import pytest
import torch

import gpuload
from files import assert_same, randn, write_gguf, write_json, write_safetensors, write_shards
from readers.folders import OTHER_A, A, B, C, refused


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
    "name",
    [
        "diffusion_pytorch_model.safetensors",
        "adapter_model.safetensors",
        "MODEL.SAFETENSORS",
        "sha256-0a1b",
        "model0-mp1.safetensors",
        "model-rank-0-part-0.safetensors",
    ],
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


def test_cat_parts_and_pickles_are_explained(tmp_path):
    write_gguf(tmp_path / "a/m.gguf.part1of2", A)
    refused(tmp_path / "a", "cat NAME")
    refused(tmp_path / "a/m.gguf.part1of2", "cat NAME")
    (tmp_path / "b").mkdir()
    refused(tmp_path / "b", "no safetensors or GGUF files")
    torch.save(A, tmp_path / "b/pytorch_model.bin")
    refused(tmp_path / "b", "only pickles.*pytorch_model.bin")
    refused(tmp_path / "b/pytorch_model.bin", "never unpickles")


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
        (["model-rank-1-part-0"], "several ranks.*merge them"),
        (["model0-mp8"], "several ranks.*merge them"),
        (["lora-rank16", "lora-rank32"], "several checkpoints.*name its file"),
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


@pytest.mark.parametrize("named", ["tuned.safetensors", "tuned.safetensors.index.json"])
def test_the_weights_that_the_configuration_names(named, tmp_path):
    tuned = {"a": randn(2), "b": randn(3)}
    write_safetensors(tmp_path / "model.safetensors", {"old": randn(1)}, {"transformers_weights": named})
    write_safetensors(tmp_path / "model.fp16.safetensors", {"half": randn(1)})
    with pytest.raises(gpuload.CheckpointError, match=f"transformers_weights .* '{named}'"):
        gpuload.open(tmp_path)
    if named.endswith(".json"):
        write_shards(tmp_path, [{"a": tuned["a"]}, {"b": tuned["b"]}], named, "tuned-{}-of-{}.safetensors")
    else:
        write_safetensors(tmp_path / named, tuned)
    assert sorted(gpuload.open(tmp_path)) == ["a", "b"]
    assert list(gpuload.open(tmp_path, variant="fp16")) == ["half"]
