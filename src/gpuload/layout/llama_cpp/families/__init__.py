"""One record for each GGUF architecture. Each is listed only once a converted model has been checked against it."""

from gpuload.layout.llama_cpp.families import dense, encoders, experts, fused_qkv, gemma, latent, qwen, recurrent

FAMILIES = {
    **dense.FAMILIES,
    **encoders.FAMILIES,
    **experts.FAMILIES,
    **fused_qkv.FAMILIES,
    **gemma.FAMILIES,
    **latent.FAMILIES,
    **qwen.FAMILIES,
    **recurrent.FAMILIES,
}

# Architectures whose conversion cannot be undone, and why.
REFUSED = {
    "falcon-h1": "the converter folds multipliers into the weights and does not record them",
    "qwen4exp": "the converter joins the shards of an embedding and does not record how many there were",
}
