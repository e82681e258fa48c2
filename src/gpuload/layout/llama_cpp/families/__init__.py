"""One record for each GGUF architecture. Each is listed only once a converted model has been checked against it."""

from collections.abc import Mapping
from typing import Any

from gpuload.layout.llama_cpp.families import dense, encoders, experts, fused_qkv, gemma, latent, qwen, recurrent
from gpuload.layout.llama_cpp.family import Family
from gpuload.layout.llama_cpp.model import UnknownConversionError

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
# Keys with this prefix mark weights that are right only if the activations are rotated as they were.
_ROTATION_KEYS = "prism.hadamard."
_UNKNOWN = Family(config=None)


def family_of(metadata: Mapping[str, Any]) -> Family:
    """Return the record of a GGUF's architecture. An architecture that gpuload does not know gets the defaults."""
    return FAMILIES.get(str(metadata.get("general.architecture")), _UNKNOWN)


def require_family(metadata: Mapping[str, Any]) -> Family:
    """Return the record of a GGUF's architecture. Raises UnknownConversionError if none fits the file."""
    architecture = str(metadata.get("general.architecture"))
    if architecture in REFUSED:
        raise UnknownConversionError(f"'{architecture}' cannot be undone ({REFUSED[architecture]})")
    if architecture not in FAMILIES:
        raise UnknownConversionError(f"gpuload has no table for the architecture '{architecture}'")
    for key in metadata:
        if key.startswith(_ROTATION_KEYS):
            raise UnknownConversionError(f"its weights were rotated, and need a runtime that knows {key}")
    return FAMILIES[architecture]
