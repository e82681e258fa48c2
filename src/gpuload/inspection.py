"""What a checkpoint, or each component of a folder, holds: the facts that `gpuload inspect` prints."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuload import display
from gpuload.checkpoint import Checkpoint, OpenOptions, lay_out, rows_of, tensors_of
from gpuload.errors import CheckpointError
from gpuload.formats import DENSE
from gpuload.layout.experts import configured_count
from gpuload.layout.llama_cpp.metadata import gguf_settings
from gpuload.layout.packing import packed_parts
from gpuload.layout.roles import ParsedName, parse_name
from gpuload.lazy import Lazy
from gpuload.readers import choose, filenames
from gpuload.readers.locate import Location
from gpuload.readers.sidecars import Sidecars
from gpuload.readers.source import Origin, read_contents

ComponentReport = dict[str, Any]  # one component, as `gpuload inspect --json` prints it
Identity = dict[str, str | int]  # what a model says of itself, by fact


class _FactKeys(NamedTuple):
    """The keys under which a GGUF and a config.json state one fact about a model."""

    gguf: str  # after the architecture's prefix
    config: tuple[str, ...]  # in config.json, where the first that is set counts


_FACTS = {
    "layers": _FactKeys("block_count", ("num_hidden_layers", "n_layer", "n_layers")),
    "hidden_size": _FactKeys("embedding_length", ("hidden_size", "n_embd", "d_model")),
    "heads": _FactKeys("attention.head_count", ("num_attention_heads", "n_head", "n_heads")),
    "context": _FactKeys("context_length", ("max_position_embeddings", "n_positions", "max_seq_len")),
}

_WHOLE_SOURCE = ""  # the name of the component that is the file or the folder itself
_PIPELINE_INDEX = "model_index.json"  # diffusers' list of a pipeline's components
_WEIGHTLESS_CLASSES = ("Scheduler", "Tokenizer", "TokenizerFast", "Processor", "Extractor")  # how their names end
_OTHER_RUNTIMES = (".onnx", ".xml", ".tflite", ".mlmodel")
_TOKEN_EMBEDDINGS = {"embed_tokens", "token_embd", "tok_embeddings", "wte", "embed_in", "word_embeddings"}
_FILE_ERRORS = (CheckpointError, OSError)


def inspect_location(location: Location, names: str, unfolded: bool) -> list[ComponentReport]:
    """One report for a checkpoint, or one for each component of a folder that has several.

    `names` is as in `open`. What is wrong with a component goes into its report, and is not raised.
    """
    if location.name:
        return [_inspect_component(_WHOLE_SOURCE, location, names, unfolded)]
    reports = []
    for component in _components(location):
        within = location._replace(store=location.store.below(component))
        reports.append(_inspect_component(component, within, names, unfolded))
    return reports


def _components(folder: Location) -> list[str]:
    """The subfolders to report on, after the folder itself if that should hold a model too."""
    files = folder.store.names()
    subfolders = _subfolders_with_models(files)
    if _PIPELINE_INDEX in files:
        return sorted(subfolders | _declared_components(folder)) or [_WHOLE_SOURCE]

    variant_picks_a_gguf = folder.variant and any(file.lower().endswith(".gguf") for file in files)
    if variant_picks_a_gguf or not subfolders:
        return [_WHOLE_SOURCE]
    has_own_weights = any("/" not in candidate.label for candidate in filenames.find_candidates(files))
    if has_own_weights or "config.json" in files:
        return [_WHOLE_SOURCE, *sorted(subfolders)]
    return sorted(subfolders)


def _subfolders_with_models(files: list[str]) -> set[str]:
    """The subfolders that hold weights, and those whose config.json says that they should."""
    configured = {file.partition("/")[0] for file in files if file.endswith("/config.json")}
    exported = {file.partition("/")[0] for file in files if file.endswith(_OTHER_RUNTIMES)}
    subfolders = set(choose.components(files)) | (configured - exported)
    subfolders -= choose.SECOND_COPIES
    # sentence-transformers' pooling has a config.json, but no weights.
    return {name for name in subfolders if not name.startswith(".") and "Pooling" not in name}


def _declared_components(folder: Location) -> set[str]:
    """The components with weights in a pipeline's index, where an entry is `"unet": ["library", "Class"]`."""
    index = Sidecars(folder.store).get(_PIPELINE_INDEX) or {}
    components = set()
    for name, entry in index.items():
        if not (name.isidentifier() and isinstance(entry, list) and entry):
            continue
        class_name = entry[-1]
        if isinstance(class_name, str) and not class_name.endswith(_WEIGHTLESS_CLASSES):
            components.add(name)
    return components


def _inspect_component(component: str, location: Location, names: str, unfolded: bool) -> ComponentReport:
    errors: list[str] = []
    report: ComponentReport = {"name": component, "path": str(location), "errors": errors}
    try:
        contents = read_contents(location)
    except _FILE_ERRORS as error:
        errors.append(str(error))
        return report

    try:
        checkpoint = lay_out(contents, OpenOptions(names))
    except _FILE_ERRORS as error:
        errors.append(str(error))
        checkpoint = lay_out(contents, OpenOptions("stored"))  # the tensors can still be listed as the files have them

    origin = contents.origin
    identity: Identity = {}
    try:
        identity = _identify(origin)
        if component != _WHOLE_SOURCE and origin.kind != "gguf" and origin.sidecars.get("config.json") is None:
            errors.append(f"{origin.blob.folder}: config.json is absent; download it")
    except _FILE_ERRORS as error:
        if str(error) not in errors:  # laying out has usually met the same damaged config.json
            errors.append(str(error))

    parsed = {name: parse_name(name) for name in checkpoint}
    rows = rows_of(checkpoint)
    if not unfolded:
        rows = display.fold_rows(rows)
    return report | {
        "identity": identity,
        "disagreements": _disagreements(identity, checkpoint, parsed),
        "stats": dataclasses.asdict(checkpoint.stats),
        "roles": _bytes_by_role(checkpoint, parsed),
        "memory": {
            "packed": sum(map(_bytes_if_packed, tensors_of(checkpoint).values())),
            "bfloat16": sum(map(_bytes_in_bfloat16, tensors_of(checkpoint).values())),
        },
        "manifest": [row._asdict() for row in rows],
    }


def _bytes_by_role(checkpoint: Checkpoint, parsed: dict[str, ParsedName]) -> dict[str, int]:
    """The bytes of each role, the largest first. "attention.q" counts as "attention"."""
    roles: Counter[str] = Counter()
    for name, tensor in tensors_of(checkpoint).items():
        broad_role = parsed[name].role.partition(".")[0]
        roles[broad_role] += tensor.nbytes
    return dict(roles.most_common())


def _bytes_if_packed(tensor: Lazy) -> int:
    """A tensor's size after `load(dequantize=False)`, which decodes it only if it cannot stay packed."""
    if tensor.stored_as.kind in ("dense", "unknown") or packed_parts(tensor):
        return tensor.nbytes
    return _bytes_in_bfloat16(tensor)


def _bytes_in_bfloat16(tensor: Lazy) -> int:
    """A tensor's size after `load(dtype=torch.bfloat16)`, which leaves integers, complex numbers and FP4 alone."""
    is_float = tensor.format.startswith(("F", "BF")) and tensor.format != "F4"
    if tensor.format in DENSE and not is_float:
        return tensor.nbytes
    return math.prod(tensor.shape) * DENSE["BF16"].block_bytes


def _identify(origin: Origin) -> Identity:
    """What a model says of itself: the facts that are set, and are plain text or whole numbers."""
    facts = _facts_of_gguf(origin.metadata) if origin.kind == "gguf" else _facts_of_config(origin.sidecars.settings())
    return {fact: value for fact, value in facts.items() if value and type(value) in (str, int)}


def _facts_of_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    settings = gguf_settings(metadata)
    facts = {"architecture": metadata.get("general.architecture"), "name": metadata.get("general.name")}
    for fact, keys in _FACTS.items():
        facts[fact] = settings.get(keys.gguf)
    facts["experts"] = settings.get("expert_count")
    return facts


def _facts_of_config(config: Mapping[str, Any]) -> dict[str, Any]:
    facts = {"architecture": config.get("model_type"), "name": config.get("_class_name")}  # the latter is diffusers'
    classes = config.get("architectures")
    if isinstance(classes, list) and classes:
        facts["name"] = classes[0]
    for fact, keys in _FACTS.items():
        facts[fact] = next((config[key] for key in keys.config if config.get(key)), None)
    facts["experts"] = configured_count(config)
    return facts


def _disagreements(identity: Identity, checkpoint: Checkpoint, parsed: dict[str, ParsedName]) -> list[str]:
    """A line for each fact that the tensors contradict. A model with towers shows several values, and one must fit."""
    shown_by_tensors = {
        "experts": _expert_counts(checkpoint, parsed),
        "hidden_size": _hidden_sizes(checkpoint),
        "layers": _layer_counts(parsed),
    }
    lines = []
    for fact, shown in shown_by_tensors.items():
        if shown and fact in identity and identity[fact] not in shown:
            alternatives = " or ".join(map(str, sorted(shown)))
            label = fact.replace("_", " ")
            lines.append(f"{label}: the configuration says {identity[fact]}, the tensors {alternatives}")
    return lines


def _expert_counts(checkpoint: Checkpoint, parsed: dict[str, ParsedName]) -> set[int]:
    """The length of each stack of experts, and the number of experts that have names of their own."""
    counts = set()
    numbered = set()
    for name, tensor in tensors_of(checkpoint).items():
        expert = parsed[name].expert
        if expert is not None:
            numbered.add(expert)
        elif len(tensor.shape) == 3 and (".experts." in name or "_exps." in name):
            counts.add(tensor.shape[0])
    if numbered:
        counts.add(len(numbered))
    return counts


def _hidden_sizes(checkpoint: Checkpoint) -> set[int]:
    """The width of each table of token embeddings."""
    sizes = set()
    for name, tensor in tensors_of(checkpoint).items():
        if len(tensor.shape) == 2 and not _TOKEN_EMBEDDINGS.isdisjoint(name.split(".")):
            sizes.add(tensor.shape[1])
    return sizes


def _layer_counts(parsed: dict[str, ParsedName]) -> set[int]:
    """The length of each list of layers. A multimodal model has one for each tower."""
    layers_by_prefix: dict[str, set[int]] = defaultdict(set)
    for name in parsed:
        layer = parsed[name].layer
        if layer is not None:
            prefix = name.partition(f".{layer}.")[0]
            layers_by_prefix[prefix].add(layer)
    return {len(layers) for layers in layers_by_prefix.values()}
