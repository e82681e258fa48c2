"""The checks on the tensors that no quantized weight took.

A tensor beside a quantized weight is used, known to be harmless, or refused by name. These are the refusals.
"""

from gpuload import lazy
from gpuload.errors import CheckpointError
from gpuload.layout import Tensors
from gpuload.layout.schemes.companions import PART_NAMES, foreign_format, is_activation_part, is_narrow, is_part
from gpuload.layout.schemes.layer import AS_STORED, Config, ancestors
from gpuload.lazy import Lazy

# Under any other method, a tensor named `scales` may be an ordinary parameter.
_METHODS_WITH_SCALES = ("awq", "gptq", "auto-round")


def _refusal(tensor: Lazy, cause: str) -> CheckpointError:
    return lazy.tensor_error(tensor, f"{cause}; {AS_STORED}")


def refuse_undescribed_parts(tensors: Tensors) -> None:
    """Refuse parts that no configuration explains. Codes without their scales would load as plausible garbage."""
    for name, tensor in tensors.items():
        if name.endswith(".weight"):  # nearly all of most checkpoints, so it is worth a shortcut
            continue
        if not is_part(tensors, name):
            continue
        if cause := foreign_format(tensors, name):
            raise _refusal(tensor, cause)
        cause = "it is part of a quantized weight that no quantization_config beside the file describes"
        raise lazy.tensor_error(tensor, f"{cause}; restore config.json, or note that {AS_STORED}")


def refuse_unclaimed_parts(rest: Tensors, weights: Tensors, config: Config) -> None:
    """Refuse the codes and scales that the configured method left in `rest` when it made `weights`."""
    for name, tensor in rest.items():  # first, since the name of a format says the most
        if cause := foreign_format(rest, name):
            raise _refusal(tensor, cause)

    method = config["quant_method"]
    is_unscaled_fp8 = method == "fp8" and not config.get("weight_block_size") and not weights
    for name, tensor in rest.items():
        attribute = name.rpartition(".")[2]
        has_a_parts_name = attribute in PART_NAMES or (attribute == "scales" and method in _METHODS_WITH_SCALES)
        if has_a_parts_name or (_is_codes(attribute, tensor) and not is_unscaled_fp8):
            cause = f"the other parts of its quantized weight are missing, or are not those of the method {method}"
            raise _refusal(tensor, cause)


def _is_codes(attribute: str, tensor: Lazy) -> bool:
    if len(tensor.shape) < 2:
        return False
    return tensor.format.startswith("F8") or (attribute == "weight" and is_narrow(tensor))


def refuse_unknown_siblings(rest: Tensors, weights: Tensors) -> None:
    """Refuse whatever else a quantized layer holds. It may change the result, as a low-rank correction does."""
    if not weights:
        return
    # A linear layer holds all that lies below its name. A bare parameter, such as `experts.down_proj`, shares its
    # module with others, and holds the tensors that add a suffix to its name.
    by_layer = {name.removesuffix(".weight"): name for name in weights}
    bare = {name for name in weights if not name.endswith(".weight")}
    for name, tensor in rest.items():
        if name in weights:
            raise _refusal(tensor, "it is stored both dense and quantized")
        owners = [by_layer[layer] for layer in ancestors(name) if layer in by_layer]
        if bare:
            owners += [stem for stem in ancestors(name, separator="_") if stem in bare]
        if owners and not name.endswith("bias") and not is_activation_part(name):
            raise _refusal(tensor, f"gpuload does not know how it changes the quantized weight '{owners[0]}'")
