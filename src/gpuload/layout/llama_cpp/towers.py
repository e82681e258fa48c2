"""Image towers: what an `mmproj` file holds, by its kind of projector."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.layout.llama_cpp import undo
from gpuload.layout.llama_cpp.family import Family, mlp, under
from gpuload.layout.llama_cpp.model import GgufLayer, UnknownConversionError

IMAGE_PREFIXES = ("v.", "mm.")  # the tower, and its projector

_PATCH_KERNEL = "v.patch_embd.weight"


class Tower(NamedTuple):
    """An image tower, and where the language model lies in a checkpoint that has both."""

    family: Family
    language_model: str  # in place of the text-only checkpoint's "model"
    head: str = "lm_head"  # in place of its "lm_head"

    def in_whole_model(self, name: str) -> str:
        """Translate a tensor's name from the text-only checkpoint to the one with the tower."""
        module, _, rest = name.partition(".")
        if module == "model":
            return f"{self.language_model}.{rest}"
        if module == "lm_head":
            return f"{self.head}.{rest}"
        return name


def has_mmproj(metadata: Mapping[str, Any]) -> bool:
    """Whether an `mmproj` file came with the model. Its architecture is "clip", whatever the tower is."""
    return any(key.startswith("clip.") for key in metadata)


def tower_of(metadata: Mapping[str, Any]) -> Tower | None:
    """Return the record of the `mmproj` file's tower, or None if no such file came with the model."""
    if not has_mmproj(metadata):
        return None
    # A file that has an audio tower too names a projector for each.
    projector = str(metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type")))
    if projector not in TOWERS:
        raise UnknownConversionError(f"gpuload has no table for the projector '{projector}'; leave out the mmproj file")
    return TOWERS[projector]


def _attention(module: str) -> dict[str, str]:
    return under(module, attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_out="o_proj")


def _unswap_mlp(layer: GgufLayer) -> None:
    """Earlier converters called the first matrix of the MLP down, and the second up. The shapes tell."""
    if not {"ffn_up.weight", "ffn_down.weight", "ln1.weight"} <= layer.keys():
        return
    hidden_size = layer["ln1.weight"].shape
    up_gives_hidden_size = layer["ffn_up.weight"].shape[:1] == hidden_size
    down_gives_hidden_size = layer["ffn_down.weight"].shape[:1] == hidden_size
    if up_gives_hidden_size and not down_gives_hidden_size:
        undo.rename(layer, "ffn_up", "ffn_second")
        undo.rename(layer, "ffn_down", "ffn_up")
        undo.rename(layer, "ffn_second", "ffn_down")


# SigLIP, in Gemma 3 and SmolVLM


def _siglip(module: str, projector_names: dict[str, str], *steps: undo.Step) -> Family:
    return Family(
        config=None,
        steps=(_unswap_mlp, *steps),
        layer_names={
            "ln1": "layer_norm1",
            "ln2": "layer_norm2",
            "attn_out": "self_attn.out_proj",
            **under("mlp", ffn_up="fc1", ffn_down="fc2"),
        },
        top_names={
            "v.patch_embd": f"{module}.embeddings.patch_embedding",
            "v.position_embd": f"{module}.embeddings.position_embedding",
            "v.post_ln": f"{module}.post_layernorm",
            **projector_names,
        },
        stacks={"v.blk": f"{module}.encoder.layers"},
    )


_GEMMA3 = _siglip(
    "vision_tower.vision_model",
    {
        "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
        "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
    },
    undo.apply(undo.minus_one, "mm.soft_emb_norm.weight"),
)
_IDEFICS3 = _siglip("model.vision_model", {"mm.model.fc": "model.connector.modality_projection.proj"})


# Qwen

_DEEPSTACK = "v.deepstack."
_MOST_DEEPSTACK_MERGERS = 16  # published models have three
_QWEN_LAYER_NAMES = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}


def _stack_frames(layer: GgufLayer) -> None:
    """llama.cpp has no convolution over time. It keeps the kernel [out, 3, 2, height, width] as one for each frame."""
    names = (_PATCH_KERNEL, f"{_PATCH_KERNEL}.1")
    if all(name in layer for name in names):
        frames = [undo.require_rank(layer.pop(name), 4) for name in names]
        layer[_PATCH_KERNEL] = lazy.stack(frames, 2)


def _count_deepstack_from_zero(layer: GgufLayer) -> None:
    """llama.cpp numbers these mergers by the layer that feeds them, and the checkpoint from 0."""
    mergers: dict[str, dict[str, lazy.Lazy]] = {}
    for name in list(layer):
        if name.startswith(_DEEPSTACK):
            feeding_layer, _, rest = name.removeprefix(_DEEPSTACK).partition(".")
            mergers.setdefault(feeding_layer, {})[rest] = layer.pop(name)
    # This is numeric order, and does not fail on a name that holds no number.
    feeding_layers = sorted(mergers, key=lambda digits: (len(digits), digits))
    for number, feeding_layer in enumerate(feeding_layers):
        for rest, tensor in mergers[feeding_layer].items():
            layer[f"{_DEEPSTACK}{number}.{rest}"] = tensor


def _deepstack_names() -> dict[str, str]:
    names = {}
    for number in range(_MOST_DEEPSTACK_MERGERS):
        merger = f"model.visual.deepstack_merger_list.{number}"
        names[f"{_DEEPSTACK}{number}.norm"] = f"{merger}.norm"
        names[f"{_DEEPSTACK}{number}.fc1"] = f"{merger}.linear_fc1"
        names[f"{_DEEPSTACK}{number}.fc2"] = f"{merger}.linear_fc2"
    return names


_QWEN25 = Family(
    config=None,
    steps=(_stack_frames, _unswap_mlp, undo.join("attn_qkv", "attn_q", "attn_k", "attn_v")),
    layer_names=_QWEN_LAYER_NAMES,
    top_names={
        "v.patch_embd": "visual.patch_embed.proj",
        "v.post_ln": "visual.merger.ln_q",
        "mm.0": "visual.merger.mlp.0",
        "mm.2": "visual.merger.mlp.2",
    },
    stacks={"v.blk": "visual.blocks"},
)
_QWEN3 = Family(
    config=None,
    steps=(_stack_frames, _count_deepstack_from_zero),
    layer_names=_QWEN_LAYER_NAMES | under("mlp", ffn_up="linear_fc1", ffn_down="linear_fc2"),
    top_names={
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.position_embd": "model.visual.pos_embed",
        "v.post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
        **_deepstack_names(),
    },
    stacks={"v.blk": "model.visual.blocks"},
)


# Gemma 4

_CLIP_BOUNDS = ("input_min", "input_max", "output_min", "output_max")


def _patch_matrix(kernel: lazy.Lazy) -> lazy.Lazy:
    """llama.cpp made the matrix [out, height * width * 3] into a convolution's kernel, [out, 3, height, width]."""
    channels_last = lazy.permute(undo.require_rank(kernel, 4), [0, 2, 3, 1])
    return lazy.flatten(lazy.flatten(channels_last, 1), 1)


def _bounds_as_scalars(layer: GgufLayer) -> None:
    for name, tensor in layer.items():
        if name.endswith(_CLIP_BOUNDS):
            layer[name] = lazy.reshape(tensor, [])


def _clipped_names() -> dict[str, str]:
    """Each linear layer is wrapped in a module that may clip its input and its output."""
    names = {}
    for stem, wrapper in (_attention("self_attn") | mlp("mlp")).items():
        names[stem] = f"{wrapper}.linear"
        for bound in _CLIP_BOUNDS:
            names[f"{stem}.{bound}"] = f"{wrapper}.{bound}"
    return names


_GEMMA4 = Family(
    config=None,
    steps=(undo.apply(_patch_matrix, _PATCH_KERNEL), _bounds_as_scalars),
    layer_names={
        "ln1": "input_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **_clipped_names(),
    },
    top_names={
        "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "model.vision_tower.std_bias",
        "v.std_scale": "model.vision_tower.std_scale",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    },
    stacks={"v.blk": "model.vision_tower.encoder.layers"},
)


# Pixtral, in Mistral 3


def _drop_image_break(layer: GgufLayer) -> None:
    """Drop the image-break token, which is a copy of one row of the language model's embedding."""
    layer.pop("v.token_embd.img_break", None)


_PIXTRAL = Family(
    config=None,
    steps=(undo.unzip_qk, _drop_image_break),
    layer_names={"ln1": "attention_norm", "ln2": "ffn_norm", **_attention("attention"), **mlp("feed_forward")},
    top_names={
        "v.patch_embd": "vision_tower.patch_conv",
        "v.pre_ln": "vision_tower.ln_pre",
        "mm.1": "multi_modal_projector.linear_1",
        "mm.2": "multi_modal_projector.linear_2",
        "mm.input_norm": "multi_modal_projector.norm",
        "mm.patch_merger": "multi_modal_projector.patch_merger.merging_layer",
    },
    stacks={"v.blk": "vision_tower.transformer.layers"},
)

TOWERS = {
    "gemma3": Tower(_GEMMA3, language_model="language_model.model", head="language_model.lm_head"),
    "gemma4v": Tower(_GEMMA4, language_model="model.language_model"),
    "idefics3": Tower(_IDEFICS3, language_model="model.text_model"),
    "pixtral": Tower(_PIXTRAL, language_model="language_model.model", head="language_model.lm_head"),
    "qwen2.5vl_merger": Tower(_QWEN25, language_model="model"),
    "qwen3vl_merger": Tower(_QWEN3, language_model="model.language_model"),
}
