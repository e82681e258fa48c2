"""What a checkpoint, or each component of a folder, holds: the facts that `gpuload inspect` prints."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gpuload import manifest
from gpuload.checkpoint import Checkpoint, Options, laid_out
from gpuload.errors import CheckpointError
from gpuload.formats import DENSE
from gpuload.layout.experts import configured_count
from gpuload.layout.llama_cpp.names import gguf_settings
from gpuload.layout.packing import packed
from gpuload.layout.roles import parse_name
from gpuload.lazy import LazyTensor
from gpuload.readers import choose, source
from gpuload.readers.locate import Location
from gpuload.readers.sidecars import Sidecars

Report = dict[str, Any]

# What to call a fact, its key in a GGUF, and its keys in config.json.
_FACTS = {
    "layers": ("block_count", "num_hidden_layers", "n_layer", "n_layers"),
    "hidden_size": ("embedding_length", "hidden_size", "n_embd", "d_model"),
    "heads": ("attention.head_count", "num_attention_heads", "n_head", "n_heads"),
    "context": ("context_length", "max_position_embeddings", "n_positions", "max_seq_len"),
}
_PIPELINE_INDEX = "model_index.json"
_OTHER_RUNTIMES = (".onnx", ".xml", ".tflite", ".mlmodel")
_TOKEN_TABLES = {"embed_tokens", "token_embd", "tok_embeddings", "wte", "embed_in", "word_embeddings"}


def reports_on(location: Location, names: str, unfolded: bool) -> list[Report]:
    """One for a checkpoint, or one for each component of a multi-part folder."""
    if location.name:
        return [_report("", location, names, unfolded)]
    reports = []
    for component in _components(location):
        if component == _PIPELINE_INDEX:
            part = location._replace(name=component)
        else:
            part = location._replace(store=location.store.below(component))
        reports.append(_report(component, part, names, unfolded))
    return reports


def _components(folder: Location) -> list[str]:
    """Subfolders to report on; "" is the folder itself."""
    names = folder.store.names()
    configured = {name.partition("/")[0] for name in names if name.endswith("/config.json")}
    exports = {name.partition("/")[0] for name in names if name.endswith(_OTHER_RUNTIMES)}
    parts = set(choose.components(names)) | (configured - exports)
    parts = {part for part in parts - choose.SECOND_COPIES if not part.startswith(".") and "Pooling" not in part}
    if _PIPELINE_INDEX in names:
        try:
            declared = Sidecars(folder.store).get(_PIPELINE_INDEX) or {}
        except CheckpointError:
            return [_PIPELINE_INDEX, *sorted(parts)]  # reading that as a checkpoint reports the damage in place
        # Schedulers, tokenizers and processors have no weights.
        weightless = ("Scheduler", "Tokenizer", "TokenizerFast", "Processor", "Extractor")
        for name, entry in declared.items():
            if isinstance(entry, list) and entry and isinstance(entry[-1], str) and not entry[-1].endswith(weightless):
                parts |= {name} if name.isidentifier() else set()
        return sorted(parts) or [""]
    if folder.variant and any(name.lower().endswith(".gguf") for name in names):
        return [""]
    has_own = any("/" not in candidate.label for candidate in choose.candidates(names)) or "config.json" in names
    return [""] * (has_own or not parts) + sorted(parts)


def _report(name: str, location: Location, names: str, unfolded: bool) -> Report:
    report: Report = {"name": name, "path": str(location), "errors": []}
    try:
        contents = source.read(location)
    except (CheckpointError, OSError) as error:
        return report | {"errors": [str(error)]}
    try:
        checkpoint = laid_out(contents, Options(names))
    except (CheckpointError, OSError) as error:
        report["errors"].append(str(error))
        checkpoint = laid_out(contents, Options("stored"))

    origin = contents.origin
    config: Mapping[str, Any] = {}
    if origin.kind != "gguf":
        try:
            config = origin.sidecars.settings()
            if name and origin.sidecars.get("config.json") is None:
                report["errors"].append(f"{origin.blob.folder}: config.json is absent; download it")
        except (CheckpointError, OSError) as error:
            if str(error) not in report["errors"]:
                report["errors"].append(str(error))

    identity = _identity(origin, config)
    roles: Counter[str] = Counter()
    for key, tensor in checkpoint.items():
        roles[parse_name(key).role.partition(".")[0]] += tensor.nbytes
    rows = manifest.rows(checkpoint)
    if not unfolded:
        rows = manifest.folded(rows)
    return report | {
        "identity": identity,
        "disagreements": list(_disagreements(identity, checkpoint)),
        "stats": dataclasses.asdict(checkpoint.stats),
        "roles": dict(roles.most_common()),
        "memory": {
            "packed": sum(map(_as_packed, checkpoint.values())),
            "bfloat16": sum(map(_as_bfloat16, checkpoint.values())),
        },
        "manifest": [row._asdict() for row in rows],
    }


def _as_packed(tensor: LazyTensor) -> int:
    keeps_size = tensor.stored_as.kind in ("dense", "unknown") or packed(tensor)
    return tensor.nbytes if keeps_size else _as_bfloat16(tensor)


def _as_bfloat16(tensor: LazyTensor) -> int:
    keeps_dtype = tensor.format in DENSE and (tensor.format == "F4" or not tensor.format.startswith(("F", "BF")))
    return tensor.nbytes if keeps_dtype else 2 * math.prod(tensor.shape)


def _identity(origin: source.Origin, config: Mapping[str, Any]) -> Report:
    if origin.kind == "gguf":
        settings = gguf_settings(origin.metadata)
        facts = {
            "architecture": origin.metadata.get("general.architecture"),
            "name": origin.metadata.get("general.name"),
        }
        facts |= {fact: settings.get(keys[0]) for fact, keys in _FACTS.items()} | {
            "experts": settings.get("expert_count")
        }
    else:
        classes = config.get("architectures")
        facts = {"architecture": config.get("model_type"), "name": config.get("_class_name")}
        facts["name"] = classes[0] if isinstance(classes, list) and classes else facts["name"]
        facts |= {fact: next(filter(None, map(config.get, keys[1:])), None) for fact, keys in _FACTS.items()}
        facts["experts"] = configured_count(config)
    return {fact: value for fact, value in facts.items() if value and type(value) in (str, int)}


def _disagreements(identity: Report, checkpoint: Checkpoint) -> Iterator[str]:
    stacks: dict[str, set[int]] = {}  # a multimodal model has a stack of layers for each tower
    found: dict[str, set[int]] = {"experts": set(), "hidden_size": set()}
    numbered = set()
    for name, tensor in checkpoint.items():
        layer, expert, _ = parse_name(name)
        if layer is not None:
            stacks.setdefault(name.partition(f".{layer}.")[0], set()).add(layer)
        if expert is not None:
            numbered.add(expert)
        elif len(tensor.shape) == 3 and (".experts." in name or "_exps." in name):
            found["experts"].add(tensor.shape[0])
        if len(tensor.shape) == 2 and _TOKEN_TABLES & set(name.split(".")):
            found["hidden_size"].add(tensor.shape[1])
    found["layers"] = {len(layers) for layers in stacks.values()}
    found["experts"] |= {len(numbered)} - {0}
    for fact, values in found.items():
        if values and fact in identity and identity[fact] not in values:
            held = " or ".join(map(str, sorted(values)))
            yield f"{fact.replace('_', ' ')}: the configuration says {identity[fact]}, the tensors {held}"
