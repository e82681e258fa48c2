"""The files that belong with a model, besides its weights and its config.json."""

from collections.abc import Sequence
from contextlib import suppress

from gpuload.readers.locate import find_matching
from gpuload.storage.store import Store

Files = dict[str, bytes]  # contents, by path within a folder

# Names are spelled out even where a glob covers them, since a plain HTTP server lists nothing.
VOCABULARIES = (
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tekken.json", "tiktoken.model", "*.tiktoken"),
    *("spiece.model", "spm.model", "sentencepiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
)
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
_TOKENIZER_SETTINGS = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("merges.txt", "bpe.codes", "normalizer.json"),
)
TOKENIZER = (*VOCABULARIES, *_TOKENIZER_SETTINGS, *TEMPLATES, "tokenizer*", "vocab.*", "chat_template.*")
PROCESSORS = ("preprocessor_config.json", "processor_config.json", "*processor_config.json")
SENTENCE_TRANSFORMERS = (
    *("modules.json", "config_sentence_transformers.json", "sentence_bert_config.json", "sentence_*_config.json"),
    *("1_Pooling/config.json", "[0-9]_*Pooling/*", "[0-9]_Dense/*", "[0-9]_LayerNorm/*", "[0-9]_Normalize/*"),
)
CODE = ("*.py",)
GENERATION = ("generation_config.json",)

ALL = (*TOKENIZER, *PROCESSORS, *SENTENCE_TRANSFORMERS, *CODE, *GENERATION)
# A loader would apply these to any model that it found beside them, so they must leave a folder with their model.
APPLIED = (*VOCABULARIES, *_TOKENIZER_SETTINGS, *TEMPLATES, *PROCESSORS, *SENTENCE_TRANSFORMERS, *GENERATION)


def read_files(folder: Store, globs: Sequence[str]) -> Files:
    """The content of each file that matches. A dangling link is an unfinished download, and raises."""
    files = {}
    for name in find_matching(folder, globs):
        with suppress(IsADirectoryError):
            blob = folder.blob(name)
            files[name] = blob.read(0, blob.size)
    return files
