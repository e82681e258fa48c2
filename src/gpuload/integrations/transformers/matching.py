"""Match a checkpoint to an empty transformers model, and decide which missing or unexpected tensors are errors."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch

from gpuload.checkpoint import Checkpoint, origin_of, tensors_of, with_tensors
from gpuload.errors import CheckpointError, file_error, listing, warn
from gpuload.integrations.transformers import building, gguf_models
from gpuload.integrations.transformers.conventions import conventions_of
from gpuload.layout.roles import parse_name
from gpuload.modules import state_dicts
from gpuload.modules.match import Match, match_source
from gpuload.modules.opening import OpenSource
from gpuload.modules.slots import Slot
from gpuload.modules.state_dicts import StateDict
from gpuload.weight_map import source_of
from gpuload.weights import load

# BatchNorm's counter, and the vector with which wav2vec2 masks its input. Models are published without them.
_TRAINING_ONLY = r"\b(num_batches_tracked|masked_spec_embed)$"
_NEW_HEAD = "pass strict=False if these are a new head, which is then untrained"


def match_empty_model(
    source: Checkpoint | StateDict,
    model_class: Any,
    config: Any,
    dtype: torch.dtype,
    strict: bool = True,
    resize: bool = False,
) -> Match:
    """Build the model on meta, and raise if the source does not fit it.

    `strict` is that of `from_pretrained`, and `resize` its `ignore_mismatched_sizes`.
    """
    arguments = {}
    if strict and _lacks_an_optional_pooler(source, model_class):
        arguments["add_pooling_layer"] = False
    model = _build(model_class, config, dtype, arguments)
    match = match_model(model, source, resize)

    missing = _missing_keys(match)
    if strict:
        _check_strictly(match, missing)
    else:
        match.check()
    where = match.source.where
    kind = type(model).__name__
    if missing:
        warn(f"{where} has no values for {listing(missing)}, so these are new; train this {kind} before use")
    if match.unexpected:
        warn(f"{where}: {kind} has no use for {listing(match.unexpected)}")
    return match


def match_model(model: Any, source: Checkpoint | StateDict, resize: bool = False) -> Match:
    """Match a source to a model that `building.build` has made. For a GGUF, the model may lose its towers."""
    adapted = (
        gguf_models.adapt_checkpoint(model, source) if isinstance(source, Checkpoint) else _adapt_weights(model, source)
    )
    return match_source(model, conventions_of(model), adapted, options={}, resize=resize)


def _adapt_weights(model: Any, weights: StateDict) -> StateDict | OpenSource:
    """Weights that were loaded from a GGUF need the same changes as the file's own tensors."""
    checkpoint = source_of(weights)
    if checkpoint is None or origin_of(checkpoint).kind != "gguf":
        return weights
    tensors = dict(
        tensors_of(gguf_models.adapt_checkpoint(model, with_tensors(checkpoint, state_dicts.describe(weights))))
    )
    # The few values that a GGUF keeps as metadata are not among the weights.
    in_file = {name: tensor for name, tensor in tensors.items() if not state_dicts.is_in_state_dict(tensor)}
    added: StateDict = load(with_tensors(checkpoint, in_file), "cpu", progress=False) if in_file else {}
    return OpenSource(state_dicts.NAME, tensors | state_dicts.describe(added), {**weights, **added})


def _build(model_class: Any, config: Any, dtype: torch.dtype, arguments: dict[str, Any]) -> Any:
    try:
        return building.build(model_class, config, dtype, **arguments)
    except (CheckpointError, ImportError, OSError, MemoryError):
        raise
    except Exception as error:  # each constructor fails on a bad field in its own way
        where = f"the configuration of {config.name_or_path or config.model_type}"
        cause = f"transformers cannot build {model_class.__name__} from it ({type(error).__name__}: {error})"
        raise file_error(where, f"{cause}; correct that field, or override it with a keyword") from None


def _lacks_an_optional_pooler(names: Iterable[str], model_class: Any) -> bool:
    """BERT and its kin can be built without their pooler, and are often stored without it."""
    is_optional = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    return is_optional and not any("pooler." in name for name in names)


def _missing_keys(match: Match) -> list[str]:
    """The keys that the checkpoint lacks, and that the model cannot do without."""
    optional = set()
    for slot in match.slots:
        if _is_optional(match.module, slot):
            optional.update(slot.keys)
    return [key for key in match.missing if key not in optional]


def _is_optional(model: Any, slot: Slot) -> bool:
    """Whether transformers computes this tensor, or does without it."""
    is_learned_matrix = slot.tensor.requires_grad and slot.tensor.squeeze().dim() > 1
    if is_learned_matrix:  # some classes list one as optional, meaning that it is tied
        return False
    for pattern in _TRAINING_ONLY, *(model._keys_to_ignore_on_load_missing or ()):
        if any(re.search(pattern, key) for key in slot.keys):
            return True
    return False


def _check_strictly(match: Match, missing: list[str]) -> None:
    """An unexpected head or tower is harmless, but a tensor in the model's own layers shows a wrong configuration."""
    lacking = [key for key in missing if key not in match.resized]
    loaded = match.loaded_names()
    own_layer_lists = {_layer_list(name) for name in loaded} - {None}
    own_biases = {name.removesuffix("weight") + "bias" for name in loaded if name.endswith(".weight")}
    in_own_layers = [name for name in match.unexpected if _layer_list(name) in own_layer_lists or name in own_biases]
    is_new_head = not in_own_layers and _is_task_head(match, lacking)
    match.check(lacking, in_own_layers, advice=_NEW_HEAD if is_new_head else "")


def _layer_list(name: str) -> str | None:
    """The list of layers that a tensor is in: "model.layers" for "model.layers.3.mlp.up_proj.weight"."""
    layer = parse_name(name).layer
    if layer is None:
        return None
    layer_list, _, _ = name.partition(f".{layer}.")
    return layer_list


def _is_task_head(match: Match, keys: list[str]) -> bool:
    """Whether the keys are a head that is usually trained anew. A language model's never is."""
    model: Any = match.module
    outside_pooler = [key for key in keys if "pooler." not in key]  # it is part of the head, but in the base model
    return not model.can_generate() and match.are_in_unloaded_children(outside_pooler)
