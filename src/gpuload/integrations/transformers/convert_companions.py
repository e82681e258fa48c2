"""Where a converted folder gets its tokenizer, and the other files that belong with its model."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from gpuload.checkpoint import Checkpoint, gguf_tensors, origin_of
from gpuload.errors import CheckpointError, file_error, listing, warn
from gpuload.integrations.transformers import companions, tokenizer
from gpuload.integrations.transformers.companions import Files, read_files
from gpuload.readers import locate
from gpuload.readers.sidecars import read_json
from gpuload.readers.source import Origin
from gpuload.saving.config_json import as_json
from gpuload.storage.store import Store

# A text on which the usual rules for cutting words disagree.
_SAMPLE = "It's a camelCase  test,\n\n  of 12345.67 (naïve) 中文 and नमस्ते!"
# WordPiece marks a token that continues a word with "##". In a GGUF, the others have SentencePiece's mark.
_WORD_MARKS = "#\u2581"
_FROM_THE_ORIGINAL = "pass --config with the original model's folder or Hub id"

# A GGUF's `pooling_type`, as sentence-transformers' setting.
_POOLING_MODES = {1: "pooling_mode_mean_tokens", 2: "pooling_mode_cls_token", 3: "pooling_mode_lasttoken"}
# sentence-transformers' modules, with their folders. No GGUF says whether its model ended by normalizing. Most do, and
# llama.cpp does so for all.
_EMBEDDER_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def companion_files(checkpoint: Checkpoint, config: str | None, fields: Mapping[str, Any]) -> Files:
    """Each group of files comes whole from one place: the original model, or beside the source, or the GGUF.

    Args:
        checkpoint: The source.
        config: The original model's folder or Hub id, if the user gave it.
        fields: The content of the new config.json.
    """
    origin = origin_of(checkpoint)
    beside = origin.sidecars.store
    original = _original_folder(config)

    def group(globs: Sequence[str]) -> Files:
        from_original = {} if original is None else read_files(original, globs)
        return from_original or read_files(beside, globs)

    files = _tokenizer_files(origin, original, fields)
    files |= group(companions.PROCESSORS)
    files |= group(companions.SENTENCE_TRANSFORMERS)
    if "modules.json" not in files and origin.kind == "gguf":
        files |= _pooling_files(checkpoint)
    if _needs_code(fields, files):
        files |= group(companions.CODE)
    _warn_of_folders_left_out(origin, files)
    return files


def _pooling_files(checkpoint: Checkpoint) -> Files:
    """What sentence-transformers needs to embed as llama.cpp does. Nothing, for a GGUF that is no embedder."""
    metadata = checkpoint.metadata
    architecture = metadata.get("general.architecture")
    pooling_type = metadata.get(f"{architecture}.pooling_type")
    if type(pooling_type) is not int or pooling_type not in _POOLING_MODES:
        return {}
    after_pooling = [name for name in gguf_tensors(checkpoint) if name.startswith("dense_")]
    if after_pooling:
        cause = f"its embeddings pass through {listing(after_pooling)}, which the folder would lack"
        raise file_error(origin_of(checkpoint).blob, f"{cause}; {_FROM_THE_ORIGINAL}")
    pooling = {mode: number == pooling_type for number, mode in _POOLING_MODES.items()}
    width = metadata.get(f"{architecture}.embedding_length")

    modules = []
    for index, (kind, path) in enumerate(_EMBEDDER_MODULES.items()):
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"})
    return {
        "modules.json": as_json(modules),
        "1_Pooling/config.json": as_json({"word_embedding_dimension": width, **pooling}),
    }


def _original_folder(config: str | None) -> Store | None:
    if config is None:
        return None
    try:
        return locate.locate_companions(config, ("config.json", *companions.ALL))
    except FileNotFoundError:  # transformers also takes the Hub's old names, such as "gpt2"
        warn(f"only config.json is taken from '{config}'; for its tokenizer too, give the whole Hub id, as org/name")
        return None


def _needs_code(fields: Mapping[str, Any], files: Files) -> bool:
    """Whether the model, its tokenizer or its processor is of a class that the repository itself defines."""
    configs = [content for name, content in files.items() if name.endswith("config.json")]
    return "auto_map" in fields or any(b'"auto_map"' in content for content in configs)


def _tokenizer_files(origin: Origin, original: Store | None, fields: Mapping[str, Any]) -> Files:
    if original is not None and locate.find_matching(original, companions.VOCABULARIES):
        return read_files(original, companions.TOKENIZER)
    if origin.kind == "gguf":
        return _tokenizer_files_for_gguf(origin, fields)

    beside = origin.sidecars.store
    files = read_files(beside, companions.TOKENIZER)
    if not files and "vocab_size" in fields:
        warn(f"{beside} holds no tokenizer, so the converted folder has none; {_FROM_THE_ORIGINAL}")
    return files


def _tokenizer_files_for_gguf(origin: Origin, fields: Mapping[str, Any]) -> Files:
    beside = origin.sidecars.store
    # A GGUF often lies in a folder of downloads, among the files of other models.
    if _holds_another_vocabulary(beside, origin):
        warn(f"the tokenizer.json beside {origin.blob} is another model's, so the GGUF's own tokenizer is used")
        return _from_metadata(origin, fields)
    if locate.find_matching(beside, companions.VOCABULARIES):
        return read_files(beside, companions.TOKENIZER)
    return _from_metadata(origin, fields) | read_files(beside, companions.TEMPLATES)


def _from_metadata(origin: Origin, fields: Mapping[str, Any]) -> Files:
    """The files of the GGUF's own tokenizer. If it cannot be built there are none, with a warning."""
    try:
        own = tokenizer.from_gguf(origin)
    except CheckpointError as error:
        warn(f"{error}, by --config. The converted folder has no tokenizer")
        return {}
    files = tokenizer.saved_files(own)
    # For a few model types, AutoTokenizer keeps only the vocabulary, and puts its own rules around it.
    automatic = tokenizer.from_files(files | {"config.json": as_json(fields)}, origin.blob)
    if automatic.encode(_SAMPLE, verbose=False) != own.encode(_SAMPLE, verbose=False):
        cause = f"AutoTokenizer would load its tokenizer as a {type(automatic).__name__}, which gives other ids"
        raise file_error(origin.blob, f"{cause}; {_FROM_THE_ORIGINAL}, or put its tokenizer files beside the GGUF")
    return files


def _holds_another_vocabulary(folder: Store, origin: Origin) -> bool:
    """The converter respells some tokens, so this asks only whether half of the ids stand for the same text."""
    tokens = origin.metadata.get("tokenizer.ggml.tokens")
    if not isinstance(tokens, list) or not folder.lists("tokenizer.json"):
        return False
    try:
        theirs = _unmarked_tokens(read_json(folder.blob("tokenizer.json")))
    except (KeyError, TypeError):  # a layout that is not known here proves nothing
        return False
    agreeing = sum(theirs.get(token_id) == str(token).lstrip(_WORD_MARKS) for token_id, token in enumerate(tokens))
    return agreeing < min(len(tokens), len(theirs)) / 2


def _unmarked_tokens(tokenizer_json: Any) -> dict[int, str]:
    """A tokenizer.json's tokens by id, without the marks for where a word starts."""
    vocabulary = tokenizer_json["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's
        vocabulary = {token: token_id for token_id, (token, _score) in enumerate(vocabulary)}
    return {token_id: token.lstrip(_WORD_MARKS) for token, token_id in dict(vocabulary).items()}


def _warn_of_folders_left_out(origin: Origin, files: Files) -> None:
    """Name the subfolders that the model may need, and that were not copied."""
    needed = set()
    if origin.kind != "gguf":
        other_weights = locate.find_matching(origin.sidecars.store, ["[!.]*/*.safetensors"])
        needed = set(map(_top_folder, other_weights)) - {"original"}  # that is the same model in its maker's layout
    with suppress(KeyError, TypeError, ValueError, AttributeError):  # there is no such file, or it is not as expected
        for module in json.loads(files["modules.json"]):
            if module["path"] and not module["type"].endswith("Normalize"):  # whose folder is empty
                needed.add(module["path"])
    left_out = needed - set(map(_top_folder, files))
    if left_out:
        warn(f"left out of the converted folder: {listing(sorted(left_out, key=str))}; copy what the model needs")


def _top_folder(path: str) -> str:
    folder, _, _ = path.partition("/")
    return folder
