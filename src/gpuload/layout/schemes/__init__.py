"""Quantization methods, one in each file. A method reads its configuration and a layer's tensors into a `Recipe`.

These files are shared by the methods:

layer.py           `Method`, `StoredLayer` and `Recipe`
configuration.py   finds the configuration, and reads its values
patterns.py        matches the configuration's regular expressions
parts.py           checks a recipe's tensors, and makes the weight
part_names.py      knows the names that the parts of quantized weights have
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from gpuload.formats import WIDE_FLOATS
from gpuload.layout.schemes import (
    auto_round,
    awq,
    bitsandbytes,
    comfy,
    compressed_tensors,
    fp8,
    gptq,
    modelopt,
    mxfp4,
    quark,
    torchao,
)
from gpuload.layout.schemes.configuration import refuse_rotations
from gpuload.layout.schemes.layer import Config, Method, Recipe, StoredLayer, UnsupportedError
from gpuload.layout.schemes.part_names import foreign_format, formats_of
from gpuload.lazy import Lazy

# For each `quant_method`, the function that makes the method from its configuration.
METHODS: dict[str, Callable[[Config], Method]] = {
    "awq": lambda config: Method(partial(awq.recipe, config)),
    "gptq": gptq.method,
    "auto-round": auto_round.method,
    "compressed-tensors": compressed_tensors.method,
    "fp8": lambda config: Method(partial(fp8.recipe, config)),
    "fbgemm_fp8": lambda _: Method(fp8.fbgemm_recipe),
    "mxfp8": lambda config: Method(partial(fp8.mxfp8_recipe, config)),
    "mxfp4": lambda _: Method(mxfp4.recipe),
    "modelopt": modelopt.method,
    "bitsandbytes": lambda _: Method(bitsandbytes.recipe),
    "quark": quark.method,
    "torchao": lambda _: Method(torchao.recipe),
}
# These methods tell for themselves whether the rotations under this key are folded into the weights.
_OWN_ROTATIONS = {"compressed-tensors": ["transform_config"], "quark": ["algo_config"]}
# How the names of the tensors end that describe one weight in JSON.
DESCRIPTIONS = (comfy.DESCRIPTION, *bitsandbytes.STATES.values())
# How the names of the tensors end whose values a method reads while a checkpoint is opened.
READ_AT_OPEN = (*DESCRIPTIONS, *compressed_tensors.READ_AT_OPEN)

# gpuload cannot decode these. They all pack their weights, so beside plain floats the configuration is stale.
_UNREAD_METHODS = ("aqlm", "eetq", "exl2", "exl3", "hqq", "marlin", "mlx", "quanto", "spqr", "vptq")
_DENSE_MODELS_FORMATS = (*WIDE_FLOATS, "I64", "BOOL")  # the last two are for positions and masks
_MOST_QUOTED = 100  # characters of a method's name


def method_of(config: Config) -> Method:
    """Make the method that a configuration names."""
    name = config["quant_method"]
    if name in METHODS:
        refuse_rotations(config, known=_OWN_ROTATIONS.get(name, ()))
        return METHODS[name](config)
    unsupported = f"the quantization method {name[:_MOST_QUOTED]} is not supported"
    if name not in _UNREAD_METHODS:
        raise UnsupportedError(unsupported)

    def refuse_codes(layer: StoredLayer) -> None:
        if layer.codes.format not in _DENSE_MODELS_FORMATS:
            raise UnsupportedError(foreign_format(formats_of(layer.tensors), f"{layer.prefix}scales") or unsupported)

    return Method(refuse_codes)


def self_described_method(metadata: Mapping[str, Any]) -> Method:
    """Make the method for a file with no configuration. The weights of bitsandbytes, torchao and ComfyUI need none."""
    of_comfy = comfy.method(metadata)

    def recipe(layer: StoredLayer) -> Recipe | Lazy | None:
        return bitsandbytes.recipe(layer) or torchao.recipe(layer) or of_comfy.recipe(layer)

    return Method(recipe, of_comfy.fingerprint)
