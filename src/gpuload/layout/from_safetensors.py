"""Lay out a safetensors checkpoint: join the parts of its quantized weights, and arrange its experts.

A giant checkpoint is nearly all experts, and a layer's experts are alike. So they are *folded*: all but the first are
dropped, the quantization method works on that one, and the result is *unfolded* into the stack of them all. The loops
that fold run for each stored tensor, so keep them lean.
"""

from collections import defaultdict

from gpuload import lazy
from gpuload.errors import file_error
from gpuload.layout import Tensors
from gpuload.layout.experts import NUMBERED, arrange_experts, collect_unique, configured_count, join_gpt_oss_lists
from gpuload.layout.quantized import Quantization, find_quantization, join_parts, share_a_recipe
from gpuload.lazy import Stored
from gpuload.readers.source import Contents

# One tensor of each of a layer's experts, such as `up_proj.weight`, by the expert's number as it is written.
_ByNumber = dict[str, Stored]
# For the name of each tensor of a layer's first expert: the same tensor of every expert, in order.
_Stacks = dict[str, tuple[Stored, ...]]


def lay_out_safetensors(contents: Contents, experts_layout: str) -> Tensors:
    """Join each quantized layer's parts into one weight, and put the experts in the given layout."""
    settings = contents.origin.sidecars.settings()
    expert_count = configured_count(settings)
    quantization = find_quantization(contents.origin)
    if quantization and contents.sliced:
        cause = "quantized weights cannot be decoded from several ranks' slices"
        remedy = "merge them first with torch.distributed.checkpoint's consolidation"
        raise file_error(contents.origin.blob, f"{cause}; {remedy}")

    kept = dict(contents.tensors)
    stacks = {}
    if experts_layout != "separate":
        stacks = _fold_experts(kept, expert_count, quantization)
    tensors = {name: lazy.from_stored(stored) for name, stored in kept.items()}
    tensors = join_parts({**tensors, **contents.sliced}, quantization)
    if stacks:
        tensors = _unfold_experts(tensors, stacks)
    if experts_layout != "separate" and settings.get("model_type") == "gpt_oss":
        tensors = join_gpt_oss_lists(tensors, expert_count)
    return arrange_experts(tensors, experts_layout, expert_count)


def _fold_experts(tensors: dict[str, Stored], configured: int, quantization: Quantization | None) -> _Stacks:
    """Remove from `tensors` all but the first expert of each layer whose experts are alike.

    `configured` is the number of experts in config.json. A layer with fewer, or whose experts differ, stays as it is.
    Stacking its experts one by one then names the cause.
    """
    # By what precedes "experts.", and then by what follows the number.
    layers: dict[str, dict[str, _ByNumber]] = defaultdict(lambda: defaultdict(dict))
    for name, stored in tensors.items():
        layer, is_expert, after = name.rpartition("experts.")
        if is_expert:
            number, _, rest = after.partition(".")
            layers[layer][rest][number] = stored

    stacks = {}
    for layer_tensors in layers.values():
        for experts in _order_if_alike(list(layer_tensors.values()), configured, quantization):
            stacks[experts[0].name] = experts
            for stored in experts[1:]:
                del tensors[stored.name]
    return stacks


def _order_if_alike(
    layer_tensors: list[_ByNumber], configured: int, quantization: Quantization | None
) -> list[tuple[Stored, ...]]:
    """Return each of a layer's tensors for all its experts in order, or nothing unless all are complete and alike."""
    count = len(layer_tensors[0])
    if count < configured:
        return []
    numbers = [str(number) for number in range(count)]
    ordered = []
    for by_number in layer_tensors:
        if by_number.keys() != set(numbers):
            return []
        experts = tuple([by_number[number] for number in numbers])
        first = experts[0]
        if not NUMBERED.fullmatch(first.name):  # such as `shared_experts.0`
            return []
        if any(stored.shape != first.shape or stored.format is not first.format for stored in experts):
            return []
        if not share_a_recipe(experts, quantization):
            return []
        ordered.append(experts)
    return ordered


def _unfold_experts(tensors: Tensors, stacks: _Stacks) -> Tensors:
    """Replace each first expert's tensor by the stack of all the experts, under the stacked name."""
    others = []
    stacked = []
    for name, tensor in tensors.items():
        stands_in = tensor.pieces[0].name in stacks
        match = NUMBERED.fullmatch(name) if stands_in else None
        if match:
            stacked.append((f"{match['experts']}.{match['rest']}", lazy.stack_alike(tensor, stacks)))
        else:
            others.append((name, tensor))
    return collect_unique(others + stacked)
