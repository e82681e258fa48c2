"""A model with its `mmproj` file, against the whole checkpoint that both were made from."""

import re

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import assert_same
from gpuload.layout.llama_cpp.towers import TOWERS
from llama_cpp import DATA, FOLDERS, original, rewritten, stored_values

WITH_TOWERS = [name for name, folder in FOLDERS.items() if (folder / "mmproj-BF16.gguf").exists()]


def test_every_tower_has_a_case():
    projectors = set()
    for path in DATA.glob("*/mmproj-BF16.gguf"):
        metadata = gpuload.open(path, names="stored").metadata
        projectors.add(metadata.get("clip.projector_type") or metadata["clip.vision.projector_type"])
    assert projectors == set(TOWERS)


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_a_model_with_its_mmproj_is_the_whole_model(name):
    folder = FOLDERS[name]
    files = [folder / "BF16.gguf", folder / "mmproj-BF16.gguf"]
    weights = gpuload.load(files, "cpu", torch.bfloat16, experts="separate")
    assert_same(weights, load_file(folder / "hf/model.safetensors"))
    inputs = load_file(folder / "image_inputs.safetensors")
    model = gpuload.from_pretrained(files[::-1], config=folder / "hf", device="cpu", dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, original(name)(**inputs).logits, rtol=0, atol=2e-5)
    with pytest.raises(gpuload.CheckpointError, match=r"mmproj .* pass config="):
        gpuload.from_pretrained(files)


def test_older_mmproj_files_swap_up_and_down(tmp_path):
    model, tower = DATA / "gemma3_vl/BF16.gguf", DATA / "gemma3_vl/mmproj-BF16.gguf"
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    swapped = {re.sub("ffn_up|ffn_down", lambda found: other[found[0]], k): t for k, t in stored_values(tower).items()}
    older = rewritten(tower, tmp_path / "mmproj.gguf", swapped)
    assert_same(*(gpuload.load([model, each], "cpu", torch.float32) for each in (older, tower)))


def test_an_unknown_projector_is_refused_by_name(tmp_path):
    tower = rewritten(DATA / "gemma3_vl/mmproj-BF16.gguf", tmp_path / "mmproj.gguf", settings={"projector_type": "ldp"})
    with pytest.raises(gpuload.CheckpointError, match="projector 'ldp'"):
        gpuload.open([DATA / "gemma3_vl/BF16.gguf", tower], names="hf")
