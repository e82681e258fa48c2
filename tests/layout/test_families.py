"""Files that llama.cpp's own converter made, against the checkpoints that it made them from."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import gpuload
from files import assert_same, randn, write_gguf
from gpuload.layout.llama_cpp.families import FAMILIES, REFUSED
from gpuload.layout.llama_cpp.towers import TOWERS
from llama_cpp import CASES as CONVERTED_HERE
from llama_cpp import rewritten, stored_values

DATA = Path(__file__).parents[1] / "data/families"
CASES = json.loads((DATA / "cases.json").read_text())
KNOWN = [name for name, case in CASES.items() if case["architecture"] not in REFUSED]
WITH_TOWERS = ["qwen35_vl", "qwen3vl", "qwen25vl", "gemma4_vl", "gemma3_vl", "mistral3_vl", "smolvlm", "qwen3vlmoe"]
QUANTIZED = ["qwen35_wide/Q8_0", "qwen35_kquant/Q4_K_M", "qwen3next/Q8_0", "gemma4_moe/Q8_0", "nemotron_h_moe/Q8_0"]
NOT_IN_A_LONE_GGUF = re.compile(r"vision|visual|multi_modal|connector|patch_merge|pooler|act_fn")
PREFIX = re.compile(r"^(language_model\.|model\.|text_model\.)+")
IDS = torch.arange(5, 29)[None]


@pytest.fixture
def folder(request, name):
    """The most used families are in the project, and the others among the shared files."""
    case = name.partition("/")[0]
    return DATA / case if (DATA / case).exists() else request.getfixturevalue("shared") / "data/families" / case


def original(folder):
    config = json.loads((folder / "hf/config.json").read_text())
    if config.get("text_config", config)["model_type"] not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    auto_class = getattr(transformers, CASES[folder.name]["auto_class"])
    return auto_class.from_pretrained(folder / "hf", dtype=torch.float32).float()


@torch.no_grad()
def output(model, folder):
    case = CASES[folder.name]
    ids = IDS.to(model.device)
    more = {"decoder_input_ids": ids[:, :7]} if "Seq2Seq" in case["auto_class"] else {}
    model = model if case["compare"] == "logits" else model.base_model
    return getattr(model(input_ids=ids, **more), case["compare"]).cpu()


def comparable(weights, name):
    """Without the prefix that a GGUF cannot tell, and in the checkpoint's dtype, which makes the logarithm exact."""
    cut = {
        "gemma3n": ("embed_tokens_per_layer.weight", slice(88)),
        "gemma3_cut_vocab": ("embed_tokens.weight", slice(90)),
        "xlm_roberta": ("embeddings.position_embeddings.weight", slice(-48, None)),
    }
    values = {PREFIX.sub("", key): (t.bfloat16() if "A_log" in key else t).float() for key, t in weights.items()}
    if name in cut:
        key, rows = cut[name]
        values[key] = values[key][rows]
    return values


def test_every_family_and_tower_has_a_case():
    covered = {case["architecture"] for case in CASES.values()} | {case[0] for case in CONVERTED_HERE.values()}
    assert covered == (FAMILIES.keys() | REFUSED.keys()) - {"gptoss", "qwen25vl"}  # Ollama's names for two others
    metadata = [gpuload.open(path, names="stored").metadata for path in DATA.glob("*/mmproj-BF16.gguf")]
    assert {each.get("clip.projector_type") or each["clip.vision.projector_type"] for each in metadata} == set(TOWERS)


@pytest.mark.parametrize("name", KNOWN)
def test_weights_are_the_checkpoints(name, folder):
    saved = load_file(folder / "hf/model.safetensors")
    expected = {key: tensor for key, tensor in saved.items() if not NOT_IN_A_LONE_GGUF.search(key)}
    weights = gpuload.load(folder / "BF16.gguf", "cpu", torch.float32, names="hf", experts="separate")
    actual, expected = comparable(weights, name), comparable(expected, name)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*gguf")
@pytest.mark.parametrize("name", KNOWN)
def test_the_model_gives_the_originals_output(name, folder):
    expected = output(original(folder), folder)
    configs = [None] if FAMILIES[CASES[name]["architecture"]].config else []
    if not configs or re.search("vl|gemma3|roberta|minimax_m3|muse|mistral4", name):  # it differs from the file's own
        configs.append(folder / "hf")
    for config in configs:
        model = gpuload.from_pretrained(folder / "BF16.gguf", config=config, device="cpu", dtype=torch.float32)
        actual = output(model, folder)
        torch.testing.assert_close(actual, expected[..., : actual.shape[-1]], rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_equals_its_decoded_file(name, folder, device, tmp_path):
    path = folder.parent / f"{name}.gguf"
    decoded = rewritten(path, tmp_path / "decoded.gguf")
    expected = gpuload.load(decoded, "cpu")
    assert_same(gpuload.load(path, device, torch.float32), expected)
    packed = gpuload.load(path, device, torch.float32, dequantize=False)
    assert_same(packed, expected)
    stored_in_blocks = {key for key, tensor in gpuload.open(path).items() if tensor.format.startswith("Q")}
    assert {key.split(".", 3)[3] for key in stored_in_blocks - packed.quantized().keys()} == (
        {"linear_attn.out_proj.weight"} if name.startswith("qwen35") else set()
    )
    if device.type == "cpu":
        models = [
            gpuload.from_pretrained(each, device=device, dtype=torch.float32, dequantize=False)
            for each in (path, decoded)
        ]
        torch.testing.assert_close(*(output(model, folder) for model in models), rtol=0, atol=1e-5)


def test_heads_that_share_a_block_are_sharded_on_whole_blocks_or_refused(tmp_path):
    path = DATA / "qwen35_kquant/Q4_K_M.gguf"
    checkpoint = gpuload.open(path).select("*.linear_attn.out_proj.weight")
    (whole,) = gpuload.load(checkpoint, "cpu").values()
    (rows,) = gpuload.load(checkpoint.shard({"*": 0}, rank=1, world_size=2), "cpu").values()
    assert_same(rows, whole.chunk(2)[1])
    with pytest.raises(gpuload.CheckpointError, match="falls inside a Q4_K block"):
        checkpoint.shard({"*": 1}, rank=1, world_size=2)


@pytest.mark.parametrize("name", WITH_TOWERS)
def test_a_model_with_its_mmproj_is_the_whole_model(name, folder):
    files = [folder / "BF16.gguf", folder / "mmproj-BF16.gguf"]
    weights = gpuload.load(files, "cpu", torch.bfloat16, experts="separate")
    assert_same(weights, load_file(folder / "hf/model.safetensors"))
    inputs = load_file(folder / "image_inputs.safetensors")
    model = gpuload.from_pretrained(files[::-1], config=folder / "hf", device="cpu", dtype=torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(model(**inputs).logits, original(folder)(**inputs).logits, rtol=0, atol=2e-5)
    with pytest.raises(gpuload.CheckpointError, match=r"mmproj .* pass config="):
        gpuload.from_pretrained(files)


def test_glms_that_take_images_have_their_rotated_rows_reordered(tmp_path):
    rows = randn(16, 4)
    heads = rows.view(2, 8, 4)
    stored = torch.cat([heads[:, :6:2], heads[:, 1:6:2], heads[:, 6:]], 1).flatten(0, 1)
    settings = {"attention.head_count": 2, "rope.dimension_count": 6, "rope.dimension_sections": [1, 1, 1, 0]}
    path = write_gguf(tmp_path / "m.gguf", {"blk.0.attn_q.weight": stored}, "glm4", settings)
    assert_same(gpuload.load(path, "cpu"), {"model.layers.0.self_attn.q_proj.weight": rows})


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


@pytest.mark.parametrize("spare", ["v.blk.0.attn_q.weight", "cls.output.weight", "blk.2.nextn.novel.weight"])
def test_a_spare_tower_head_or_prediction_layer_is_left_out_by_name(spare, tmp_path):
    source = DATA / "qwen35_wide/BF16.gguf"
    settings = {"block_count": 3, "nextn_predict_layers": 1}
    path = rewritten(source, tmp_path / "m.gguf", {spare: randn(2, 32)}, settings)
    with pytest.warns(UserWarning, match=f"leaving out {spare}"):
        weights = gpuload.load(path, "cpu", names="hf")
    assert_same(weights, gpuload.load(source, "cpu", torch.float32))
