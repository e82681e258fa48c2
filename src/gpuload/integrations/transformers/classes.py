"""The class to build: the one that the caller names, transformers' own, or with the caller's leave a repository's."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from gpuload.checkpoint import Checkpoint
from gpuload.integrations.transformers.configuration import import_transformers, nested_configs, path_or_hub_id
from gpuload.integrations.transformers.options import PretrainedOptions

_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def remote_config(checkpoint: Checkpoint | None, given: Any, name_or_path: str, options: PretrainedOptions) -> Any:
    """The caller's `config`, loaded by a repository's own class if it needs one. Its `name_or_path` has that code."""
    auto = import_transformers().AutoConfig
    if isinstance(given, str | os.PathLike):
        return auto.from_pretrained(path_or_hub_id(given), trust_remote_code=True, **options.access)
    if given is None and checkpoint is not None and "auto_map" in checkpoint.config:
        return auto.from_pretrained(name_or_path, trust_remote_code=True, **options.access_to_source(name_or_path))
    return given


def choose_class(config: Any, asked: Any, options: PretrainedOptions) -> Any:
    """The model class to build. `asked` is a model class, an auto class or None."""
    # `auto_map` names a class in the repository's code for each auto class: {"AutoModel": "modeling.MyModel"}.
    auto_map = getattr(config, "auto_map", {}) if options.trust_remote_code else {}
    if asked is None:
        asked = _default_auto_class(config, auto_map)
    if asked is None:
        return default_class(config)

    if isinstance(asked, type) and issubclass(asked, import_transformers().PreTrainedModel):
        return asked
    if not hasattr(asked, "_model_mapping"):
        raise TypeError(f"model_class must be a transformers model class or auto class, not {asked!r}")
    if asked.__name__ in auto_map:
        return _remote_class(asked, auto_map[asked.__name__], config.name_or_path, options)
    if type(config) not in asked._model_mapping:
        raise ValueError(f"{asked.__name__} has no model for {type(config).__name__}; pass another model_class")
    from transformers.models.auto.auto_factory import _get_model_class

    return _get_model_class(config, asked._model_mapping)


def default_class(config: Any) -> Any:
    """Among transformers' classes: the one that the configuration names, else a language model, else a base model."""
    transformers = import_transformers()
    if config.architectures:
        published = str(config.architectures[0])
        named = getattr(transformers, published, None)
        if getattr(named, "config_class", None) is type(config):
            return named
        counterpart = _counterpart(published, _auto_class_names(config))
        if counterpart:
            return getattr(transformers, counterpart)
    for mapping in transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING:
        if type(config) in mapping:
            return mapping[type(config)]
    raise ValueError(f"transformers has no default model for {type(config).__name__}; pass model_class")


def _auto_class_names(config: Any) -> list[str]:
    """The classes that transformers' auto classes build from this configuration, for whichever task."""
    from transformers.models.auto import modeling_auto

    names: list[str] = []
    for table_name, table in vars(modeling_auto).items():
        if table_name.startswith("MODEL_") and table_name.endswith("MAPPING_NAMES"):
            entry = table.get(config.model_type, ())
            names += [entry] if isinstance(entry, str) else entry
    return names


def _counterpart(published: str, names: Sequence[str]) -> str | None:
    """Which of `names` is for the same task as a class that was published before transformers had the model."""
    _, has_task, task = published.rpartition("For")
    endings = [f"For{task}"] if has_task else []
    if published.endswith(_GENERATING):
        endings += _GENERATING
    elif not has_task and published.endswith("Model") and published in names:
        return published
    for ending in endings:
        for name in names:
            if name.endswith(ending):
                return name
    return None


def _default_auto_class(config: Any, auto_map: Mapping[str, str]) -> Any:
    """The auto class that leads to the repository's own model, or None if it has none."""
    transformers = import_transformers()
    names = [name for name in auto_map if name.startswith("AutoModel") and hasattr(transformers, name)]
    if not names:
        return None
    architectures = config.architectures or ()
    for name in reversed(names):  # repositories list the base model first, and those with a head after it
        _, _, class_name = auto_map[name].rpartition(".")
        if class_name in architectures:
            return getattr(transformers, name)
    return getattr(transformers, names[-1])


def _remote_class(auto: Any, reference: str, name_or_path: str, options: PretrainedOptions) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    found: Any = get_class_from_dynamic_module(reference, name_or_path, **options.access_to_source(name_or_path))
    found.register_for_auto_class(auto)  # so that the code is saved with the model
    return add_generation_mixin_to_remote_model(found)


def config_for(model_class: Any, config: Any) -> Any:
    """The configuration as the class takes it.

    That is a nested one, such as a language model's within a larger model's, or else the same fields in its own class.
    """
    wanted = model_class.config_class
    if wanted is None or isinstance(config, wanted) or model_class.is_remote_code():
        return config
    parts = [part for part in nested_configs(config) if isinstance(part, wanted)]
    if len(parts) > 1:
        raise ValueError(f"{model_class.__name__} could be several parts of this model; pass that part's config=")
    if not parts and model_class.__name__ in _auto_class_names(config):
        return config  # as EXAONE's for a Llama. Its model type says how the checkpoint's names differ.
    chosen = parts[0] if parts else wanted.from_dict(config.to_dict() | {"model_type": wanted.model_type})
    chosen.name_or_path = config.name_or_path
    return chosen
