"""One bucket, web folder or Hub commit, and the two requests that are made to it: get and list.

A *key* is the full name of an object within a service.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuload.storage import clients, failures, retrying
from gpuload.storage.waiting import Result, Waiter

if TYPE_CHECKING:
    from gpuload.storage.remote import Pin

Chunks = Iterator[Any]  # a response's body, as buffers

_CHUNK_BYTES = 1 << 20  # each costs some Python, and larger ones leave the CPU's cache before they are copied out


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
        self.policy = retrying.read_policy(self.options.get("retry_config"))
        self.was_reached = False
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

    def retry(self, request: Callable[[], Result], waiter: Waiter) -> Result:
        return retrying.retry(request, self.policy, waiter, lambda: self.was_reached)

    def get(self, key: str, span: Span | None, waiter: Waiter, if_match: str | None = None) -> Response:
        """Request a range, or with no span the whole object. The body is read as its chunks are asked for."""
        options: Any = {}
        if span is not None:
            options["range"] = tuple(span)
        if if_match and not if_match.startswith("W/"):  # a weak ETag never satisfies If-Match
            options["if_match"] = if_match
        client = self.client()
        import obstore

        result = self._request(key, lambda: obstore.get_async(client, key, options=options), waiter)

        etag = result.meta["e_tag"]
        modified = 0 if etag else result.meta["last_modified"].timestamp()
        version = Version(result.meta["size"], etag, modified)
        return Response(version, Span(*result.range), self._chunks(key, result, waiter))

    def _chunks(self, key: str, result: Any, waiter: Waiter) -> Chunks:
        stream = result.stream(_CHUNK_BYTES)
        start, stop = result.range
        while start < stop and (chunk := self._request(key, stream.__anext__, waiter)) is not None:
            start += len(chunk)
            yield chunk

    def listing(self, folder: str) -> Listing:
        """One level of a bucket. It is requested only once."""
        if folder not in self.listings:
            client = self.client()
            import obstore

            waiter = Waiter()
            start = functools.partial(obstore.list_with_delimiter_async, client, folder or None)
            result = self.retry(lambda: self._request(folder, start, waiter), waiter)
            files = {entry["path"] for entry in result["objects"]}
            files.discard(folder)  # some tools mark a folder with an empty object of its name
            self.listings[folder] = Listing(frozenset(files), tuple(result["common_prefixes"]))
        return self.listings[folder]

    def _request(self, key: str, start: Callable[[], Any], waiter: Waiter) -> Any:
        """Call obstore, and raise our own errors in place of its, which quote signed URLs."""
        from gpuload.storage import native  # asyncio is slow to import

        future = native.finish(start, waiter)
        error = future.exception()
        if isinstance(error, StopAsyncIteration):
            return None
        if error:
            raise failures.from_obstore(self.location(key), error)
        self.was_reached = True
        return future.result()
