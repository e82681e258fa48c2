"""`gpuload inspect`: what a checkpoint holds, from its headers and without torch."""

import argparse
import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gpuload import manifest
from gpuload.checkpoint import NAMES, Checkpoint, laid_out
from gpuload.cli import options
from gpuload.errors import CheckpointError, printable
from gpuload.formats import DENSE
from gpuload.layout.experts import configured_count
from gpuload.layout.names import gguf_settings
from gpuload.layout.packing import packed
from gpuload.layout.roles import parse_name
from gpuload.lazy import LazyTensor
from gpuload.manifest import size_text
from gpuload.readers import choose, source
from gpuload.readers.header import sidecar

Report = dict[str, Any]

# What to call a fact, its key in a GGUF, and its keys in config.json.
_FACTS = {
    "layers": ("block_count", "num_hidden_layers", "n_layer", "n_layers"),
    "hidden_size": ("embedding_length", "hidden_size", "n_embd", "d_model"),
    "heads": ("attention.head_count", "num_attention_heads", "n_head", "n_heads"),
    "context": ("context_length", "max_position_embeddings", "n_positions", "max_seq_len"),
}
_TOKEN_TABLES = {"embed_tokens", "token_embd", "tok_embeddings", "wte", "embed_in", "word_embeddings"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_source(parser)
    parser.add_argument("--names", choices=NAMES, default="auto")
    parser.add_argument("--all", action="store_true", help="list every tensor, unfolded")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    path, variant = source.locate(args.source, args.variant)
    reports = [_report(path, name, variant, args) for name in _components(path, variant)]
    if args.json:
        print(json.dumps({"path": str(path), "components": reports}, indent=2))
    else:
        print("\n\n".join("\n".join(map(printable, _lines(report))) for report in reports))
    return int(any(report["errors"] for report in reports))


def _components(path: Path, variant: str | None) -> list[str]:
    """Subfolders to report on; "" is the path itself."""
    if not path.is_dir():
        return [""]
    names = source.file_names(path)
    parts = set(choose.components(names)) | {n.partition("/")[0] for n in names if n.endswith("/config.json")}
    parts = {part for part in parts if not part.startswith(".") and part != "original" and "Pooling" not in part}
    if "model_index.json" in names:
        try:
            declared = sidecar(path, "model_index.json") or {}
        except CheckpointError:
            return ["model_index.json", *sorted(parts)]  # reading that as a checkpoint reports the damage in place
        # Schedulers, tokenizers and processors have no weights.
        weightless = ("Scheduler", "Tokenizer", "TokenizerFast", "Processor", "Extractor")
        for name, entry in declared.items():
            if isinstance(entry, list) and entry and isinstance(entry[-1], str) and not entry[-1].endswith(weightless):
                parts |= {name} if name.isidentifier() else set()
        return sorted(parts) or [""]
    if variant and any(name.lower().endswith(".gguf") for name in names):
        return [""]
    has_own = any("/" not in candidate.label for candidate in choose.candidates(names)) or "config.json" in names
    return [""] * (has_own or not parts) + sorted(parts)


def _report(root: Path, name: str, variant: str | None, args: argparse.Namespace) -> Report:
    report: Report = {"name": name, "path": str(root / name), "errors": []}
    try:
        stored = source.read(root / name, variant)
    except (CheckpointError, OSError) as error:
        return report | {"errors": [str(error)]}
    chosen = {"names": args.names, "experts": "stacked", "variant": variant}
    try:
        checkpoint = laid_out(stored, chosen)
    except (CheckpointError, OSError) as error:
        report["errors"].append(str(error))
        checkpoint = laid_out(stored, chosen | {"names": "stored"})
    config: Mapping[str, Any] | None = None
    try:
        config = sidecar(stored.path.parent, "config.json") if stored.kind != "gguf" else None
    except (CheckpointError, OSError) as error:
        report["errors"] = list(dict.fromkeys([*report["errors"], str(error)]))
    else:
        if config is None and stored.kind != "gguf" and name:
            report["errors"].append(f"{stored.path.parent}: config.json is absent; download it")

    identity = _identity(stored, config or {})
    roles: Counter[str] = Counter()
    for key, tensor in checkpoint.items():
        roles[parse_name(key).role.partition(".")[0]] += tensor.nbytes
    rows = checkpoint._rows() if args.all else manifest.folded(checkpoint._rows())
    return report | {
        "identity": identity,
        "disagreements": list(_disagreements(identity, checkpoint)),
        "stats": dataclasses.asdict(checkpoint.stats),
        "roles": dict(roles.most_common()),
        "memory": {
            "packed": sum(
                t.nbytes if t.format.dtype or _stays_packed(t) else _as_bfloat16(t) for t in checkpoint.values()
            ),
            "bfloat16": sum(map(_as_bfloat16, checkpoint.values())),
        },
        "manifest": [row._asdict() for row in rows],
    }


def _stays_packed(tensor: LazyTensor) -> bool:
    return not all(piece.format.known for piece in tensor.pieces) or packed(tensor) is not None


def _as_bfloat16(tensor: LazyTensor) -> int:
    keeps_dtype = tensor.format in DENSE and (tensor.format == "F4" or not tensor.format.startswith(("F", "BF")))
    return tensor.nbytes if keeps_dtype else 2 * math.prod(tensor.shape)


def _identity(stored: source.Stored, config: Mapping[str, Any]) -> Report:
    if stored.kind == "gguf":
        settings = gguf_settings(stored.metadata)
        facts = {
            "architecture": stored.metadata.get("general.architecture"),
            "name": stored.metadata.get("general.name"),
        }
        facts |= {fact: settings.get(keys[0]) for fact, keys in _FACTS.items()} | {
            "experts": settings.get("expert_count")
        }
    else:
        text = config.get("text_config")
        merged = {**config, **text} if isinstance(text, dict) else config
        classes = config.get("architectures")
        facts = {"architecture": config.get("model_type"), "name": config.get("_class_name")}
        facts["name"] = classes[0] if isinstance(classes, list) and classes else facts["name"]
        facts |= {fact: next(filter(None, map(merged.get, keys[1:])), None) for fact, keys in _FACTS.items()}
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


def _lines(report: Report) -> Iterator[str]:
    yield report["path"]
    yield from (f"  error: {error}" for error in report["errors"])
    if "stats" not in report:
        return
    stats, memory = report["stats"], report["memory"]
    shares = (f"{role} {nbytes / (stats['nbytes'] or 1):.1%}" for role, nbytes in report["roles"].items())
    summary = {
        "model": ", ".join(f"{fact.replace('_', ' ')} {value}" for fact, value in report["identity"].items()),
        "totals": f"{stats['tensors']:,} tensors, {stats['elements']:,} elements, {size_text(stats['nbytes'])}, "
        f"{stats['layers']} layers, {stats['bits_per_weight']:.2f} bits per weight",
        "formats": ", ".join(f"{format} ×{count}" for format, count in stats["formats"].items()),
        "roles": ", ".join(shares),
        "memory": f"{size_text(memory['packed'])} packed, {size_text(memory['bfloat16'])} in bfloat16",
    }
    yield from (f"  {label:8} {text}" for label, text in summary.items() if text)
    yield from (f"  mismatch {text}" for text in report["disagreements"])
    yield ""
    yield from manifest.aligned([manifest.Row(**row).cells() for row in report["manifest"]])
