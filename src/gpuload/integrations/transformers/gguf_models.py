"""A GGUF holds less than the original model, or holds it in another form.

`held_part` fits the configuration to the file, and `adapted` then fits the file's tensors to the model that is built.
"""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.checkpoint import Checkpoint, gguf_tensors, origin_of, tensors_of, with_tensors
from gpuload.errors import file_error
from gpuload.formats import DENSE
from gpuload.integrations.transformers.gguf_config import declared_fields
from gpuload.layout.llama_cpp.families.dense import XIELU_PARAMETERS
from gpuload.layout.llama_cpp.layers import Tensors
from gpuload.layout.llama_cpp.towers import has_mmproj
from gpuload.lazy import Lazy


class _WholeModel(NamedTuple):
    model_type: str
    model_class: str


# transformers gives Qwen-VL's language models no head of their own. For text, these compute the same.
_PLAIN_QWENS = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
# transformers can build or read these language models only within a model that has a tower too.
_WHOLE_MODELS = {
    "muse_glimmer_text": _WholeModel("muse_glimmer", "MuseGlimmerForConditionalGeneration"),
    "minimax_m3_vl_text": _WholeModel("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration"),
    "glm5_next_text": _WholeModel("glm5_next", "Glm5NextForConditionalGeneration"),
}
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")

# Two of the GGUF format's types of metadata.
_F32_TYPE = 6
_ARRAY_TYPE = 9


def has_tower(checkpoint: Checkpoint) -> bool:
    """Whether an `mmproj` file was opened with the model."""
    return has_mmproj(checkpoint.metadata)


def held_part(config: Any, checkpoint: Checkpoint, config_classes: Any) -> Any:
    """The configuration of as much of the model as the files hold.

    Args:
        config: That of the original model, or the one built from the GGUF. It may be changed in place.
        checkpoint: An open GGUF, with or without its `mmproj`.
        config_classes: transformers' configuration classes, by model type.
    """
    if config.is_encoder_decoder:
        return config
    _fit_embedding(config, gguf_tensors(checkpoint))
    if not has_tower(checkpoint):
        return _language_model_alone(config.get_text_config(), config_classes)
    if hasattr(config, "audio_config"):  # an audio tower is left out
        config.audio_config = None
    return config


def _fit_embedding(config: Any, stored: Tensors) -> None:
    text_config = config.get_text_config()
    # The file has a head only if llama.cpp is to use it, so a stored head is never replaced by the embedding.
    says_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, text_config))
    is_tied = says_tied and "output.weight" not in stored
    config.tie_word_embeddings = is_tied
    text_config.tie_word_embeddings = is_tied

    # The converter cuts Gemma's embedding to the length of the tokenizer.
    embedding = stored.get("token_embd.weight")
    if text_config.model_type.startswith("gemma") and embedding is not None and embedding.shape:
        text_config.vocab_size = min(text_config.vocab_size, embedding.shape[0])


def _language_model_alone(config: Any, config_classes: Any) -> Any:
    """A configuration from which transformers builds this language model, head included."""
    model_type = config.model_type
    if model_type in _PLAIN_QWENS:
        # For text, the three kinds of position in Qwen-VL's RoPE are all the same one.
        rope = {key: value for key, value in config.rope_parameters.items() if not key.startswith(("mrope", "type"))}
        plain_class = config_classes[_PLAIN_QWENS[model_type]]
        return _in_class(plain_class, config, rope_parameters=rope, architectures=None, norm_topk_prob=True)
    if model_type in _ROBERTAS:
        # RoBERTa skips its first position rows. The converter cuts them off, and what is left computes as BERT.
        positions = config.max_position_embeddings - (config.pad_token_id + 1)
        return _in_class(config_classes["bert"], config, architectures=["BertModel"], max_position_embeddings=positions)
    if model_type in _WHOLE_MODELS:  # `adapted` removes the tower again
        whole = _WHOLE_MODELS[model_type]
        return config_classes[whole.model_type](
            text_config=config, architectures=[whole.model_class], tie_word_embeddings=config.tie_word_embeddings
        )
    if model_type == "mistral4":  # the auto classes do not know it
        config.architectures = ["Mistral4ForCausalLM"]
    return config


def _in_class(config_class: Any, config: Any, **changes: Any) -> Any:
    """The configuration, with some changes, as one of another class. Fields that this class lacks are dropped."""
    fields = {}
    for name in declared_fields(config_class) | {"head_dim"}:
        if name in changes:
            fields[name] = changes[name]
        elif hasattr(config, name):
            fields[name] = getattr(config, name)
    return config_class(**fields)


def adapted(model: Any, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as this empty model takes it. Modules that a GGUF never holds are removed from the model."""
    if origin_of(checkpoint).kind != "gguf":
        return checkpoint
    tensors = dict(tensors_of(checkpoint))
    text_config = model.config.get_text_config()
    adapter = _ADAPTERS.get(str(checkpoint.metadata.get("general.architecture")))
    if adapter is not None:
        tensors |= adapter(checkpoint, text_config)
    if text_config.model_type in _WHOLE_MODELS and text_config is not model.config:
        _remove_towers(model.model)
        tensors = {_in_whole_model(name): tensor for name, tensor in tensors.items()}
    return with_tensors(checkpoint, tensors)


def _remove_towers(base_model: Any) -> None:
    for name in dict(base_model.named_children()):
        if name != "language_model":
            setattr(base_model, name, None)


def _in_whole_model(name: str) -> str:
    if name.startswith("model."):
        return "model.language_model." + name.removeprefix("model.")
    return name


def _qwen3_vl_experts(checkpoint: Checkpoint, config: Any) -> Tensors:
    """Qwen3-VL's checkpoint has experts as [experts, in, out], and plain Qwen3 takes them the other way."""
    if config.model_type != "qwen3_moe":
        return {}
    return {name: lazy.transpose(tensor) for name, tensor in tensors_of(checkpoint).items() if ".experts." in name}


def _gemma3n_embedding(checkpoint: Checkpoint, config: Any) -> Tensors:
    """The converter pads the per-layer embedding with rows of zeros."""
    rows = config.vocab_size_per_layer_input
    trimmed = {}
    for name, tensor in tensors_of(checkpoint).items():
        if name.endswith("embed_tokens_per_layer.weight") and tensor.shape and tensor.shape[0] > rows:
            trimmed[name] = lazy.narrow(tensor, 0, 0, rows)
    return trimmed


def _apertus_activations(checkpoint: Checkpoint, config: Any) -> Tensors:
    """Apertus's activation has learned parameters, which llama.cpp keeps as metadata."""
    tensors = {}
    for parameter in XIELU_PARAMETERS:
        by_layer = _metadata_as_tensor(checkpoint, f"xielu.{parameter}", config.num_hidden_layers)
        shape = [1] if parameter.startswith("alpha") else []
        for layer, value in enumerate(lazy.unbind(by_layer)):
            tensors[f"model.layers.{layer}.mlp.act_fn.{parameter}"] = lazy.reshape(value, shape)
    return tensors


def _metadata_as_tensor(checkpoint: Checkpoint, key: str, length: int) -> Lazy:
    """An array of F32 lies in the header just as a tensor would, so it can be loaded as one once it is found."""
    blob = origin_of(checkpoint).blob
    stored = [tensor.pieces[0].stored[0] for tensor in gguf_tensors(checkpoint).values()]
    header_size = min((tensor.offset for tensor in stored if tensor.blob == blob), default=blob.size)
    header = blob.read(0, header_size)

    before_values = struct.pack("<Q", len(key)) + key.encode() + struct.pack("<IIQ", _ARRAY_TYPE, _F32_TYPE, length)
    if before_values not in header:
        raise file_error(blob, f"its {key} is not an F32 for each of {length} layers; convert the model again")
    offset = header.index(before_values) + len(before_values)
    return lazy.from_stored(lazy.Stored(blob, offset, key, DENSE["F32"], (length,)))


# By GGUF architecture: the tensors to add or replace, given the checkpoint and the text model's configuration.
_ADAPTERS: dict[str, Callable[[Checkpoint, Any], Tensors]] = {
    "apertus": _apertus_activations,
    "gemma3n": _gemma3n_embedding,
    "qwen3vlmoe": _qwen3_vl_experts,
}
