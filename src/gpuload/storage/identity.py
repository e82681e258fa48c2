"""When ranks that each opened a URL of their own are certain to hold the same object."""

import hashlib
import re
from urllib.parse import SplitResult, parse_qsl, urlsplit

from gpuload.storage.messages import Version
from gpuload.storage.mounts import boot_id

_DIGEST = re.compile(r"[0-9a-f]{32}", re.IGNORECASE)  # in an ETag: MD5 or better, as S3 and GCS give
_THIS_MACHINE = re.compile(r"localhost|127\..*|::1|0\.0\.0\.0")
# The parts of a query that grant access, and do not say which object is meant.
_SIGNING = re.compile(
    r"""
      x-amz-.* | x-goog-.* | awsaccesskeyid | googleaccessid | signature | expires | policy | key-pair-id
    | sig | s[teprv] | s(ip|pr|rt|s|i) | sk(oid|tid|t|e|s|v)  # Azure's SAS
    """,
    re.IGNORECASE | re.VERBOSE,
)


def identify(url: str, version: Version, head: bytes, is_immutable: bool) -> str | None:
    """A digest that shows no secret. None if nothing proves the bytes: a weak ETag and a date do not."""
    parts = urlsplit(url)
    etag = version.strong_etag
    facts: list[object] = [parts.netloc, parts.path, version.size]
    if not is_immutable:  # else the path holds the commit
        if etag is None:
            return None
        facts.append(etag)
        if not _DIGEST.search(etag):
            facts += _resource(parts)
    return hashlib.sha256(repr(facts).encode() + head).hexdigest()


def _resource(parts: SplitResult) -> list[object]:
    """An ETag may be no more than a time and a size. It then tells apart only the versions of one resource."""
    query = [pair for pair in parse_qsl(parts.query, keep_blank_values=True) if not _SIGNING.fullmatch(pair[0])]
    machine = boot_id() if _THIS_MACHINE.fullmatch(parts.hostname or "") else None
    return [query, machine]
