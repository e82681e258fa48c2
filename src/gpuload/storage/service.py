"""One bucket, web folder or Hub commit, and the two requests that are made to it: get and list.

A *key* is the full name of an object within a service.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuload.storage import clients, failures
from gpuload.storage.store import Result

if TYPE_CHECKING:
    from gpuload.storage.remote import Pin

Chunks = Iterator[Any]  # a response's body, as buffers

_CHUNK_BYTES = 256 << 10  # small enough to stay in the CPU's cache until it has been copied out


class Span(NamedTuple):
    """A range of an object's bytes."""

    start: int
    stop: int


class Version(NamedTuple):
    """What a response says of the whole object."""

    size: int
    etag: str | None
    modified: float  # 0 if there is an ETag, since replicas may disagree on the time; also if the server gives none


class Response(NamedTuple):
    version: Version
    span: Span  # what the server says that it is sending
    chunks: Chunks


class Listing(NamedTuple):
    """The keys in one folder of a bucket."""

    files: frozenset[str]
    folders: tuple[str, ...]


@dataclass(eq=False)
class Service:
    """A client, and what it has learnt so far. Secrets stay out of its repr."""

    label: str  # how messages name it
    url: str = field(repr=False)
    options: dict[str, Any] = field(repr=False)  # the user's storage_options
    # The files of a Hub commit. They cannot change, whatever ETags the servers behind its redirects give.
    commit_keys: frozenset[str] | None = field(default=None, repr=False)
    # Ends each of its locations, if another service has the same label.
    suffix: str = ""
    # By key. Each object is looked at once, and so keeps its first version.
    pins: dict[str, Pin] = field(default_factory=dict, repr=False)
    listings: dict[str, Listing] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self._client: Any = None
        self.client()  # before threads race to make it

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes its own client."""
        return vars(self) | {"_client": None}

    @property
    def can_list(self) -> bool:
        return not clients.is_http(self.url)

    @property
    def is_immutable(self) -> bool:
        return self.commit_keys is not None

    def location(self, key: str) -> str:
        """How messages name an object or a folder."""
        path = f"{self.label}/{key}" if key else self.label
        return path + self.suffix

    def client(self) -> Any:
        clients.refuse_forked_child()
        if self._client is None:
            self._client = clients.connect(self.label, self.url, self.options)
        return self._client

    def get(self, key: str, span: Span | None, if_match: str | None = None) -> Response:
        """Request a range, or with no span the whole object. The body is read as its chunks are asked for."""
        options: dict[str, Any] = {}
        if span is not None:
            options["range"] = tuple(span)
        if if_match and not if_match.startswith("W/"):  # a weak ETag never satisfies If-Match
            options["if_match"] = if_match
        client = self.client()
        result = self._request(key, lambda: client.get(key, options=options))

        etag = result.meta["e_tag"]
        modified = 0 if etag else result.meta["last_modified"].timestamp()
        version = Version(result.meta["size"], etag, modified)
        return Response(version, Span(*result.range), self._chunks(key, result))

    def _chunks(self, key: str, result: Any) -> Chunks:
        stream = iter(result.stream(_CHUNK_BYTES))
        while (chunk := self._request(key, lambda: next(stream, None))) is not None:
            yield chunk

    def listing(self, folder: str) -> Listing:
        """One level of a bucket. It is requested only once."""
        if folder not in self.listings:
            client = self.client()
            result = self._request(folder, lambda: client.list_with_delimiter(folder or None))
            files = {entry["path"] for entry in result["objects"]}
            files.discard(folder)  # some tools mark a folder with an empty object of its name
            self.listings[folder] = Listing(frozenset(files), tuple(result["common_prefixes"]))
        return self.listings[folder]

    def _request(self, key: str, call: Callable[[], Result]) -> Result:
        """Call obstore, and raise our own errors in place of its, which quote signed URLs."""
        try:
            return call()
        except Exception as error:
            failure = failures.from_obstore(self.location(key), error)
        raise failure  # out here, so that it does not carry obstore's error as its context
