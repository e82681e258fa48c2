"""What a module adds to `load_state_dict`: pre-hooks, post-hooks, and its own `_load_from_state_dict`.

The loader writes straight into the module's memory. If there are such hooks, the values that it wrote then go through
`load_state_dict` once more, which copies only those that a hook replaces.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

# These packages' hooks only respell keys, add them or gather shards, which matching and filling do in their own way.
_ACCOUNTED_FOR = ("torch.nn.modules.", "torch.distributed.", "transformers.", "gpuload.")


def _is_the_modules_own(hook: Callable[..., Any]) -> bool:
    function = getattr(hook, "hook", hook)  # torch wraps a pre-hook
    return not str(getattr(function, "__module__", "")).startswith(_ACCOUNTED_FOR)


def _modules_with_pre_hooks(module: nn.Module) -> dict[str, nn.Module]:
    """The submodules that may rewrite a state dict before it is copied, by their paths."""
    found = {}
    for path, submodule in module.named_modules():
        hooks = [type(submodule)._load_from_state_dict, *submodule._load_state_dict_pre_hooks.values()]
        if any(map(_is_the_modules_own, hooks)):
            found[path] = submodule
    return found


def _has_post_hooks(module: nn.Module) -> bool:
    return any(any(map(_is_the_modules_own, each._load_state_dict_post_hooks.values())) for each in module.modules())


def find_conflicts(module: nn.Module, unexpected: Collection[str]) -> Iterator[str]:
    """A conflict for each unexpected tensor that a pre-hook may be there for. Hooks see only the module's own keys."""
    if not unexpected:
        return
    prefixes = tuple(f"{path}." if path else "" for path in _modules_with_pre_hooks(module))
    remedy = "leave it out with Checkpoint.select, or call module.load_state_dict(gpuload.load(...))"
    for name in unexpected:
        if name.startswith(prefixes):
            yield f"hook: {name} has no place in the module, but a load_state_dict hook may take it; {remedy}"


def run_hooks(module: nn.Module, loaded_keys: Collection[str], unexpected: Collection[str]) -> None:
    """Run the hooks of a module that has just been filled, if it has any."""
    rewriting = _modules_with_pre_hooks(module)
    if not rewriting and not _has_post_hooks(module):
        return
    state_dict = module.state_dict(keep_vars=True)
    for key in state_dict.keys() - loaded_keys:
        del state_dict[key]
    state_dict.update(dict.fromkeys(unexpected, torch.empty(0)))  # a post-hook is told their names
    held = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))

    def unshare(entries: dict[str, Any], prefix: str, *_: Any) -> None:
        """A hook may have swapped or transposed the module's own tensors, which are about to be overwritten."""
        for key, entry in entries.items():
            if key.startswith(prefix) and isinstance(entry, torch.Tensor) and entry is not held.get(key):
                entries[key] = entry.detach().clone()

    with ExitStack() as stack, torch.no_grad():
        for submodule in rewriting.values():
            stack.enter_context(submodule._register_load_state_dict_pre_hook(unshare))
        module.load_state_dict(state_dict, strict=False)
