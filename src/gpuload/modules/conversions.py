"""transformers holds some models under other names, or in other forms, than it saves them. Its own rules say how.

A rule either renames a tensor, or has steps that split, join or transpose tensors. The steps are written for real
tensors. Here they run on stand-ins, so a model that transformers adds needs nothing new.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn

from gpuload import lazy
from gpuload.layout import experts
from gpuload.lazy import Lazy
from gpuload.modules.stand_ins import StandIn

Tensors = Mapping[str, Lazy]

# The commonest renamings, for a module that only wraps or imitates a transformers model.
_RENAMED_SEGMENTS = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}
_STACKED_EXPERTS = re.compile(r"(?P<experts>(?:.*\.)?experts)\.(?P<rest>\D[^.]*\.(?:weight|bias))")


@dataclass
class Converted:
    """A checkpoint's tensors under the names, and in the forms, that a module holds."""

    tensors: dict[str, Lazy] = field(default_factory=dict)
    stored_names: dict[str, str] = field(default_factory=dict)  # what the checkpoint calls each, for messages
    refused: dict[str, str] = field(default_factory=dict)  # why a tensor could not be given its form

    def add(self, name: str, tensor: Lazy, stored_name: str) -> None:
        """If two tensors come to have one name, the one that was renamed keeps its stored name, and so is spare."""
        if name in self.tensors:
            if name == stored_name:
                self._undo_renaming(name)
            else:
                name = stored_name
        if name in self.tensors:
            raise lazy.tensor_error(tensor, f"both it and '{self.stored_names[name]}' would fill '{name}'; select one")
        self.tensors[name] = tensor
        self.stored_names[name] = stored_name

    def _undo_renaming(self, name: str) -> None:
        stored_name = self.stored_names.pop(name)
        self.add(stored_name, self.tensors.pop(name), stored_name)


def converted(module: nn.Module, stored: Tensors, keys: Collection[str]) -> Converted:
    """The stored tensors as this module holds them. `keys` are those of its state dict."""
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(module, transformers.PreTrainedModel):
        return _with_common_renamings(_fused_if_needed(stored, keys), keys)

    result = _by_transformers(module, stored, keys)
    tensors = _fused_if_needed(result.tensors, keys)  # experts for which transformers has no rule, such as a GGUF's
    stored_names = {name: result.stored_names.get(name, name) for name in tensors}
    return Converted(tensors, stored_names, result.refused)


def _fused_if_needed(tensors: Tensors, keys: Collection[str]) -> dict[str, Lazy]:
    if experts.layout_of(keys) == "fused":
        return experts.arranged(dict(tensors), "fused")
    return dict(tensors)


def _with_common_renamings(stored: Tensors, keys: Collection[str]) -> Converted:
    result = Converted()
    for name, tensor in stored.items():
        renamed = ".".join(_RENAMED_SEGMENTS.get(segment, segment) for segment in name.split("."))
        needs_renaming = renamed in keys and name not in keys
        result.add(renamed if needs_renaming else name, tensor, name)
    return result


class _Input(NamedTuple):
    """A stored tensor that a rule with steps takes."""

    name: str
    rule: Any
    pattern: str  # which of the rule's source patterns it matched
    output_name: str  # the first name that the rule makes of it
    is_stacked: bool  # it stands for all the experts that the pattern would match one by one


def _by_transformers(model: Any, stored: Tensors, keys: Collection[str]) -> Converted:
    """Apply the model's own rules."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import dot_natural_key

    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if not hasattr(rule, "operations")]
    rules_with_steps = [rule for rule in rules if hasattr(rule, "operations")]

    result = Converted()
    groups: dict[tuple[Any, str], list[_Input]] = defaultdict(list)  # those that a rule takes together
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


def _as_input(name: str, renamed: str, rules: Sequence[Any], model: Any, keys: Collection[str]) -> _Input | None:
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
            return _Input(name, rule, pattern, output_name, is_stacked=spelling != renamed)
    return None


def _add_outputs(
    result: Converted, inputs: Sequence[_Input], stored: Tensors, model: Any, keys: Collection[str]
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
        result.refused[first.output_name] = cause
        return

    # Several outputs have names that differ only in which of the rule's target patterns they contain.
    before, _, after = first.output_name.partition(rule.target_patterns[0])
    for pattern, tensor in outputs.items():
        name = first.output_name if len(outputs) == 1 else before + pattern + after
        result.add(name, tensor, first.name)


def _run_steps(inputs: Sequence[_Input], stored: Tensors, model: Any, key: str) -> dict[str, Lazy]:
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
        by_pattern[each.pattern] += [StandIn(member) for member in members]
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
        stand_in = output[0] if isinstance(output, list) else output  # some steps leave it in a list of one
        outputs[pattern] = stand_in.lazy
    return outputs


def _transpose_squares(result: Converted, names: Sequence[str], stored: Tensors) -> None:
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
