"""Files that the converters of llama.cpp and Ollama made, against the checkpoints that they made them from."""

import re

import pytest
import torch
from safetensors.torch import load_file

import gpuload
from files import assert_same
from gpuload.layout.llama_cpp.families import FAMILIES, REFUSED
from llama_cpp import (
    DATA,
    FAMILY_CASES,
    FOLDERS,
    decoded,
    original,
    quantized,
    require_model_type,
    require_readable,
    rewritten,
    stored_values,
)

KNOWN = [name for name in FOLDERS if FAMILY_CASES[name]["architecture"] not in REFUSED]
# Ollama keeps the image tower in the model's own file. A test of its own holds gpuload to this warning.
IGNORE_OLLAMAS_TOWER = "ignore:.* leaving out v.blk"
QUANTIZED = {
    "qwen35_wide": "Q8_0.gguf",
    "qwen35_kquant": "Q4_K_M.gguf",
    "qwen3next": "Q8_0.gguf",
    "gemma4_moe": "Q8_0.gguf",
    "nemotron_h_moe": "Q8_0.gguf",
}
# The converter cuts or pads one table of these. The rows that the GGUF and the checkpoint share:
SHARED_ROWS = {
    "gemma3n": ("embed_tokens_per_layer.weight", slice(88)),
    "gemma3_cut_vocab": ("embed_tokens.weight", slice(90)),
    "xlm_roberta": ("embeddings.position_embeddings.weight", slice(-48, None)),
}
CONFIG_HAS_MORE = re.compile("vl|gemma3|roberta|minimax_m3|muse|mistral4")  # a tower, or rows that the GGUF lacks
NOT_IN_A_LONE_GGUF = re.compile(r"vision|visual|multi_modal|connector|patch_merge|pooler|act_fn")
PREFIX = re.compile(r"^(language_model\.|model\.|text_model\.)+")


def built(source, **options):
    return gpuload.from_pretrained(source, device="cpu", dtype=torch.float32, **options)


@torch.no_grad()
def output(model, name):
    case = FAMILY_CASES[name]
    inputs = {"input_ids": torch.arange(5, 29)[None]}
    if "Seq2Seq" in case["auto_class"]:
        inputs["decoder_input_ids"] = inputs["input_ids"][:, :7]
    if case["compare"] != "logits":
        model = model.base_model
    return getattr(model(**inputs), case["compare"])


def comparable(weights, name):
    """Without the prefix that a GGUF cannot tell, and in the checkpoint's dtype, which makes the logarithm exact."""
    values = {}
    for key, tensor in weights.items():
        if "A_log" in key:
            tensor = tensor.bfloat16()
        values[PREFIX.sub("", key)] = tensor.float()
    if name in SHARED_ROWS:
        key, rows = SHARED_ROWS[name]
        values[key] = values[key][rows]
    return values


def test_every_family_has_a_case():
    """The README lists `FAMILIES`, as a test of the manual checks."""
    in_files = {}
    for name, folder in FOLDERS.items():
        in_files[name] = gpuload.open(folder / "BF16.gguf", names="stored").metadata["general.architecture"]
    assert in_files == {name: case["architecture"] for name, case in FAMILY_CASES.items()}
    assert set(in_files.values()) == FAMILIES.keys() | REFUSED.keys()
    assert {path.parent.name for path in DATA.glob("*/BF16.gguf")} == FOLDERS.keys()


@pytest.mark.filterwarnings(IGNORE_OLLAMAS_TOWER)
@pytest.mark.parametrize("name", KNOWN)
def test_weights_are_the_checkpoints(name):
    saved = load_file(FOLDERS[name] / "hf/model.safetensors")
    expected = {key: tensor for key, tensor in saved.items() if not NOT_IN_A_LONE_GGUF.search(key)}
    weights = gpuload.load(FOLDERS[name] / "BF16.gguf", "cpu", torch.float32, names="hf", experts="separate")
    torch.testing.assert_close(comparable(weights, name), comparable(expected, name), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*gguf", IGNORE_OLLAMAS_TOWER)
@pytest.mark.parametrize("name", FOLDERS)
def test_the_gguf_and_the_folder_give_the_originals_output(name):
    gguf_file = FOLDERS[name] / "BF16.gguf"
    hf_folder = FOLDERS[name] / "hf"
    expected = output(original(name), name)
    assert_same(output(built(hf_folder), name), expected)

    architecture = FAMILY_CASES[name]["architecture"]
    if architecture in REFUSED:
        with pytest.raises(gpuload.CheckpointError, match=f"'{architecture}' cannot be undone"):
            built(gguf_file, config=hf_folder)
        return
    configs = []
    if FAMILIES[architecture].config:
        configs.append(None)
    if not configs or CONFIG_HAS_MORE.search(name):
        configs.append(hf_folder)
    for config in configs:
        actual = output(built(gguf_file, config=config), name)
        torch.testing.assert_close(actual, expected[..., : actual.shape[-1]], rtol=0, atol=2e-5)


def test_the_tower_in_ollamas_file_is_left_out_with_a_warning():
    with pytest.warns(UserWarning, match=r"leaving out v\.blk\.0"):
        gpuload.open(FOLDERS["ollama_qwen25vl"] / "BF16.gguf", names="hf")


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_equals_its_decoded_file(name, device, tmp_path):
    path = DATA / name / QUANTIZED[name]
    dense_file = rewritten(path, tmp_path / "decoded.gguf")
    expected = gpuload.load(dense_file, "cpu")
    assert_same(gpuload.load(path, device, torch.float32), expected)
    packed = gpuload.load(path, device, torch.float32, dequantize=False)
    assert_same(packed, expected)

    stored_in_blocks = {key for key, tensor in gpuload.open(path).items() if tensor.format.startswith("Q")}
    decoded_anyway = {key.split(".", 3)[3] for key in stored_in_blocks - packed.quantized().keys()}
    assert decoded_anyway == ({"linear_attn.out_proj.weight"} if name.startswith("qwen35") else set())
    if device.type == "cpu":
        require_model_type(DATA / name / "hf")
        actual = output(built(path, dequantize=False), name)
        torch.testing.assert_close(actual, output(built(dense_file), name), rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings(IGNORE_OLLAMAS_TOWER)
@pytest.mark.parametrize("name", [name for name in KNOWN if name != "deepseek_v4"])  # its experts are MXFP4 already
def test_every_family_runs_packed(name, tmp_path):
    source = FOLDERS[name] / "BF16.gguf"
    require_model_type(FOLDERS[name] / "hf")
    config = None
    if not FAMILIES[FAMILY_CASES[name]["architecture"]].config:
        config = FOLDERS[name] / "hf"
        require_readable(config)
    tensors = quantized(stored_values(source))
    packed = built(rewritten(source, tmp_path / "Q8_0.gguf", tensors), config=config, dequantize=False)
    dense = built(rewritten(source, tmp_path / "F32.gguf", decoded(tensors)), config=config)
    assert any(isinstance(parameter, gpuload.QuantTensor) for parameter in packed.parameters())
    assert_same(output(packed, name), output(dense, name))


def test_heads_that_share_a_block_are_sharded_on_whole_blocks_or_refused():
    path = DATA / "qwen35_kquant/Q4_K_M.gguf"
    checkpoint = gpuload.open(path).select("*.linear_attn.out_proj.weight")
    (whole,) = gpuload.load(checkpoint, "cpu").values()
    (rows,) = gpuload.load(checkpoint.shard({"*": 0}, rank=1, world_size=2), "cpu").values()
    assert_same(rows, whole.chunk(2)[1])
    with pytest.raises(gpuload.CheckpointError, match="falls inside a Q4_K block"):
        checkpoint.shard({"*": 1}, rank=1, world_size=2)
