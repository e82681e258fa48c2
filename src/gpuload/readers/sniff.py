"""Tell a file's format from its first bytes."""

HEAD_BYTES = 64

_PICKLE = "which gpuload never unpickles; download the model in a supported format, or convert it"
_IMPOSTORS = {
    (b"version https://git-lfs",): "this is a Git LFS pointer, not {}; run `git lfs pull`, or use `hf download`",
    (b"<!doctype", b"<html", b"<?xml", b"<head"): (
        "this is an HTML page, not {}; download the file again from its direct link, logged in if it is gated"
    ),
    (b"pk\x03\x04",): f"this is a zip archive: unpack it, unless it is a PyTorch pickle, {_PICKLE}",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): f"this is a pickle, {_PICKLE}",
    (b"lmgg", b"fmgg", b"tjgg"): "this is a GGML file from before GGUF; download or convert to a GGUF version",
}


def kind(head: bytes) -> str | None:
    if head.startswith(b"GGUF"):
        return "gguf"
    # A safetensors length is below 2^32, and JSON follows it.
    return "safetensors" if head[4:8] == bytes(4) and head[8:].lstrip()[:1] == b"{" else None


def impostor(head: bytes, wanted: str = "the weights") -> str | None:
    """The cause and the remedy, for what people often have in place of a file."""
    start = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    causes = [cause for signatures, cause in _IMPOSTORS.items() if start.startswith(signatures)]
    return causes[0].format(wanted) if causes and not kind(head) else None
