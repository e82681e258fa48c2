"""transformers holds some models under other names, or in other forms, than it saves them. Its own rules say how.

A rule either renames a tensor, or has steps that split, join or transpose tensors. The steps are written for real
tensors. Here they run on proxies for lazy ones, so a model that transformers adds needs nothing new.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from gpuload import lazy
from gpuload.lazy import Lazy
from gpuload.modules.conventions import Conversion

aten = torch.ops.aten

Tensors = Mapping[str, Lazy]

_STACKED_EXPERTS = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<rest>\D[^.]*\.(?:weight|bias))")


class _RuleInput(NamedTuple):
    """A stored tensor that a rule with steps takes.

    Mixtral's stacked "experts.w1.weight" matches the pattern "experts.*.w1.weight" of the rule that makes
    "experts.gate_up_proj".
    """

    name: str
    rule: Any
    pattern: str  # which of the rule's source patterns it matched
    output_name: str  # the first name that the rule makes of it
    is_stacked: bool  # it stands for all the experts that the pattern would match one by one


def convert_tensors(model: Any, stored: Tensors, keys: Collection[str]) -> Conversion:
    """Apply a model's own rules to the stored tensors. `keys` are those of its state dict."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if not hasattr(rule, "operations")]
    rules_with_steps = [rule for rule in rules if hasattr(rule, "operations")]

    result = Conversion()
    groups: dict[tuple[Any, str], list[_RuleInput]] = defaultdict(list)  # those that a rule takes together
    for name in sorted(stored, key=dot_natural_key):  # shards are joined in this order, and some rules keep state
        renamed = name
        for renaming in renamings:
            renamed, _ = renaming.rename_source_key(renamed)
        found = _as_input(name, renamed, rules_with_steps, model, keys)
        new_name = renamed if found is None else found.output_name
        if name in keys and _key_for(new_name, model, keys) is None:  # it is in the module's form already
            result.add(name, stored[name], name)
        elif found is None:
            result.add(renamed, stored[name], name)
        else:
            groups[found.rule, found.output_name].append(found)

    transposed_by_shape = []
    for (rule, output_name), inputs in groups.items():
        _add_outputs(result, inputs, stored, model, keys)
        if any(getattr(step, "check_dims", False) for step in rule.operations):
            transposed_by_shape.append(output_name)
    _transpose_squares(result, transposed_by_shape, stored)
    return result


def _key_for(name: str, model: Any, keys: Collection[str]) -> str | None:
    """The model's key for a name, which may have `model.` or its like added or dropped."""
    prefix = f"{model.base_model_prefix}."
    for spelling in name, prefix + name, name.removeprefix(prefix):
        if spelling in keys:
            return spelling
    return None


def _as_input(name: str, renamed: str, rules: Sequence[Any], model: Any, keys: Collection[str]) -> _RuleInput | None:
    """The stored tensor as an input of the first rule that takes it."""
    spellings = [renamed]
    stacked = _STACKED_EXPERTS.fullmatch(renamed)
    if stacked:  # rules know experts by number, and `open` has stacked them
        spellings.insert(0, f"{stacked['experts']}.0.{stacked['rest']}")
    for spelling in spellings:
        for rule in rules:
            output_name, pattern = rule.rename_source_key(spelling)
            if pattern is None or (stacked and _key_for(output_name, model, keys) is None):
                continue
            return _RuleInput(name, rule, pattern, output_name, is_stacked=spelling != renamed)
    return None


def _add_outputs(
    result: Conversion, inputs: Sequence[_RuleInput], stored: Tensors, model: Any, keys: Collection[str]
) -> None:
    """Run a rule on its inputs. A failure is only noted, since it matters only if the module wants the output."""
    first = inputs[0]
    rule = first.rule
    try:
        outputs = _run_steps(inputs, stored, model, _key_for(first.output_name, model, keys) or first.output_name)
    except Exception as error:  # the steps are transformers' code, and fail in their own ways
        steps = " and ".join(type(step).__name__ for step in rule.operations)
        cause = f"transformers applies {steps} to {first.name}, which gpuload cannot ({error})"
        result.add(first.output_name, stored[first.name], first.name)
        result.errors[first.output_name] = cause
        return

    # Several outputs have names that differ only in which of the rule's target patterns they contain.
    before, _, after = first.output_name.partition(rule.target_patterns[0])
    for pattern, tensor in outputs.items():
        name = first.output_name if len(outputs) == 1 else before + pattern + after
        result.add(name, tensor, first.name)


def _run_steps(inputs: Sequence[_RuleInput], stored: Tensors, model: Any, key: str) -> dict[str, Lazy]:
    """A rule's outputs, by its target patterns. `key` is that of the first."""
    rule = inputs[0].rule
    steps = list(rule.operations)
    # Taking thousands of stacked experts apart, only to stack them again, would be slow.
    starts_by_stacking = type(steps[0]).__name__ == "MergeModulelist" and steps[0].dim == 0
    stays_stacked = starts_by_stacking and inputs[0].is_stacked
    if stays_stacked:
        del steps[0]

    by_pattern: dict[str, Any] = defaultdict(list)
    for each in inputs:
        tensor = stored[each.name]
        members = lazy.unbind(tensor) if each.is_stacked and not stays_stacked else [tensor]
        by_pattern[each.pattern] += [_LazyProxy(member) for member in members]
    for step in steps:
        by_pattern = step.convert(
            dict(by_pattern),
            source_patterns=rule.source_patterns,
            target_patterns=rule.target_patterns,
            full_layer_name=key,
            model=model,
            config=model.config,
        )

    outputs = {}
    for pattern, output in by_pattern.items():
        proxy = output[0] if isinstance(output, list) else output  # some steps leave it in a list of one
        outputs[pattern] = proxy.lazy
    return outputs


def _transpose_squares(result: Conversion, names: Sequence[str], stored: Tensors) -> None:
    """Mend the outputs of rules that transpose experts only if their shape is wrong, which a square one's never is.

    A square one is stored the same way round as the other projection of its layer.
    """
    transposed_layers = set()
    untouched = []
    for name in names:
        layer, _, _ = name.rpartition(".")
        if result.tensors[name].shape == stored[result.stored_names[name]].shape:
            untouched.append((layer, name))
        else:
            transposed_layers.add(layer)
    for layer, name in untouched:
        if layer in transposed_layers:
            result.tensors[name] = lazy.transpose(result.tensors[name])


class _LazyProxy(torch.Tensor):
    """A lazy tensor that passes for a contiguous torch tensor. An operation that needs its values raises."""

    lazy: Lazy
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: Lazy) -> "_LazyProxy":
        proxy = cls._make_wrapper_subclass(cls, tensor.shape, dtype=torch.float32, device=torch.device("meta"))
        proxy.lazy = tensor
        return proxy

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func not in _LAZY_OPERATIONS:
            raise NotImplementedError(f"{func} needs the values")
        lazy_args = tree_map_only(_LazyProxy, lambda proxy: proxy.lazy, args)
        result = _LAZY_OPERATIONS[func](*lazy_args)
        if isinstance(result, list):
            return [_LazyProxy(part) for part in result]
        return _LazyProxy(result)


# These take the arguments of torch's operations, in which a dimension may be negative.


def _cat(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return lazy.cat(tensors, dim % len(tensors[0].shape))


def _stack(tensors: Sequence[Lazy], dim: int = 0) -> Lazy:
    return lazy.stack(tensors, dim % (len(tensors[0].shape) + 1))


def _split(tensor: Lazy, sizes: Sequence[int], dim: int = 0) -> list[Lazy]:
    if sum(sizes) != tensor.shape[dim]:
        raise ValueError(f"its shape {list(tensor.shape)} does not split into {list(sizes)}")
    return list(lazy.split(tensor, dim % len(tensor.shape), sizes))


def _split_evenly(tensor: Lazy, size: int, dim: int = 0) -> list[Lazy]:
    total = tensor.shape[dim]
    sizes = [min(size, total - start) for start in range(0, total, size)]
    return _split(tensor, sizes, dim)


def _slice(tensor: Lazy, dim: int = 0, start: int | None = None, stop: int | None = None) -> Lazy:
    kept = range(tensor.shape[dim])[start:stop]
    return lazy.narrow(tensor, dim % len(tensor.shape), kept.start, kept.stop)


def _transpose(tensor: Lazy, first: int, second: int) -> Lazy:
    order = list(range(len(tensor.shape)))
    order[first], order[second] = order[second], order[first]
    return lazy.permute(tensor, order)


def _view(tensor: Lazy, shape: Sequence[int]) -> Lazy:
    viewed = torch.empty(tensor.shape, device="meta").view(shape)  # torch works out a size of -1
    return lazy.reshape(tensor, tuple(viewed.shape))


def _identity(tensor: Lazy) -> Lazy:
    return tensor


_LAZY_OPERATIONS: dict[Any, Callable[..., Lazy | list[Lazy]]] = {
    aten.cat.default: _cat,
    aten.stack.default: _stack,
    aten.split_with_sizes.default: _split,
    aten.split.Tensor: _split_evenly,
    aten.slice.Tensor: _slice,
    aten.transpose.int: _transpose,
    aten.view.default: _view,
    aten.alias.default: _identity,
    aten._to_copy.default: _identity,  # a cast; the module's dtype is applied as it loads
}
