"""Every model type that transformers has, shrunk and saved, against transformers' own loader."""

import re
import warnings

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

import gpuload
from files import bits
from tiny_models import everything

MOST_PARAMETERS = 40_000_000
# The largest value for each field of a configuration that sizes its model. The first pattern that matches counts.
LIMITS = {
    r"(num|n)_(\w+_)?layers?|\w+coder_layers|depth|num_blocks": 2,
    r"\w*vocab_size\w*": 256,
    r"\w*(per_tok|top_?k|n_group|topk_group)": 1,
    r"\w*heads?|num_query_groups": 2,
    r"\w*experts": 4,
    r"\w*(head_dim|head_size|d_kv|kv_channels|_rank)": 32,
    r"\w*(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|d_model|n_embd|emb_dim)\w*|dim": 64,
    r"\w*(intermediate_size|ffn_dim|d_ff|n_inner|mlp_dim|projection_dim)\w*": 48,
}
LAYERS, VOCABULARY = list(LIMITS)[:2]
# From the boldest. Some classes insist on their layers' pattern, or on their sizes' ratios.
RECIPES = [list(LIMITS), list(LIMITS)[1:], [LAYERS, VOCABULARY, *list(LIMITS)[4::3]], [LAYERS, VOCABULARY], []]
# Tensors that may differ, by model type: a pattern for their names, and why that is right.
EXPLAINED = {
    "chinese_clip": (
        "word_embeddings",
        "transformers zeroes the stored row of the padding token, and gpuload keeps it",
    ),
}
# For the classes whose defaults are incomplete, or whose sizes must agree in ways that LIMITS does not know.
MAMBA = {"mamba_n_heads": 2, "mamba_d_head": 64, "mamba_d_ssm": 128}
OWN_FIELDS = {
    **dict.fromkeys(["bamba", "falcon_h1", "granitemoehybrid"], MAMBA),
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral")},
    **{name: {"prediction_length": 2} for name in ("autoformer", "informer", "time_series_transformer")},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "dbrx": {"attn_config": {"rope_theta": 1e4}, "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 48}},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 1},
    "esm": {"vocab_size": 64, "pad_token_id": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "glm5_next_text": {"index_topk": 16},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 64, "n_groups": 1},
    "nemotron": {"num_key_value_heads": 2},
    "xlnet": {"d_head": 32},
}


def shrunk(fields, patterns):
    """A configuration's fields, and those of its parts, within the limits of these patterns."""
    small = dict(fields)
    for key, value in fields.items():
        pattern = next((pattern for pattern in LIMITS if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, dict):
            small[key] = shrunk(value, patterns)
        elif type(value) is int and pattern in patterns:
            small[key] = min(value, LIMITS[pattern])
        elif type(value) is int and str(key).endswith("token_id") and VOCABULARY in patterns:
            small[key] = value % 200
    layers = fields.get("num_hidden_layers")
    for key, value in fields.items():
        if isinstance(value, list) and len(value) == layers:  # the first layer and the last often differ in kind
            small[key] = value[: small["num_hidden_layers"] - 1] + value[-1:]
    return small


def model_class_of(model_type):
    """The class with the most to it: one that generates, or else the base model."""
    for task in "IMAGE_TEXT_TO_TEXT_", "SEQ_TO_SEQ_CAUSAL_LM_", "CAUSAL_LM_":
        names = getattr(modeling_auto, f"MODEL_FOR_{task}MAPPING_NAMES")
        if model_type in names:
            return getattr(transformers, names[model_type])
    name = modeling_auto.MODEL_MAPPING_NAMES[model_type]
    return getattr(transformers, name if isinstance(name, str) else name[0])


def saved_by_transformers(model_type, folder):
    """A small random model as transformers loads it back from `folder`. None if there is no way to make one."""
    for patterns in RECIPES:
        try:
            model_class = model_class_of(model_type)
            config_class = transformers.CONFIG_MAPPING[model_type]
            config = config_class.from_dict(shrunk(config_class().to_dict(), patterns) | OWN_FIELDS.get(model_type, {}))
            with torch.device("meta"):
                if sum(tensor.numel() for tensor in everything(model_class(config)).values()) > MOST_PARAMETERS:
                    continue
            model = model_class(config)
            for parameter in model.parameters():  # so that no two are alike, even those that start as ones
                if parameter.is_floating_point():
                    parameter.data.uniform_()
            model.save_pretrained(folder)
            return model_class.from_pretrained(folder, use_kernels=False)
        except Exception:  # each class refuses in its own way
            continue
    return None


def differences(model, expected):
    ours, theirs = everything(model), everything(expected)
    names = list(ours.keys() ^ theirs.keys())
    for name in ours.keys() & theirs.keys():
        same_form = (ours[name].shape, ours[name].dtype) == (theirs[name].shape, theirs[name].dtype)
        if not same_form or not torch.equal(bits(ours[name]), bits(theirs[name])):
            names.append(name)
    return sorted(names)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model_type", modeling_auto.MODEL_MAPPING_NAMES | modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
)
def test_a_model_type_loads_as_in_transformers(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # some defaults name a backbone on the Hub
    with warnings.catch_warnings(action="ignore"):
        expected = saved_by_transformers(model_type, tmp_path)
    if expected is None:
        pytest.skip("transformers cannot build, save and load it at a small size")
    try:
        model = gpuload.from_pretrained(tmp_path, device="cpu")
    finally:
        for file in tmp_path.glob("*.safetensors"):  # they would add up to gigabytes
            file.unlink()
    assert type(model) is type(expected)
    explained, _why = EXPLAINED.get(model_type, ("$^", ""))
    assert [name for name in differences(model, expected) if not re.search(explained, name)] == []
    if expected.can_generate():
        assert model.generation_config.to_diff_dict() == expected.generation_config.to_diff_dict()
