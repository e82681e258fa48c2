"""Reconcile a GGUF with transformers' model. The file may hold less than the original, or hold it in another form.

What is particular to one architecture is in its `Family`.
"""

import re
from typing import Any

from gpuload.checkpoint import Checkpoint, gguf_tensors, origin_of, tensors_of, with_tensors
from gpuload.layout import Tensors
from gpuload.layout.llama_cpp.families import family_of
from gpuload.layout.llama_cpp.family import BuiltModel, Family
from gpuload.layout.llama_cpp.towers import has_mmproj
from gpuload.layout.names import rename


def restrict_config(config: Any, checkpoint: Checkpoint, config_classes: Any) -> Any:
    """Return the configuration of as much of the model as the GGUF's files hold.

    Args:
        config: The original model's configuration, or the one built from the GGUF. It may be changed in place.
        checkpoint: An open GGUF, with or without its `mmproj`.
        config_classes: transformers' configuration classes, by model type.
    """
    if config.is_encoder_decoder:
        return config
    family = family_of(checkpoint.metadata)
    _match_embedding(config, gguf_tensors(checkpoint), family)
    if has_mmproj(checkpoint.metadata):
        if hasattr(config, "audio_config"):  # an audio tower is left out
            config.audio_config = None
        return config

    text_config = config.get_text_config()
    # The wrapper can hold only its own language model. Its tower is removed again once the model is built.
    if family.wrapper and text_config.model_type == f"{family.wrapper.model_type}_text":
        return config_classes[family.wrapper.model_type](
            text_config=text_config,
            architectures=[family.wrapper.model_class],
            tie_word_embeddings=text_config.tie_word_embeddings,
        )
    if family.text_only_config:
        return family.text_only_config(text_config, config_classes)
    return text_config


def _match_embedding(config: Any, stored: Tensors, family: Family) -> None:
    text_config = config.get_text_config()
    # The file has a head only if llama.cpp is to use it, so a stored head is never replaced by the embedding.
    says_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, text_config))
    is_tied = says_tied and "output.weight" not in stored
    config.tie_word_embeddings = is_tied
    text_config.tie_word_embeddings = is_tied

    embedding = stored.get("token_embd.weight")
    if family.trims_embedding and embedding is not None and embedding.shape:
        text_config.vocab_size = min(text_config.vocab_size, embedding.shape[0])


def adapt_checkpoint(model: Any, checkpoint: Checkpoint) -> Checkpoint:
    """Give the checkpoint the tensors that this empty model takes, and remove modules that a GGUF never holds."""
    origin = origin_of(checkpoint)
    if origin.kind != "gguf":
        return checkpoint
    tensors = dict(tensors_of(checkpoint))
    family = family_of(checkpoint.metadata)
    if family.model_tensors:
        built = BuiltModel(model.config.get_text_config(), tensors, gguf_tensors(checkpoint), origin.blob)
        tensors |= family.model_tensors(built)
    if family.wrapper and model.config.model_type == family.wrapper.model_type:
        for child in dict(model.model.named_children()).keys() - {"language_model"}:
            setattr(model.model, child, None)
        tensors = rename(tensors, lambda name: re.sub(r"^model\.", "model.language_model.", name))
    return with_tensors(checkpoint, tensors)
