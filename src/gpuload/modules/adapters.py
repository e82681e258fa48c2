"""PEFT adapters. A module holds several by name, and a file holds one without it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

# Settings that change what the same tensors compute.
_SETTINGS = ("peft_type", "lora_alpha", "alpha", "alpha_pattern", "use_rslora", "use_dora")


class Adapter(NamedTuple):
    """A module's active adapter."""

    keys: dict[str, str]  # the module's key for each name that PEFT saves
    config: Any
    is_merged: bool

    def conflicts(self, saved: Mapping[str, Any]) -> Iterator[str]:
        """`saved` is the adapter_config.json beside the weights."""
        if self.is_merged:
            yield "adapter: the module's is merged into its base weights; call unmerge_adapter() first"
        for field in _SETTINGS:
            own = getattr(self.config, field, None)
            if field in saved and (saved[field] or None) != (own or None):
                yield f"adapter: {field} is {saved[field]} in adapter_config.json and {own} in the module"


def active_adapter(module: nn.Module) -> Adapter | None:
    """None unless PEFT has adapted the module, and one adapter is active."""
    peft = sys.modules.get("peft")
    configs = getattr(module, "peft_config", None)
    if peft is None or not configs:
        return None
    active: Any = getattr(module, "active_adapters", list(configs))
    names = active() if callable(active) else active  # a method of a transformers model, and a property of PEFT's
    if len(names) != 1:
        return None
    held = module.state_dict(keep_vars=True)
    keys = {id(tensor): key for key, tensor in held.items()}
    saved = peft.get_peft_model_state_dict(module, held, names[0], save_embedding_layers=False)
    is_merged = any(getattr(layer, "merged_adapters", None) for layer in module.modules())
    by_saved_name = {name: keys[id(tensor)] for name, tensor in saved.items() if id(tensor) in keys}
    return Adapter(by_saved_name, configs[names[0]], is_merged)
