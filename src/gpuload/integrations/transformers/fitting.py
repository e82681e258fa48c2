"""An empty transformers model held against a checkpoint: which missing or spare tensors are errors."""

import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch

from gpuload.checkpoint import Checkpoint
from gpuload.errors import CheckpointError, file_error, listing, warn
from gpuload.integrations.transformers import building, gguf_models
from gpuload.layout.roles import parse_name
from gpuload.modules.fit import Fitting, fit
from gpuload.modules.match import Slot
from gpuload.modules.state_dicts import StateDict

# BatchNorm's counter, and the vector with which wav2vec2 masks its input. Models are published without them.
_TRAINING_ONLY = r"\b(num_batches_tracked|masked_spec_embed)$"
_NEW_HEAD = "pass strict=False if these are a new head, which is then untrained"


def fit_empty_model(
    source: Checkpoint | StateDict,
    model_class: Any,
    config: Any,
    dtype: torch.dtype,
    strict: bool = True,
    resize: bool = False,
) -> Fitting:
    """Build the model on meta, and raise if the source does not fit it.

    `strict` is that of `from_pretrained`, and `resize` its `ignore_mismatched_sizes`.
    """
    arguments = {}
    if strict and _lacks_an_optional_pooler(source, model_class):
        arguments["add_pooling_layer"] = False
    model = _build(model_class, config, dtype, arguments)
    if isinstance(source, Checkpoint):
        source = gguf_models.adapted(model, source)
    fitting = fit(model, source, options={}, resize=resize)

    missing = _missing_keys(fitting)
    if strict:
        _check_strictly(fitting, missing)
    else:
        fitting.check()
    where = fitting.source.where
    kind = type(model).__name__
    if missing:
        warn(f"{where} has no values for {listing(missing)}, so these are new; train this {kind} before use")
    if fitting.unexpected:
        warn(f"{where}: {kind} has no use for {listing(fitting.unexpected)}")
    return fitting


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


def _missing_keys(fitting: Fitting) -> list[str]:
    """Those that the checkpoint lacks, and that the model cannot do without."""
    optional = set()
    for slot in fitting.slots:
        if _is_optional(fitting.module, slot):
            optional.update(slot.keys)
    return [key for key in fitting.missing if key not in optional]


def _is_optional(model: Any, slot: Slot) -> bool:
    """Whether transformers computes this tensor, or does without it."""
    is_learned_matrix = slot.tensor.requires_grad and slot.tensor.squeeze().dim() > 1
    if is_learned_matrix:  # some classes list one as optional, meaning that it is tied
        return False
    for pattern in _TRAINING_ONLY, *(model._keys_to_ignore_on_load_missing or ()):
        if any(re.search(pattern, key) for key in slot.keys):
            return True
    return False


def _check_strictly(fitting: Fitting, missing: list[str]) -> None:
    """A spare head or tower is harmless. A spare tensor in the model's own layers shows a wrong configuration."""
    lacking = [key for key in missing if key not in fitting.resized]
    loaded = fitting.loaded_names()
    own_layer_lists = {_layer_list(name) for name in loaded} - {None}
    own_biases = {name.removesuffix("weight") + "bias" for name in loaded if name.endswith(".weight")}
    spare_in_layers = [
        name for name in fitting.unexpected if _layer_list(name) in own_layer_lists or name in own_biases
    ]
    is_new_head = not spare_in_layers and _is_task_head(fitting, lacking)
    fitting.check(lacking, spare_in_layers, advice=_NEW_HEAD if is_new_head else "")


def _layer_list(name: str) -> str | None:
    """The list of layers that a tensor is in: "model.layers" for "model.layers.3.mlp.up_proj.weight"."""
    layer = parse_name(name).layer
    if layer is None:
        return None
    layer_list, _, _ = name.partition(f".{layer}.")
    return layer_list


def _is_task_head(fitting: Fitting, keys: list[str]) -> bool:
    """Whether they are a head that is usually trained anew. A language model's never is."""
    model: Any = fitting.module
    outside_pooler = [key for key in keys if "pooler." not in key]  # it is part of the head, but in the base model
    return not model.can_generate() and fitting.are_in_unloaded_children(outside_pooler)
