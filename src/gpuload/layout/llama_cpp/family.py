"""The record of one GGUF architecture, and the names that most architectures share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from gpuload.layout import Tensors
from gpuload.layout.llama_cpp import undo
from gpuload.storage.store import Blob

# From llama.cpp's names to Hugging Face's. A key is a stem, which then serves its ".weight" and its ".bias", or else a
# whole name.
Names = Mapping[str, str]


def under(module: str, **names: str) -> dict[str, str]:
    """Names within one module: `under("attn", attn_q="wq")` is `{"attn_q": "attn.wq"}`."""
    return {stem: f"{module}.{name}" for stem, name in names.items()}


def mlp(
    module: str, variant: str = "", *, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> dict[str, str]:
    """The three matrices of an MLP. `variant` is "_exps" for routed experts, and "_shexp" for shared ones."""
    return {
        f"ffn_gate{variant}": f"{module}.{gate}",
        f"ffn_up{variant}": f"{module}.{up}",
        f"ffn_down{variant}": f"{module}.{down}",
    }


def numbered_mlp(module: str, variant: str = "") -> dict[str, str]:
    """The three matrices of an MLP, under the names that Meta's and Mistral's own code gave them."""
    return mlp(module, variant, gate="w1", up="w3", down="w2")


def fused_experts(module: str) -> dict[str, str]:
    """Experts that the checkpoint holds as two stacked parameters, with gate and up in one."""
    return {"ffn_gate_up_exps.weight": f"{module}.gate_up_proj", "ffn_down_exps.weight": f"{module}.down_proj"}


def attention(module: str) -> dict[str, str]:
    """The four matrices of attention."""
    return under(module, attn_q="q_proj", attn_k="k_proj", attn_v="v_proj", attn_output="o_proj")


TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
HEADLESS_TOP_NAMES = {"token_embd": "embed_tokens", "output_norm": "norm"}  # of a model that is saved with no head

LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    # Attention
    **attention("self_attn"),
    **under("self_attn", attn_q_norm="q_norm", attn_k_norm="k_norm", attn_gate="gate_proj"),
    # Latent attention
    **under("self_attn", attn_q_a="q_a_proj", attn_q_a_norm="q_a_layernorm", attn_q_b="q_b_proj"),
    **under("self_attn", attn_kv_a_mqa="kv_a_proj_with_mqa", attn_kv_a_norm="kv_a_layernorm", attn_kv_b="kv_b_proj"),
    # The MLP, or the experts and their router
    **mlp("mlp"),
    **mlp("mlp.experts", "_exps"),
    **mlp("mlp.shared_experts", "_shexp"),
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    # A layer that predicts further tokens
    "nextn.eh_proj": "eh_proj",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_head": "shared_head.head",
    "nextn.shared_head_norm": "shared_head.norm",
}

# Exceptions to LAYER_NAMES that several families make.
FOUR_NORMS = {"ffn_norm": "pre_feedforward_layernorm"}  # a norm before and after both attention and the MLP
MIXTRAL_EXPERTS = numbered_mlp("block_sparse_moe.experts", "_exps") | {"ffn_gate_inp": "block_sparse_moe.gate"}
ONE_SHARED_EXPERT = mlp("mlp.shared_expert", "_shexp")

# How a router turns its logits into weights, by the value of `expert_gating_func`.
SOFTMAX = 1
SIGMOID = 2

# Values for `Family.fixed_settings`.
SOFTMAX_ROUTER = {"expert_gating_func": SOFTMAX}
SIGMOID_ROUTER = {"expert_gating_func": SIGMOID}
NORMALIZED_ROUTER = {"expert_weights_norm": True}  # the weights of the chosen experts add up to 1


class Wrapper(NamedTuple):
    """A model with an image tower, for a language model that transformers cannot build by itself."""

    model_type: str
    model_class: str


class BuiltModel(NamedTuple):
    """A GGUF for which transformers has built an empty model."""

    config: Any  # of the language model
    tensors: Tensors  # under Hugging Face's names
    stored: Tensors  # under llama.cpp's names
    file: Blob  # the first, which holds the metadata


@dataclass(frozen=True, kw_only=True)
class Family:
    """How to undo what llama.cpp's converter does to one architecture. The defaults suit a model like Qwen3.

    For example, llama.cpp stores Gemma 2's norms plus one, and calls its `pre_feedforward_layernorm` "ffn_norm":

        Family(
            config={"model_type": "gemma2"},
            steps=(*undo.SEPARATE_MATRICES, undo.norms_minus_one()),
            layer_names={"ffn_norm": "pre_feedforward_layernorm"},
        )

    Attributes:
        config: "model_type", and the fields of transformers' configuration that `hf_config.py` does not fill rightly.
            Each is a value, or a function of the `GgufModel`. None if a GGUF does not record enough to build one.
        steps: What to do to each layer's tensors, in order, before their names are translated.
        layer_names: The names within a layer that differ from LAYER_NAMES.
        top_names: The names of all the tensors that are in no layer.
        stacks: For each of llama.cpp's stacks of layers, the module list that it is in the checkpoint.
        prediction_stack: The module list in which the checkpoint has its layer that predicts further tokens. Without
            one, that layer is left out.
        fixed_settings: Settings for which transformers' model has no field, and the value that it always behaves as.
            A file with another value is refused.
        harmless_settings: Settings that the converter writes, and that mean nothing to this model.
        trims_embedding: Whether the converter cuts the embedding to the length of the tokenizer.
        wrapper: The model that transformers must build around this one. Its tower is then removed.
        text_only_config: For a GGUF with no `mmproj` file. Given the language model's configuration and transformers'
            configuration classes, returns a configuration from which transformers builds that model alone.
        model_tensors: Returns the tensors to add or replace, where transformers' model differs from the checkpoint.
        pre_tokenizer: For a file that names none. It is set only if every published model has the same one.
        stop_tokens: Tokens that end a turn in this model, though not in others.
    """

    config: Mapping[str, Any] | None
    steps: tuple[undo.Step, ...] = undo.SEPARATE_MATRICES
    layer_names: Names = field(default_factory=dict)
    top_names: Names = field(default_factory=lambda: TOP_NAMES)
    stacks: Names = field(default_factory=lambda: {"blk": "model.layers"})
    prediction_stack: str | None = None
    fixed_settings: Mapping[str, Any] = field(default_factory=dict)
    harmless_settings: tuple[str, ...] = ()
    trims_embedding: bool = False
    wrapper: Wrapper | None = None
    text_only_config: Callable[[Any, Any], Any] | None = None
    model_tensors: Callable[[BuiltModel], Tensors] | None = None
    pre_tokenizer: str = ""
    stop_tokens: tuple[str, ...] = ()


def declared_fields(config_class: Any) -> set[str]:
    """The names of the fields that one of transformers' configuration classes has."""
    return {declared.name for declared in fields(config_class)}


def convert_config(config_class: Any, config: Any, **changes: Any) -> Any:
    """Copy a transformers configuration, with some changes, into another class. Fields that it lacks are dropped."""
    values = {}
    for name in declared_fields(config_class) | {"head_dim"}:
        if name in changes:
            values[name] = changes[name]
        elif hasattr(config, name):
            values[name] = getattr(config, name)
    return config_class(**values)
