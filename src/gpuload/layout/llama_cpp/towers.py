"""Image towers: what an `mmproj` file holds, by its kind of projector."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuload import lazy
from gpuload.layout.llama_cpp import undo
from gpuload.layout.llama_cpp.family import Family, mlp, under
from gpuload.layout.llama_cpp.model import Block, UnknownConversionError

IMAGE = ("v.", "mm.")
AUDIO = ("a.", "mm.a.")


class Tower(NamedTuple):
    family: Family
    language: str  # what the whole model has in place of the language model's "model"
    head: str = "lm_head"

    def in_whole_model(self, name: str) -> str:
        first, _, rest = name.partition(".")
        moved = {"model": self.language, "lm_head": self.head}.get(first)
        return f"{moved}.{rest}" if moved else name


def tower_of(metadata: Mapping[str, Any]) -> Tower | None:
    """None if no `mmproj` file came with the model."""
    projector = metadata.get("clip.vision.projector_type", metadata.get("clip.projector_type"))
    if not any(key.startswith("clip.") for key in metadata):
        return None
    if str(projector) not in TOWERS:
        raise UnknownConversionError(f"gpuload has no table for the projector '{projector}'; leave out the mmproj file")
    return TOWERS[str(projector)]


def settings_of(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("clip.vision."): metadata[key] for key in metadata if key.startswith("clip.vision.")}


def _stack_frames(block: Block) -> None:
    """llama.cpp has no convolution over time, so it keeps a kernel for each of two frames."""
    names = ("v.patch_embd.weight", "v.patch_embd.weight.1")
    if all(name in block for name in names):
        frames = [undo.ranked(block.pop(name), 4) for name in names]
        block[names[0]] = lazy.stack(frames, 2)


def _count_deepstack_from_zero(block: Block) -> None:
    """llama.cpp numbers these mergers by the layer that feeds them."""
    taken = {name: block.pop(name) for name in list(block) if name.startswith("v.deepstack.")}
    layers = sorted({name.split(".")[2] for name in taken}, key=lambda digits: (len(digits), digits))
    numbers = {layer: number for number, layer in enumerate(layers)}
    for name, tensor in taken.items():
        layer, _, rest = name.removeprefix("v.deepstack.").partition(".")
        block[f"v.deepstack.{numbers[layer]}.{rest}"] = tensor


def _unswap_mlp(block: Block) -> None:
    """Earlier converters called the first matrix of the MLP down, and the second up."""
    if not {"ffn_up.weight", "ffn_down.weight", "ln1.weight"} <= block.keys():
        return
    width = block["ln1.weight"].shape
    if block["ffn_up.weight"].shape[:1] == width != block["ffn_down.weight"].shape[:1]:
        for old, new in ("ffn_up", "spare"), ("ffn_down", "ffn_up"), ("spare", "ffn_down"):
            undo.renamed(old, new)(block)


def _gemma3_norm(block: Block) -> None:
    if norm := block.get("mm.soft_emb_norm.weight"):
        block["mm.soft_emb_norm.weight"] = lazy.fixed_up(norm, lazy.MINUS_ONE)


def _gemma4_shapes(block: Block) -> None:
    """The patch matrix became a convolution's kernel, and the bounds of clipped layers vectors."""
    if kernel := block.get("v.patch_embd.weight"):
        channels_last = lazy.permute(undo.ranked(kernel, 4), [0, 2, 3, 1])
        block["v.patch_embd.weight"] = lazy.flatten(lazy.flatten(channels_last, 1), 1)
    for name, tensor in block.items():
        if name.endswith(_BOUNDS):
            block[name] = lazy.reshape(tensor, [])


def _drop_image_break(block: Block) -> None:
    """It is a copy of one row of the language model's embedding."""
    block.pop("v.token_embd.img_break", None)


def _siglip(prefix: str, projector: dict[str, str], *steps: undo.Step) -> Family:
    top = {
        "v.patch_embd": f"{prefix}.embeddings.patch_embedding",
        "v.position_embd": f"{prefix}.embeddings.position_embedding",
        "v.post_ln": f"{prefix}.post_layernorm",
    }
    names = {"ln1": "layer_norm1", "ln2": "layer_norm2", "attn_out": "self_attn.out_proj"}
    names |= under("mlp", ffn_up="fc1", ffn_down="fc2")
    return Family(None, names, (_unswap_mlp, *steps), top | projector, {"v.blk": f"{prefix}.encoder.layers"})


_QWEN = {"ln1": "norm1", "ln2": "norm2", "attn_qkv": "attn.qkv", "attn_out": "attn.proj"}
_QWEN25 = Family(
    None,
    _QWEN,
    (_stack_frames, _unswap_mlp, undo.joined("attn_qkv", "attn_q", "attn_k", "attn_v")),
    top={"v.patch_embd": "visual.patch_embed.proj", "v.post_ln": "visual.merger.ln_q"}
    | {"mm.0": "visual.merger.mlp.0", "mm.2": "visual.merger.mlp.2"},
    stacks={"v.blk": "visual.blocks"},
)

_MOST_DEEPSTACK = 16  # published models have three
_QWEN3 = Family(
    None,
    _QWEN | under("mlp", ffn_up="linear_fc1", ffn_down="linear_fc2"),
    (_stack_frames, _count_deepstack_from_zero),
    top={
        "v.patch_embd": "model.visual.patch_embed.proj",
        "v.position_embd": "model.visual.pos_embed",
        "v.post_ln": "model.visual.merger.norm",
        "mm.0": "model.visual.merger.linear_fc1",
        "mm.2": "model.visual.merger.linear_fc2",
        **{
            f"v.deepstack.{number}.{stem}": f"model.visual.deepstack_merger_list.{number}.{name}"
            for number in range(_MOST_DEEPSTACK)
            for stem, name in (("norm", "norm"), ("fc1", "linear_fc1"), ("fc2", "linear_fc2"))
        },
    },
    stacks={"v.blk": "model.visual.blocks"},
)

_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_CLIPPED = under("self_attn", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_out="o_proj") | mlp("mlp")
_GEMMA4 = Family(
    None,
    {
        "ln1": "input_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
        **{stem: f"{name}.linear" for stem, name in _CLIPPED.items()},
        **{f"{stem}.{bound}": f"{name}.{bound}" for stem, name in _CLIPPED.items() for bound in _BOUNDS},
    },
    (_gemma4_shapes,),
    top={
        "v.patch_embd": "model.vision_tower.patch_embedder.input_proj",
        "v.position_embd.weight": "model.vision_tower.patch_embedder.position_embedding_table",
        "v.std_bias": "model.vision_tower.std_bias",
        "v.std_scale": "model.vision_tower.std_scale",
        "mm.input_projection": "model.embed_vision.embedding_projection",
    },
    stacks={"v.blk": "model.vision_tower.encoder.layers"},
)

_GEMMA3_PROJECTOR = {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
_GEMMA3 = _siglip("vision_tower.vision_model", _GEMMA3_PROJECTOR, _gemma3_norm)
_IDEFICS3 = _siglip("model.vision_model", {"mm.model.fc": "model.connector.modality_projection.proj"})

_PIXTRAL = Family(
    None,
    {"ln1": "attention_norm", "ln2": "ffn_norm"}
    | under("attention", attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_out="o_proj")
    | mlp("feed_forward"),
    (undo.unzip_qk, _drop_image_break),
    top={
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
    "gemma3": Tower(_GEMMA3, "language_model.model", "language_model.lm_head"),
    "gemma4v": Tower(_GEMMA4, "model.language_model"),
    "idefics3": Tower(_IDEFICS3, "model.text_model"),
    "pixtral": Tower(_PIXTRAL, "language_model.model", "language_model.lm_head"),
    "qwen2.5vl_merger": Tower(_QWEN25, "model"),
    "qwen3vl_merger": Tower(_QWEN3, "model.language_model"),
}
