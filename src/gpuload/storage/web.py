"""Files behind HTTP URLs, as a `Backend`.

Python's client makes the small requests and every retry, and finds where a file's redirects lead. obstore then reads
the weights from there, and takes no secret elsewhere.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from gpuload.storage import clients, failures, gate, native
from gpuload.storage.failures import IGNORES_RANGE, RangeIgnoredError, RedirectedError, failure, status_of
from gpuload.storage.http_client import SMALL_BODY_BYTES, Address, Answer, HttpClient
from gpuload.storage.messages import Listing, Request, Response, Span, Version
from gpuload.storage.store import CannotListError
from gpuload.storage.waiting import TICK_SECONDS, Waiter

_EXPIRED = (400, 401, 403, 404, 410)  # how servers turn away a signed URL that has run out
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # one that obstore spells as it is
# A signed URL takes a client of its own, with its own connections. These two bound the descriptors that lie idle.
_MOST_BULK_CLIENTS = 16
_IDLE_CONNECTIONS = {"pool_max_idle_per_host": "32", "pool_idle_timeout": "15s"}


class Web:
    """A web folder. Its URL's query, and the user's headers, are sent with the request for each of its files."""

    def __init__(self, label: str, folder_url: str, options: Mapping[str, Any]) -> None:
        self.label = label
        self.folder_url = folder_url
        self.client_options = clients.client_options(folder_url, options)
        clients.connect(label, folder_url, {**options, "client_options": self.client_options})  # checks the options
        self.headers = {name.lower(): value for name, value in self.client_options.pop("default_headers", {}).items()}
        self.spellings: dict[str, str] = {}  # by key: how the user wrote the name in its URL
        self.escapes_slashes = False
        self.ends: dict[str, Address] = {}  # by key: where its redirects last led
        self._start()

    def _start(self) -> None:
        """What no other process can use."""
        self._http = HttpClient(self.client_options)
        self._bulk_clients: dict[str, Any] = {}  # by URL, the least recently used first
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def url(self, key: str) -> str:
        folder, mark, query = self.folder_url.partition("?")
        spelling = self.spellings.get(key) or quote(key, safe="" if self.escapes_slashes else "/")
        return f"{folder}/{spelling}{mark}{query}"

    def remember_spelling(self, key: str, spelling: str) -> None:
        """A signature covers a name as it was spelt. If that has %2F for "/", as on Firebase, its siblings do too."""
        self.spellings[key] = spelling
        self.escapes_slashes |= "/" in key

    def list(self, folder: str, location: str, waiter: Waiter) -> Listing:
        cause = "HTTP cannot list a folder; name a file, an index, or a split's first part"
        raise failure(CannotListError, location, cause)

    def get(self, request: Request, waiter: Waiter) -> Response:
        clients.refuse_forked_child()
        if request.is_bulk and (response := self._get_in_bulk(request, waiter)):
            return response
        answer = self._ask(request, waiter)
        if answer.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise failures.from_status(request.location, answer.status, answer.headers)
        self.ends[request.key] = answer.address
        return _response(request, answer)

    def _entrance(self, request: Request, waiter: Waiter) -> Address:
        """Where a request starts from."""
        return Address(self.url(request.key), self.headers)

    def _ask(self, request: Request, waiter: Waiter) -> Answer:
        return self._ask_at(self._entrance(request, waiter), request, waiter)

    def _ask_at(self, address: Address, request: Request, waiter: Waiter) -> Answer:
        headers = {"if-match": request.if_match} if request.if_match else {}
        start, stop = request.span or (0, 0)
        if request.span:
            headers["range"] = f"bytes={start}-{stop - 1}"
        return self._http.ask("GET", address, headers, request.location, waiter, stop - start)

    def _get_in_bulk(self, request: Request, waiter: Waiter) -> Response | None:
        """None if the request has to go the long way, through the file's redirects."""
        end = self.ends.get(request.key)
        if end is None:
            return None
        base, _, query = end.url.partition("#")[0].partition("?")
        folder, _, name = base.rpartition("/")
        if _PLAIN_NAME.fullmatch(name):  # then its siblings share the client
            end = end._replace(url=f"{folder}?{query}" if query else folder)
        else:
            name = ""
        client = self._bulk_client(end)
        try:
            return native.get(client, name, request, waiter)
        except OSError as error:
            if not isinstance(error, RedirectedError) and status_of(error) not in _EXPIRED:
                raise
        waiter.retries += 1
        return None

    def _bulk_client(self, address: Address) -> Any:
        with self._lock:
            if address.url in self._bulk_clients:
                client = self._bulk_clients.pop(address.url)
            else:
                client = self._connect(address)
            self._bulk_clients[address.url] = client
            if len(self._bulk_clients) > _MOST_BULK_CLIENTS:
                del self._bulk_clients[next(iter(self._bulk_clients))]
        return client

    def _connect(self, address: Address) -> Any:
        options = {
            "client_options": _IDLE_CONNECTIONS | self.client_options | {"default_headers": dict(address.headers)}
        }
        if "?" in address.url or address.headers:
            return gate.connect(self.label, address.url, options, [address.url])
        return clients.connect(self.label, address.url, options)


class HubCommit(Web):
    """The Hub counts each request for a file, and redirects it. It is asked once, and again when that URL expires."""

    def _start(self) -> None:
        super()._start()
        self._resolved: dict[str, Address] = {}
        self._resolving: dict[str, threading.Lock] = {}

    def _ask(self, request: Request, waiter: Waiter) -> Answer:
        expired = None
        for _ in range(2):
            address = self._resolve(request, waiter, expired)
            answer = self._ask_at(address, request, waiter)
            if answer.status not in _EXPIRED or address.url == self.url(request.key):
                return answer
            expired = address
            waiter.retries += 1
        answer = super()._ask(request, waiter)  # some mirrors sign a URL for the HEAD alone
        self._resolved[request.key] = answer.address
        return answer

    def _resolve(self, request: Request, waiter: Waiter, expired: Address | None = None) -> Address:
        """Of all the threads that want a file, one asks. With a Range, it could get a URL that is only for that."""
        lock = self._resolving.setdefault(request.key, threading.Lock())
        while not lock.acquire(timeout=TICK_SECONDS / 2):
            waiter.sleep(0)
        try:
            if self._resolved.get(request.key, expired) is expired:
                answer = self._http.ask("HEAD", self._entrance(request, waiter), {}, request.location, waiter)
                if answer.status >= HTTPStatus.BAD_REQUEST:
                    raise failures.from_status(request.location, answer.status, answer.headers)
                self._resolved[request.key] = answer.address
            return self._resolved[request.key]
        finally:
            lock.release()


def _response(request: Request, answer: Answer) -> Response:
    if answer.status == HTTPStatus.PARTIAL_CONTENT:
        content_range = _CONTENT_RANGE.fullmatch(answer.headers.get("content-range", "").strip())
        if content_range is None:
            raise failure(RangeIgnoredError, request.location, IGNORES_RANGE)
        first, last, size = map(int, content_range.groups())
        span = Span(first, last + 1)
    else:
        length = answer.headers.get("content-length", "")
        size = int(length) if re.fullmatch(r"\d{1,19}", length) else sum(map(len, answer.body))
        span = Span(0, size)
        if size > SMALL_BODY_BYTES and span != request.span:  # a small file may come whole
            raise failure(RangeIgnoredError, request.location, IGNORES_RANGE)
    etag = answer.headers.get("etag")
    modified = 0 if etag else failures.timestamp(answer.headers.get("last-modified", ""))
    return Response(Version(size, etag, modified), span, iter(answer.body))
