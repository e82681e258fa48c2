"""A GGUF holds less than the original model, or holds it otherwise. These fit the two to each other."""

import struct
from typing import Any

from gpuload import lazy
from gpuload.checkpoint import Checkpoint, gguf_tensors, origin_of, with_tensors
from gpuload.errors import fault
from gpuload.formats import DENSE
from gpuload.integrations.transformers.gguf_config import declared_fields
from gpuload.layout.llama_cpp.families.dense import XIELU
from gpuload.layout.llama_cpp.model import Tensors
from gpuload.lazy import LazyTensor

# transformers gives these language models no head of their own, or cannot read their saved form alone.
_COMPUTES_AS = {"qwen2_5_vl_text": "qwen2", "qwen2_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
_COMPUTES_AS |= {"qwen3_vl_moe_text": "qwen3_moe"}
_ONLY_WITHIN = {
    "muse_glimmer_text": ("muse_glimmer", "MuseGlimmerForConditionalGeneration"),
    "minimax_m3_vl_text": ("minimax_m3_vl", "MiniMaxM3SparseForConditionalGeneration"),
    "glm5_next_text": ("glm5_next", "Glm5NextForConditionalGeneration"),
}
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
_UNMAPPED = {"mistral4": "Mistral4ForCausalLM"}  # the auto classes do not know it


def has_tower(checkpoint: Checkpoint) -> bool:
    return any(key.startswith("clip.") for key in checkpoint.metadata)


def held_part(config: Any, checkpoint: Checkpoint, config_classes: Any) -> Any:
    """The configuration of as much of the model as the files hold."""
    stored = gguf_tensors(checkpoint)
    if config.is_encoder_decoder:
        return config
    text = config.get_text_config()
    # There is a head only if llama.cpp is to use it.
    is_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
    config.tie_word_embeddings = text.tie_word_embeddings = is_tied and "output.weight" not in stored
    if text.model_type.startswith("gemma") and "token_embd.weight" in stored:  # the converter cuts it to the tokenizer
        text.vocab_size = min(text.vocab_size, *stored["token_embd.weight"].shape[:1])

    if has_tower(checkpoint):
        if hasattr(config, "audio_config"):
            config.audio_config = None
        return config
    if text.model_type in _COMPUTES_AS:
        # For text, the three kinds of position in Qwen-VL's RoPE are all the same one.
        rope = {key: value for key, value in text.rope_parameters.items() if not key.startswith(("mrope", "type"))}
        changes = {"rope_parameters": rope, "architectures": None, "norm_topk_prob": True}
        return _respelled(text, config_classes[_COMPUTES_AS[text.model_type]], **changes)
    if text.model_type in _ROBERTAS:  # without the position rows that it skips, which the converter cuts off
        positions = text.max_position_embeddings - text.pad_token_id - 1
        return _respelled(text, config_classes["bert"], architectures=["BertModel"], max_position_embeddings=positions)
    if text.model_type in _ONLY_WITHIN:
        model_type, model_class = _ONLY_WITHIN[text.model_type]
        return config_classes[model_type](
            text_config=text, architectures=[model_class], tie_word_embeddings=text.tie_word_embeddings
        )
    if text.model_type in _UNMAPPED:
        text.architectures = [_UNMAPPED[text.model_type]]
    return text


def _respelled(text: Any, config_class: Any, **changes: Any) -> Any:
    """The same settings in another class, as far as that has them."""
    wanted = declared_fields(config_class) | {"head_dim"}
    fields = {field: getattr(text, field) for field in wanted if hasattr(text, field)}
    return config_class(**fields | {field: value for field, value in changes.items() if field in wanted})


def adapted(model: Any, checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint as this empty model takes it. Modules that a GGUF never holds are removed from the model."""
    if origin_of(checkpoint).kind != "gguf":
        return checkpoint
    tensors = dict(checkpoint)
    text = model.config.get_text_config()
    architecture = checkpoint.metadata.get("general.architecture")
    if text.model_type in _ONLY_WITHIN and text is not model.config:
        for name, _ in list(model.model.named_children()):
            if name != "language_model":
                setattr(model.model, name, None)
        tensors = {_within_whole_model(name): tensor for name, tensor in tensors.items()}
    if architecture == "qwen3vlmoe" and text.model_type == "qwen3_moe":
        tensors |= {name: lazy.transpose(tensor) for name, tensor in tensors.items() if ".experts." in name}
    if architecture == "gemma3n":  # the converter pads this table with zeros
        for name, table in tensors.items():
            if name.endswith("embed_tokens_per_layer.weight") and table.shape[:1] > (text.vocab_size_per_layer_input,):
                tensors[name] = lazy.narrow(table, 0, 0, text.vocab_size_per_layer_input)
    if architecture == "apertus":
        tensors |= _xielu_parameters(checkpoint, text.num_hidden_layers)
    return with_tensors(checkpoint, tensors)


def _within_whole_model(name: str) -> str:
    return "model.language_model." + name.removeprefix("model.") if name.startswith("model.") else name


def _xielu_parameters(checkpoint: Checkpoint, layers: int) -> Tensors:
    """Apertus's activation has learned parameters, which llama.cpp keeps as metadata."""
    tensors = {}
    for parameter in XIELU:
        by_layer = _metadata_array(checkpoint, f"xielu.{parameter}", layers)
        shape = [1] if parameter.startswith("alpha") else []
        for layer, value in enumerate(lazy.unbind(by_layer)):
            tensors[f"model.layers.{layer}.mlp.act_fn.{parameter}"] = lazy.reshape(value, shape)
    return tensors


def _metadata_array(checkpoint: Checkpoint, key: str, length: int) -> LazyTensor:
    """An array of F32 lies in the header just as a tensor would."""
    blob = origin_of(checkpoint).blob
    stored = [tensor.pieces[0].stored[0] for tensor in gguf_tensors(checkpoint).values()]
    header = blob.read(0, min((tensor.offset for tensor in stored if tensor.blob == blob), default=blob.size))
    array_type, f32_type = 9, 6
    entry = struct.pack("<Q", len(key)) + key.encode() + struct.pack("<IIQ", array_type, f32_type, length)
    if entry not in header:
        raise fault(blob, f"its {key} is not an F32 for each of {length} layers; convert the model again")
    return lazy.whole(lazy.Stored(blob, header.index(entry) + len(entry), key, DENSE["F32"], (length,)))
