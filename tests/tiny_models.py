"""Tiny modules and transformers models, and their saved forms."""

import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from files import randn, write_safetensors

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


def everything(model):
    """Its state dict, and the buffers that are not saved."""
    return model.state_dict() | dict(model.named_buffers())
