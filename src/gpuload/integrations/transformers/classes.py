"""The class to build: the one that the caller names, transformers' own, or with the caller's leave a repository's."""

import os
from collections.abc import Iterator
from typing import Any

from gpuload.checkpoint import Checkpoint
from gpuload.integrations.transformers import configuration
from gpuload.integrations.transformers.options import Options


def remote_config(checkpoint: Checkpoint, given: Any, name_or_path: str, options: Options) -> Any:
    """`given`, or a configuration that may be of a repository's own class, and whose `name_or_path` has the code."""
    auto = configuration.import_transformers().AutoConfig
    if isinstance(given, str | os.PathLike):
        return auto.from_pretrained(os.path.expanduser(given), trust_remote_code=True, **options.access)
    if given is None and "auto_map" in checkpoint.config:
        return auto.from_pretrained(name_or_path, trust_remote_code=True, **options.hub(name_or_path))
    return given


def resolve(config: Any, asked: Any, options: Options) -> Any:
    """`asked` is a model class, an auto class or None."""
    transformers = configuration.import_transformers()
    remote = getattr(config, "auto_map", {}) if options.trust_remote_code else {}
    if asked is None:
        autos = [name for name in remote if name.startswith("AutoModel") and hasattr(transformers, name)]
        if not autos:
            return configuration.model_class(config)
        named = [name for name in autos if remote[name].rpartition(".")[2] in (config.architectures or ())]
        asked = getattr(transformers, (named or autos)[-1])

    if isinstance(asked, type) and issubclass(asked, transformers.PreTrainedModel):
        return asked
    if not hasattr(asked, "_model_mapping"):
        raise TypeError(f"model_class must be a transformers model class or auto class, not {asked!r}")
    if asked.__name__ in remote:
        return _remote_class(asked, remote[asked.__name__], config.name_or_path, options)
    if type(config) not in asked._model_mapping:
        raise ValueError(f"{asked.__name__} has no model for {type(config).__name__}; pass another model_class")
    from transformers.models.auto.auto_factory import _get_model_class

    return _get_model_class(config, asked._model_mapping)


def _remote_class(auto: Any, reference: str, name_or_path: str, options: Options) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    found: Any = get_class_from_dynamic_module(reference, name_or_path, **options.hub(name_or_path))
    found.register_for_auto_class(auto)  # so that the code is saved with the model
    return add_generation_mixin_to_remote_model(found)


def parts_of(config: Any) -> Iterator[Any]:
    """A configuration, and all that are nested in it."""
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from parts_of(part)


def config_for(model_class: Any, config: Any) -> Any:
    """The part that the class takes, such as a language model's within a larger one's, or else the same fields."""
    wanted = model_class.config_class
    if wanted is None or isinstance(config, wanted) or model_class.is_remote_code():
        return config
    parts = [part for part in parts_of(config) if isinstance(part, wanted)]
    if len(parts) > 1:
        raise ValueError(f"{model_class.__name__} could be several parts of this model; pass that part's config=")
    chosen = parts[0] if parts else wanted.from_dict(config.to_dict() | {"model_type": wanted.model_type})
    chosen.name_or_path = config.name_or_path
    return chosen
