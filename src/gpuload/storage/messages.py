"""The requests that a store makes for an object, and the responses to them, whichever client carries them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

Chunks = Iterator[Any]  # a response's body, as buffers


class Span(NamedTuple):
    """A range of an object's bytes."""

    start: int
    stop: int


class Request(NamedTuple):
    """A GET. A *key* is the full name of an object within its bucket, web folder or Hub commit."""

    key: str
    location: str  # how messages name the object
    span: Span | None  # None for the whole of an object that is known to be small
    if_match: str | None = None  # a strong ETag
    is_bulk: bool = False  # whether it is the first try at a range of weights, which has to be cheap above all


class Version(NamedTuple):
    """What a response says of the whole object."""

    size: int
    etag: str | None
    modified: float  # 0 if there is an ETag, since replicas may disagree on the time; also if the server gives none

    @property
    def strong_etag(self) -> str | None:
        """A weak one does not promise equal bytes, and never satisfies If-Match."""
        return None if not self.etag or self.etag.startswith("W/") else self.etag


class Response(NamedTuple):
    """A successful answer to a `Request`."""

    version: Version
    span: Span  # what the server says that it is sending
    chunks: Chunks


class Listing(NamedTuple):
    """The keys in one folder of a bucket."""

    files: frozenset[str]
    folders: tuple[str, ...]
