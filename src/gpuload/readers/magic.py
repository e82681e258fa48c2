"""Tell a file's format from its first bytes."""

import codecs

HEAD_BYTES = 64

_NEVER_UNPICKLES = "which gpuload never unpickles; download the model in a supported format, or convert it"
# How such files begin, in lower case, and what to say of them.
_IMPOSTORS = {
    (b"version https://git-lfs",): "this is a Git LFS pointer, not {wanted}; run `git lfs pull`, or use `hf download`",
    (b"<!doctype", b"<html", b"<?xml", b"<head"): (
        "this is an HTML page, not {wanted}; download the file again from its direct link, logged in if it is gated"
    ),
    (b"pk\x03\x04",): f"this is a zip archive: unpack it, unless it is a PyTorch pickle, {_NEVER_UNPICKLES}",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"this is a pickle, {_NEVER_UNPICKLES}",
    (b"lmgg", b"fmgg", b"tjgg"): "this is a GGML file from before GGUF; download or convert to a GGUF version",
}


def detect_format(head: bytes) -> str | None:
    """The format of a file that begins with these bytes: "gguf", "safetensors", or None for any other."""
    if head.startswith(b"GGUF"):
        return "gguf"
    # safetensors has no magic. It begins with a u64 length, which is below 2^32, and a JSON object follows that.
    high_half_of_length = head[4:8]
    if high_half_of_length == bytes(4) and head[8:].lstrip().startswith(b"{"):
        return "safetensors"
    return None


def explain_impostor(head: bytes, wanted: str = "the weights") -> str | None:
    """The cause and the remedy, if this is one of the things that people often have in place of the wanted file."""
    if detect_format(head):  # a safetensors length may look like a pickle's first bytes
        return None
    start = head.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    for signatures, cause in _IMPOSTORS.items():
        if start.startswith(signatures):
            return cause.format(wanted=wanted)
    return None
