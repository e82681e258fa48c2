"""One record for each GGUF architecture. Each is listed only once a converted model has been checked against it."""

from gpuload.layout.llama_cpp.families import dense, encoders, experts, gemma, latent, qwen, recurrent

FAMILIES = {
    name: family
    for group in (dense, encoders, experts, gemma, latent, qwen, recurrent)
    for name, family in group.FAMILIES.items()
}

REFUSED = {
    "falcon-h1": "the converter folds multipliers into the weights and does not record them",
    "qwen4exp": "the converter joins the shards of an embedding and does not record how many there were",
}
