"""transformers holds some models under other names, or in other forms, than it saves them. Its own table says how.

The steps in that table are written for tensors. Here they run on stand-ins, which turn each operation into the lazy
one, so a model that transformers adds needs nothing new.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from gpuload import lazy
from gpuload.layout import experts
from gpuload.lazy import LazyTensor

aten = torch.ops.aten

# The commonest renamings, for a module that only wraps or imitates a transformers model.
_SEGMENTS = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}
_STACKED = re.compile(r"((?:.*\.)?experts)\.(\D[^.]*\.(?:weight|bias))")


class Converted(NamedTuple):
    """A checkpoint's tensors under the names, and in the forms, that a module holds."""

    tensors: dict[str, LazyTensor]
    stored_names: dict[str, str]  # what the checkpoint calls each, for messages
    refused: dict[str, str]  # why a tensor could not be given its form

    def add(self, name: str, tensor: LazyTensor, stored_name: str) -> None:
        """If two come to have one name, the one that was renamed keeps its stored name, and is spare."""
        if name in self.tensors and name == stored_name:
            earlier = self.stored_names.pop(name)
            self.add(earlier, self.tensors.pop(name), earlier)
        elif name in self.tensors:
            name = stored_name
        if name in self.tensors:
            raise lazy.blame(tensor, f"both it and '{self.stored_names[name]}' would fill '{name}'; select one")
        self.tensors[name] = tensor
        self.stored_names[name] = stored_name


def converted(module: nn.Module, stored: Mapping[str, LazyTensor], keys: Collection[str]) -> Converted:
    """`keys` are those of the module's state dict."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return _respelled(_fused(stored, keys), keys)
    result = _by_transformers(module, stored, keys)
    tensors = _fused(result.tensors, keys)  # those for which transformers has no rule, such as a GGUF's
    return Converted(tensors, {name: result.stored_names.get(name, name) for name in tensors}, result.refused)


def _fused(tensors: Mapping[str, LazyTensor], keys: Collection[str]) -> dict[str, LazyTensor]:
    return experts.arranged(dict(tensors), "fused") if experts.layout_of(keys) == "fused" else dict(tensors)


def _respelled(stored: Mapping[str, LazyTensor], keys: Collection[str]) -> Converted:
    result = Converted({}, {}, {})
    for name, tensor in stored.items():
        respelled = ".".join(_SEGMENTS.get(part, part) for part in name.split("."))
        result.add(respelled if respelled in keys and name not in keys else name, tensor, name)
    return result


class _Input(NamedTuple):
    """A stored tensor that one of a rule's patterns matched."""

    name: str
    rule: Any
    pattern: str
    target: str  # the first name that the rule makes of it
    is_stacked: bool  # it stands for all the experts that the pattern would match one by one


def _by_transformers(model: Any, stored: Mapping[str, LazyTensor], keys: Collection[str]) -> Converted:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if not hasattr(rule, "operations")]
    converters = [rule for rule in rules if hasattr(rule, "operations")]

    def has_place(name: str) -> bool:
        return _with_base_prefix(model, name, keys) in keys

    result = Converted({}, {}, {})
    inputs: dict[tuple[Any, str], list[_Input]] = defaultdict(list)  # by rule and first target
    for name in sorted(stored, key=dot_natural_key):  # shards are joined in this order, and some rules keep state
        renamed = name
        for renaming in renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        found = _matching(converters, name, renamed, has_place)
        if name in keys and not has_place(found.target if found else renamed):  # it is in the module's form already
            result.add(name, stored[name], name)
        elif found is None:
            result.add(renamed, stored[name], name)
        else:
            inputs[found.rule, found.target].append(found)

    for (rule, target), group in inputs.items():
        first = group[0].name
        try:
            outputs = _run(rule, group, stored, _with_base_prefix(model, target, keys), model)
        except Exception as error:  # this matters only if the module has a place for the result
            steps = " and ".join(type(step).__name__ for step in rule.operations)
            result.add(target, stored[first], first)
            result.refused[target] = f"transformers applies {steps} to {first}, which gpuload cannot ({error})"
            continue
        start, _, end = target.partition(rule.target_patterns[0])
        for pattern, tensor in outputs.items():
            result.add(target if len(outputs) == 1 else start + pattern + end, tensor, first)
    by_shape = [
        target for rule, target in inputs if any(getattr(step, "check_dims", False) for step in rule.operations)
    ]
    _transpose_squares(result, by_shape, stored)
    return result


def _transpose_squares(result: Converted, names: Sequence[str], stored: Mapping[str, LazyTensor]) -> None:
    """Some rules transpose experts only if their shape is wrong. A square one is stored as the one beside it is."""
    changed = {name for name in names if result.tensors[name].shape != stored[result.stored_names[name]].shape}
    owners = {name.rpartition(".")[0] for name in changed}
    for name in names:
        if name not in changed and name.rpartition(".")[0] in owners:
            result.tensors[name] = lazy.transpose(result.tensors[name])


def _matching(rules: Sequence[Any], name: str, renamed: str, has_place: Callable[[str], bool]) -> _Input | None:
    """The first rule that takes the tensor. Rules know experts by number, and `open` has stacked them."""
    stacked = _STACKED.fullmatch(renamed)
    spellings = [f"{stacked[1]}.0.{stacked[2]}", renamed] if stacked else [renamed]
    for spelling in spellings:
        for rule in rules:
            target, pattern = rule.rename_source_key(spelling)
            if pattern is not None and (not stacked or has_place(target)):
                return _Input(name, rule, pattern, target, spelling != renamed)
    return None


def _with_base_prefix(model: Any, name: str, keys: Collection[str]) -> str:
    """The name with or without `model.` or its like, as the model has it."""
    prefix = f"{model.base_model_prefix}."
    spellings = name, prefix + name, name.removeprefix(prefix)
    return next((spelling for spelling in spellings if spelling in keys), name)


def _run(
    rule: Any, group: Sequence[_Input], stored: Mapping[str, LazyTensor], target: str, model: Any
) -> dict[str, LazyTensor]:
    """The rule's results, by its target patterns."""
    steps = list(rule.operations)
    # Taking thousands of stacked experts apart, only to stack them again, would be slow.
    skips_stacking = type(steps[0]).__name__ == "MergeModulelist" and steps[0].dim == 0 and group[0].is_stacked
    if skips_stacking:
        del steps[0]
    values: dict[str, Any] = defaultdict(list)
    for found in group:
        tensor = stored[found.name]
        members = lazy.unbind(tensor) if found.is_stacked and not skips_stacking else [tensor]
        values[found.pattern] += map(_StandIn, members)
    for step in steps:
        values = step.convert(
            dict(values),
            source_patterns=rule.source_patterns,
            target_patterns=rule.target_patterns,
            full_layer_name=target,
            model=model,
            config=model.config,
        )
    return {pattern: (value[0] if isinstance(value, list) else value).lazy for pattern, value in values.items()}


class _StandIn(torch.Tensor):
    """A lazy tensor that passes for a contiguous torch tensor."""

    lazy: LazyTensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: LazyTensor) -> "_StandIn":
        stand_in = cls._make_wrapper_subclass(cls, tensor.shape, dtype=torch.float32, device=torch.device("meta"))
        stand_in.lazy = tensor
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in _LAZY_OPERATIONS:
            raise NotImplementedError(f"{func} needs the values")
        result = _LAZY_OPERATIONS[func](*tree_map_only(_StandIn, lambda stand_in: stand_in.lazy, args))
        return [_StandIn(part) for part in result] if isinstance(result, list) else _StandIn(result)


def _reshaped(tensor: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    complete = torch.empty(tensor.shape, device="meta").view(shape).shape  # one size may be -1
    return lazy.reshape(tensor, tuple(complete))


def _transposed(tensor: LazyTensor, first: int, second: int) -> LazyTensor:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return lazy.permute(tensor, order)


def _split(tensor: LazyTensor, sizes: Sequence[int], dim: int = 0) -> list[LazyTensor]:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"its shape {list(tensor.shape)} does not split into {list(sizes)}")
    return list(lazy.split(tensor, dim % len(tensor.shape), sizes))


def _split_evenly(tensor: LazyTensor, size: int, dim: int = 0) -> list[LazyTensor]:
    total = tensor.shape[dim]
    return _split(tensor, [min(size, total - start) for start in range(0, total, size)], dim)


def _sliced(tensor: LazyTensor, dim: int = 0, start: int | None = None, stop: int | None = None) -> LazyTensor:
    kept = range(tensor.shape[dim])[start:stop]
    return lazy.narrow(tensor, dim % len(tensor.shape), kept.start, kept.stop)


_LAZY_OPERATIONS: dict[Any, Callable[..., LazyTensor | list[LazyTensor]]] = {
    aten.cat.default: lambda tensors, dim=0: lazy.cat(tensors, dim % len(tensors[0].shape)),
    aten.stack.default: lambda tensors, dim=0: lazy.stack(tensors, dim % (len(tensors[0].shape) + 1)),
    aten.split.Tensor: _split_evenly,
    aten.split_with_sizes.default: _split,
    aten.slice.Tensor: _sliced,
    aten.transpose.int: _transposed,
    aten.view.default: _reshaped,
    aten.alias.default: lambda tensor: tensor,
    aten._to_copy.default: lambda tensor: tensor,  # the module's dtype is applied as it loads
}
