"""Tiny modules and transformers models, and their saved forms."""

import json

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from files import randn, write_json, write_safetensors

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
WAV2VEC = SMALL | {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [2]}


def network():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3), nn.Linear(4, 5))


def saved_network(folder):
    """A file of random values for `network`, and those values."""
    tensors = {}
    for seed, (name, tensor) in enumerate(network().state_dict().items()):
        tensors[name] = (randn(*tensor.shape, seed=seed) * 9).to(tensor.dtype)
    return write_safetensors(folder / "m.safetensors", tensors), tensors


def saved_model(folder, model_type, auto=transformers.AutoModelForCausalLM, **fields):
    """Save a random model whose configuration has these fields."""
    torch.manual_seed(0)
    auto.from_config(transformers.AutoConfig.for_model(model_type, **fields)).save_pretrained(folder)
    return folder


def edit_weights(folder, change):
    """Replace a saved model's tensors with what `change` makes of them."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    write_safetensors(folder / "model.safetensors", change(tensors))
    return folder


def edit_config(folder, **fields):
    """Change fields of a saved model's config.json."""
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | fields)
    return folder


def everything(model):
    """Its state dict, and the buffers that are not saved."""
    return model.state_dict() | dict(model.named_buffers())


def saved_router(folder):
    """A DeepSeek V3, whose router has a bias that bfloat16 would round to one value."""
    attention = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
    sizes = SMALL | {"num_key_value_heads": 2, "moe_intermediate_size": 8, "first_k_dense_replace": 1}
    saved_model(folder, "deepseek_v3", **sizes, **attention, **experts)
    bias = {"model.layers.1.mlp.gate.e_score_correction_bias": 7 + randn(4) / 999}
    return edit_weights(folder, lambda tensors: tensors | bias)
