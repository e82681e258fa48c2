"""What a remote store asks of its backend, and what it gets back, whichever HTTP client carries the request."""

from typing import Any, NamedTuple, Protocol

from gpuload.storage.waiting import Waiter

SMALL_BYTES = 64 << 10  # the first request for an object asks for so many, which hold most safetensors headers

Body = Any  # bytes, or obstore's own buffer of them


class ByteRange(NamedTuple):
    """The bytes of an object from `start` up to, but not including, `stop`."""

    start: int
    stop: int


class ObjectRequest(NamedTuple):
    """A GET. For the first 64 KiB of s3://models/llama/model.safetensors it is:

    ObjectRequest("llama/model.safetensors", "s3://models/llama/model.safetensors", ByteRange(0, 65536))
    """

    key: str  # the object's full name within its bucket, web folder or Hub commit
    location: str  # how messages name the object
    range: ByteRange | None  # None for the whole object, whose body is read only if it is small
    if_match: str | None = None  # a strong ETag
    is_bulk: bool = False  # whether it is the first try at a range of weights, which has to be cheap above all


class ObjectVersion(NamedTuple):
    """What a response says of the whole object."""

    size: int
    etag: str | None
    modified: float  # 0 if there is an ETag, since replicas may disagree on the time; also if the server gives none

    @property
    def strong_etag(self) -> str | None:
        """The ETag, unless it is weak. A weak ETag does not promise equal bytes, and never satisfies If-Match."""
        return None if not self.etag or self.etag.startswith("W/") else self.etag


class ObjectResponse(NamedTuple):
    """A successful response to an `ObjectRequest`."""

    version: ObjectVersion
    range: ByteRange  # what the server says that it sent
    body: Body


class Listing(NamedTuple):
    """The keys in one folder of a bucket."""

    files: frozenset[str]
    folders: tuple[str, ...]


class Backend(Protocol):
    """Makes the requests to one bucket, web folder or Hub commit. A call is one try, and may raise TransientError."""

    def get(self, request: ObjectRequest, waiter: Waiter) -> ObjectResponse: ...

    def list(self, folder: str, location: str, waiter: Waiter) -> Listing:
        """List one level of keys. May raise CannotListError."""

    def url(self, key: str) -> str:
        """A URL that tells the object from all others, on any server. It may hold a secret."""
