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

from gpuload.storage.remote import gate, obstore_client
from gpuload.storage.remote.backend import SMALL_BYTES, ByteRange, Listing, ObjectRequest, ObjectResponse, ObjectVersion
from gpuload.storage.remote.failures import (
    IGNORES_RANGE,
    RangeIgnoredError,
    RedirectedError,
    error_for_status,
    make_error,
    parse_date,
    status_of,
)
from gpuload.storage.remote.http_client import Address, HttpClient, HttpResponse
from gpuload.storage.store import CannotListError
from gpuload.storage.waiting import TICK_SECONDS, Waiter

_EXPIRED = (400, 401, 403, 404, 410)  # how servers turn away a signed URL that has run out
_CONTENT_RANGE = re.compile(r"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})")
_PLAIN_NAME = re.compile(r"\w[\w.-]*", re.ASCII)  # one that obstore spells as it is
# A signed URL takes a client of its own, with its own connections. These two bound the descriptors that lie idle.
_MOST_BULK_CLIENTS = 16
_IDLE_CONNECTIONS = {"pool_max_idle_per_host": "32", "pool_idle_timeout": "15s"}


class WebFolder:
    """A web folder. Its URL's query, and the user's headers, are sent with the request for each of its files."""

    def __init__(self, label: str, folder_url: str, options: Mapping[str, Any]) -> None:
        self.label = label
        self.folder_url = folder_url
        self.client_options = obstore_client.client_options(folder_url, options)
        obstore_client.connect(label, folder_url, {**options, "client_options": self.client_options})  # to check them
        self.headers = {name.lower(): value for name, value in self.client_options.pop("default_headers", {}).items()}
        self.spellings: dict[str, str] = {}  # by key: how the user wrote the name in its URL
        self.escapes_slashes = False
        self.final_addresses: dict[str, Address] = {}  # by key: where its redirects last led
        self._make_clients()

    def _make_clients(self) -> None:
        """Make what no other process can use, and so is not pickled."""
        self._http = HttpClient(self.client_options)
        self._bulk_clients: dict[str, Any] = {}  # by URL, the least recently used first
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._make_clients()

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
        raise make_error(CannotListError, location, cause)

    def get(self, request: ObjectRequest, waiter: Waiter) -> ObjectResponse:
        obstore_client.refuse_forked_child()
        if request.is_bulk and (in_bulk := self._get_in_bulk(request, waiter)):
            return in_bulk
        response = self._follow(request, waiter)
        if response.status not in (HTTPStatus.OK, HTTPStatus.PARTIAL_CONTENT):
            raise error_for_status(request.location, response.status, response.headers)
        self.final_addresses[request.key] = response.address
        return _parse_response(request, response)

    def _first_address(self, request: ObjectRequest, waiter: Waiter) -> Address:
        """Where a request goes before any redirect."""
        return Address(self.url(request.key), self.headers)

    def _follow(self, request: ObjectRequest, waiter: Waiter) -> HttpResponse:
        return self._get_from(self._first_address(request, waiter), request, waiter)

    def _get_from(self, address: Address, request: ObjectRequest, waiter: Waiter) -> HttpResponse:
        headers = {"if-match": request.if_match} if request.if_match else {}
        start, stop = request.range or (0, 0)
        if request.range:
            headers["range"] = f"bytes={start}-{stop - 1}"
        return self._http.request("GET", address, headers, request.location, waiter, stop - start)

    def _get_in_bulk(self, request: ObjectRequest, waiter: Waiter) -> ObjectResponse | None:
        """GET through obstore, from where the redirects last led. None if they have to be followed again."""
        address = self.final_addresses.get(request.key)
        if address is None:
            return None
        base, _, query = address.url.partition("#")[0].partition("?")
        folder, _, name = base.rpartition("/")
        if _PLAIN_NAME.fullmatch(name):  # then its siblings share the client
            address = address._replace(url=f"{folder}?{query}" if query else folder)
        else:
            name = ""
        client = self._bulk_client(address)
        try:
            return obstore_client.get(client, name, request, waiter)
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
        return obstore_client.connect(self.label, address.url, options)


class HubCommit(WebFolder):
    """A commit on the Hub, which rate-limits its redirects. Each file is resolved once, and again on expiry."""

    def _make_clients(self) -> None:
        super()._make_clients()
        self._resolved: dict[str, Address] = {}
        self._resolving: dict[str, threading.Lock] = {}

    def _follow(self, request: ObjectRequest, waiter: Waiter) -> HttpResponse:
        expired = None
        for _ in range(2):
            address = self._resolve(request, waiter, expired)
            response = self._get_from(address, request, waiter)
            if response.status not in _EXPIRED or address.url == self.url(request.key):
                return response
            expired = address
            waiter.retries += 1
        response = super()._follow(request, waiter)  # some mirrors sign a URL for the HEAD alone
        self._resolved[request.key] = response.address
        return response

    def _resolve(self, request: ObjectRequest, waiter: Waiter, expired: Address | None = None) -> Address:
        """Find a file's signed URL, with one HEAD for all threads. A ranged GET might get one for its range alone."""
        lock = self._resolving.setdefault(request.key, threading.Lock())
        while not lock.acquire(timeout=TICK_SECONDS / 2):
            waiter.sleep(0)
        try:
            if self._resolved.get(request.key, expired) is expired:
                response = self._http.request(
                    "HEAD", self._first_address(request, waiter), {}, request.location, waiter
                )
                if response.status >= HTTPStatus.BAD_REQUEST:
                    raise error_for_status(request.location, response.status, response.headers)
                self._resolved[request.key] = response.address
            return self._resolved[request.key]
        finally:
            lock.release()


def _parse_response(request: ObjectRequest, response: HttpResponse) -> ObjectResponse:
    if response.status == HTTPStatus.PARTIAL_CONTENT:
        content_range = _CONTENT_RANGE.fullmatch(response.headers.get("content-range", "").strip())
        if content_range is None:
            raise make_error(RangeIgnoredError, request.location, IGNORES_RANGE)
        first, last, size = map(int, content_range.groups())
        sent = ByteRange(first, last + 1)
    else:
        length = response.headers.get("content-length", "")
        size = int(length) if re.fullmatch(r"\d{1,19}", length) else len(response.body)
        sent = ByteRange(0, size)
        if size > SMALL_BYTES and sent != request.range:  # a small file may come whole
            raise make_error(RangeIgnoredError, request.location, IGNORES_RANGE)
    etag = response.headers.get("etag")
    modified = 0 if etag else parse_date(response.headers.get("last-modified", ""))
    return ObjectResponse(ObjectVersion(size, etag, modified), sent, response.body)
