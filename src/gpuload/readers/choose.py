"""Decide, mostly from file names alone, which files of a folder or a Hub repository are the checkpoint."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from gpuload.errors import CheckpointError, file_error, listing
from gpuload.readers.filenames import JOIN_PARTS, Candidate, find_candidates, is_cat_part
from gpuload.readers.sidecars import Sidecars
from gpuload.storage.store import Blob, Store

# Meta's second copy of a model, and the ranks' files beside the ones that torch consolidated from them.
SECOND_COPIES = frozenset({"original", "sharded"})

_STANDARD_LABELS = ("model", "diffusion_pytorch_model")
_PICKLE_ENDINGS = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_MOST_LISTED = 50

# GGUFs that are published beside a model.
_NOT_A_MODEL = re.compile(
    r"""
      (^|[-_./])mmproj                            # its image tower
    | (^|[./])imatrix[^/]*$                       # the statistics that it was quantized with
    | (^|/)(mtp|dflash|eagle3|dspark)-[^/]*$      # a draft model, for speculative decoding
    """,
    re.IGNORECASE | re.VERBOSE,
)
# Labels of one rank's slices, which record no offsets: model-rank-0-part-0, model0-mp8, consolidated.00.
_OF_A_RANK = re.compile(r"(?<![a-z])(rank|mp|tp)[-_]?\d|consolidated\.\d")
_HAS_A_ZERO = re.compile(r"(?<!\d)0+(?!\d)")
# The labels of slices that say by themselves that there are other ranks.
_ONE_OF_SEVERAL_RANKS = re.compile(r"model-rank-[1-9]\d*-part-\d+|model\d+-mp([2-9]|\d\d+)")


def choose(where: object, names: list[str], variant: str | None, with_config: Callable[[], Store]) -> Candidate | None:
    """Pick the checkpoint from `names`, which reach one folder down. `where` names the folder in messages.

    `with_config` gives the folder with its config.json in it. That is read only if there is a choice to make.

    Returns None if no name looks like weights. If the result is an index, its first name is the index, and the rest
    are lone files beside it, which are rivals unless the index names them.
    """
    if "model_index.json" in names and components(names):
        raise file_error(where, f"this is a pipeline; load one of its components: {_list_components(names)}")
    # Only GGUFs count in subfolders, since large quantizations get a folder each.
    models = [model for model in _models(names) if model.kind == "gguf" or not model.is_in_subfolder]
    if not models:
        _explain_absence(where, names)
        return None

    has_a_choice = variant is None and len(_safetensors_labels(names)) > 1
    configured = _named_by_config(where, names, with_config) if has_a_choice and "config.json" in names else None
    if configured is not None:
        return configured

    eligible = _without_variants(models) if variant is None else _with_variant(models, variant)
    if not eligible:
        raise file_error(where, f"it has no variant '{variant}'; it holds {_list_models(models)}")

    best = _likeliest(eligible)
    indexes = _of_kind("index", best)
    if len(indexes) == 1:
        return _with_lone_files(indexes[0], best)
    if _are_slices(best):
        cause = f"{_list_models(best)} look like the slices of several ranks, and do not say where each belongs"
        raise file_error(where, f"{cause}; merge them with the program that saved them")
    if len(best) > 1:
        raise _ambiguity_error(where, indexes or best)
    return best[0]


def _safetensors_labels(names: list[str]) -> set[str]:
    """The label of each of the folder's own sets of safetensors. An index and its shards share one."""
    return {model.label for model in _models(names) if model.kind != "gguf" and not model.is_in_subfolder}


def _named_by_config(where: object, names: list[str], with_config: Callable[[], Store]) -> Candidate | None:
    """The file that config.json names in `transformers_weights`, which transformers loads in place of any other."""
    config: Mapping[str, Any] = {}
    with suppress(CheckpointError):  # it is reported later, unless the caller wants only the stored tensors
        config = Sidecars(with_config()).get("config.json") or {}
    name = config.get("transformers_weights")
    if name is None:
        return None
    found = find_candidates([name]) if name in names else []
    if not found:
        cause = f"the transformers_weights of its config.json, '{name}', are no safetensors file or index in it"
        raise file_error(where, f"{cause}; correct that, or name the file to load")
    return found[0]


def components(names: Iterable[str]) -> list[str]:
    """The subfolders that hold weights."""
    subfolders = set()
    for model in _models(names):
        if model.is_in_subfolder:
            subfolder, _, _ = model.names[0].partition("/")
            subfolders.add(subfolder)
    return sorted(subfolders - SECOND_COPIES)


def require_variant(blob: Blob, variant: str | None) -> None:
    """Raise unless a file's name is that of the variant. A named file must not pass for another than its own."""
    if variant is None or _with_variant(find_candidates([blob.basename]), variant):
        return
    raise file_error(blob, f"its name is not that of a variant '{variant}'; name its folder, or leave out variant=")


def _models(names: Iterable[str]) -> list[Candidate]:
    return [
        found for found in find_candidates(names) if found.kind != "gguf" or not _NOT_A_MODEL.search(found.names[0])
    ]


def _of_kind(kind: str, models: list[Candidate]) -> list[Candidate]:
    return [model for model in models if model.kind == kind]


def _without_variants(models: list[Candidate]) -> list[Candidate]:
    """Leave out "model.fp16" if "model" is there. In "v1.5" the 5 is no variant."""
    safetensors_labels = {model.label for model in models if model.kind != "gguf"}
    kept = []
    for model in models:
        stem, _, ending = model.label.rpartition(".")
        is_variant = stem and stem in safetensors_labels and not ending[:1].isdigit()
        if not is_variant:
            kept.append(model)
    return kept


def _with_variant(models: list[Candidate], variant: str) -> list[Candidate]:
    """The models that best match a variant. A name's end counts before its middle, a folder before its subfolders."""
    word = re.escape(variant.lower())
    after_a_dot = rf"(^|[./]){word}$"  # model.fp16
    after_a_dash = rf"[-_ ]{word}$"  # llama-Q4_0
    in_the_middle = rf"(^|[-_./ ]){word}[-./ ]"  # llama-Q4_0-imat, Q4_0/llama
    own = [model for model in models if not model.is_in_subfolder]
    searches = [
        (after_a_dot, own),
        (after_a_dash, own),
        (after_a_dot, models),
        (after_a_dash, models),
        (in_the_middle, own),
        (in_the_middle, models),
    ]
    for pattern, group in searches:
        matches = [model for model in group if re.search(pattern, model.label)]
        if matches:
            return matches
    return []


def _likeliest(models: list[Candidate]) -> list[Candidate]:
    """The likeliest models: an index before loose files, standard names before others, safetensors before GGUF."""
    safetensors = [model for model in models if model.kind != "gguf"]
    if all(model.label.startswith("adapter") for model in safetensors):  # or there are none
        return models
    standard = _with_standard_names(safetensors)
    indexes = _of_kind("index", safetensors)
    if not indexes:
        return standard or safetensors
    lone_files = [model for model in standard if model.kind != "index" and not model.total]
    return (_with_standard_names(indexes) or indexes) + lone_files


def _with_standard_names(models: list[Candidate]) -> list[Candidate]:
    return [model for model in models if model.label.split(".")[0] in _STANDARD_LABELS]


def _with_lone_files(index: Candidate, models: list[Candidate]) -> Candidate:
    names = list(index.names)
    for model in models:
        if model is not index:
            names += model.names
    return index._replace(names=names)


def _are_slices(models: list[Candidate]) -> bool:
    """Whether these look like what tensor-parallel ranks saved, each for itself."""
    if any(model.kind != "safetensors" for model in models):
        return False
    labels = [model.label for model in models]
    if all(map(_ONE_OF_SEVERAL_RANKS.fullmatch, labels)):
        return True
    # Such ranks count from 0, unlike those of "lora-rank16" and "lora-rank32".
    return len(labels) > 1 and all(map(_OF_A_RANK.search, labels)) and any(map(_HAS_A_ZERO.search, labels))


def _list_models(models: list[Candidate]) -> str:
    return listing((model.names[0] for model in models), _MOST_LISTED)


def _list_components(names: list[str]) -> str:
    return listing(components(names), _MOST_LISTED)


def _ambiguity_error(where: object, models: list[Candidate]) -> CheckpointError:
    remedy = "pick one with variant=, or name its file"
    if _of_kind("safetensors", models):
        remedy = f"if these are parts of one model, pass them all as a list; otherwise {remedy}"
    return file_error(where, f"it holds several checkpoints: {_list_models(models)}; {remedy}")


def _explain_absence(where: object, names: list[str]) -> None:
    """Raise if the names show why the folder has no model."""
    cat_parts = [name for name in names if is_cat_part(name)]
    if cat_parts:
        raise file_error(where, f"it holds {listing(cat_parts)}: {JOIN_PARTS}")
    if components(names):
        raise file_error(where, f"it has no weights of its own; load one of its components: {_list_components(names)}")
    skipped = find_candidates(name for name in names if "/" not in name)
    if skipped:
        raise file_error(where, f"it holds no model, only {_list_models(skipped)}; to load such a file, name it")
    pickles = [name for name in names if name.lower().endswith(_PICKLE_ENDINGS)]
    if pickles:
        remedy = "download the safetensors or GGUF version, or convert it"
        raise file_error(where, f"it holds only pickles ({listing(pickles)}), which gpuload never unpickles; {remedy}")
