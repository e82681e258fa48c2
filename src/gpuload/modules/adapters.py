"""PEFT adapters. A module can hold several, each with its name in its keys. A file holds one, without that name."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

# Settings that change what the same tensors compute.
_SETTINGS = (
    "peft_type",
    "lora_alpha",
    "alpha",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "alora_invocation_tokens",
    "trainable_token_indices",
    "scaling",
    "random_loc_seed",
)
# Values of `init_lora_weights` that change the base weights too. PiSSA's may have a suffix, such as `_niter_4`.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(NamedTuple):
    """A module's active adapter."""

    keys: dict[str, str]  # the module's key for each name that PEFT saves
    config: Any
    is_merged: bool

    def conflicts(self, saved: Mapping[str, Any]) -> Iterator[str]:
        """Why a file's adapter would not compute here what it did there. `saved` is its adapter_config.json."""
        if self.is_merged:
            yield "adapter: the module's is merged into its base weights; call unmerge_adapter() first"
        for field, theirs in saved.items():
            ours = getattr(self.config, field, None)
            if _effect(field, theirs) != _effect(field, ours):
                yield f"adapter: {field} is {theirs} in adapter_config.json and {ours} in the module"


def _effect(field: str, value: Any) -> Any:
    """A setting's value, or None if that has no effect on what the adapter computes."""
    if field == "init_lora_weights":
        method = str(value).lower()
        return method if method.startswith(_CHANGES_THE_BASE) else None
    if field in _SETTINGS:
        return value or None  # False, 0 and {} all mean that it is not set
    return None


def active_adapter(module: nn.Module) -> Adapter | None:
    """None unless PEFT has adapted the module, and one adapter is active."""
    peft = sys.modules.get("peft")
    configs = getattr(module, "peft_config", None)
    if peft is None or not configs:
        return None
    active: Any = getattr(module, "active_adapters", list(configs))
    if callable(active):  # a method of a transformers model, and a property of PEFT's
        active = active()
    if len(active) != 1:
        return None
    (adapter_name,) = active

    state_dict = module.state_dict(keep_vars=True)
    keys_by_identity = {id(tensor): key for key, tensor in state_dict.items()}
    saved = peft.get_peft_model_state_dict(module, state_dict, adapter_name, save_embedding_layers=False)
    keys = {name: keys_by_identity[id(tensor)] for name, tensor in saved.items() if id(tensor) in keys_by_identity}
    is_merged = any(getattr(layer, "merged_adapters", None) for layer in module.modules())
    return Adapter(keys, configs[adapter_name], is_merged)
