"""Requests through Python's own HTTP client.

Unlike obstore, it shows a response's headers and lets us choose what a redirect carries. But it takes the GIL for each
16 KiB of TLS, which is too slow for weights. urllib3 and httpx would write signed URLs to the log.
"""

from __future__ import annotations

import base64
import functools
import http.client
import ipaddress
import re
import socket
import ssl
import threading
import time
import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple
from urllib.parse import SplitResult, quote, unquote, urljoin, urlsplit
from urllib.request import getproxies_environment

from gpuload.storage.messages import SMALL_BYTES
from gpuload.storage.remote.failures import KEEPS_BREAKING, TIMED_OUT, TransientError, make_error
from gpuload.storage.waiting import Waiter, in_background

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_MOST_IDLE_CONNECTIONS = 64
_CHUNK_BYTES = 256 << 10
_PORTS = {"http": 80, "https": 443}
_UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "mil": 1e-3, "mon": 2.6e6, "M": 2.6e6}  # by how their names begin
_UNITS |= {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800, "y": 3.2e7}


class Address(NamedTuple):
    """A URL, and the headers that only its origin may see."""

    url: str
    headers: Mapping[str, Any]


class HttpResponse(NamedTuple):
    """The last response to a request, whatever its status."""

    status: int
    headers: dict[str, str]  # in lower case
    body: bytes  # empty if it is longer than was asked for
    address: Address  # where it came from


class HttpClient:
    """An HTTP client that takes obstore's `client_options`, and keeps its connections for the next request."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self._idle: deque[tuple[WebOrigin, http.client.HTTPConnection]] = deque()
        self._lock = threading.Lock()
        weakref.finalize(self, _close_all, self._idle)

    def request(
        self,
        method: str,
        address: Address,
        headers: Mapping[str, str],
        subject: str,
        waiter: Waiter,
        most_bytes: int = 0,
    ) -> HttpResponse:
        """Make a request, and follow its redirects. A HEAD stops where it would leave the first origin.

        `headers` go to any host. `subject` names the object in messages, and `most_bytes` bounds the body.
        """
        for _ in range(_MOST_REDIRECTS):
            response = self._request_once(method, address, headers, subject, waiter, most_bytes)
            if response.status not in _REDIRECTS or "location" not in response.headers:
                return response
            target = self._redirect_target(address, response.headers["location"], subject)
            if method == "HEAD" and origin_of(target.url) != origin_of(address.url):
                return response._replace(address=target)
            address = target
        raise make_error(OSError, subject, f"the server redirects more than {_MOST_REDIRECTS} times; check the URL")

    def _redirect_target(self, address: Address, location: str, subject: str) -> Address:
        schemes = ("https", "http") if is_true(self.options["allow_http"]) else ("https",)
        with suppress(ValueError):  # whose message would quote the URL
            url = urljoin(address.url, escape_url(location.encode("latin-1")))
            origin = origin_of(url)
            if origin.scheme in schemes and origin.host:
                return Address(url, address.headers if origin == origin_of(address.url) else {})
        raise make_error(OSError, subject, f"the server redirects to what is no {' or '.join(schemes)} URL")

    def _request_once(
        self, method: str, address: Address, headers: Mapping[str, str], subject: str, waiter: Waiter, most_bytes: int
    ) -> HttpResponse:
        waiter.raise_if_cancelled()
        proxy = proxy_for(address.url, self.options)
        if proxy and proxy.scheme != "http":  # this client would send its login without TLS
            raise make_error(OSError, subject, "gpuload needs an http:// proxy for this request; set one, or NO_PROXY")
        exchange = _Exchange(self, method, address, headers, most_bytes)
        try:
            outcome = in_background(lambda: exchange.run(proxy), waiter)
        finally:
            exchange.drop()
        if isinstance(outcome, HttpResponse):
            return outcome
        raise _translate_error(subject, outcome)

    def take_idle(self, origin: WebOrigin) -> http.client.HTTPConnection | None:
        with self._lock:
            for entry in reversed(self._idle):
                if entry[0] == origin:
                    self._idle.remove(entry)
                    return entry[1]
        return None

    def keep_idle(self, origin: WebOrigin, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle.append((origin, connection))
            if len(self._idle) > _MOST_IDLE_CONNECTIONS:
                _, oldest = self._idle.popleft()
                oldest.close()

    def connect(self, origin: WebOrigin, proxy: SplitResult | None) -> http.client.HTTPConnection:
        host, port = (proxy.hostname or "", proxy.port or 80) if proxy else (origin.host, origin.port)
        timeout = _parse_duration(self.options["connect_timeout"])
        if origin.scheme == "http":
            connection = http.client.HTTPConnection(host, port, timeout=timeout)
        else:
            with self._lock:
                context = self._tls
            connection = http.client.HTTPSConnection(host, port, timeout=timeout, context=context)
            if proxy:
                connection.set_tunnel(origin.host, origin.port, proxy_login(proxy))
        connection.connect()
        connection.sock.settimeout(_parse_duration(self.options["read_timeout"]))
        return connection

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Python 3.13 would refuse private CAs that obstore accepts
        for name in "root_certificate", "proxy_ca_certificate":
            if pem := self.options.get(name):
                context.load_verify_locations(cadata=pem if isinstance(pem, str) else pem.decode())
        if is_true(self.options.get("allow_invalid_certificates")):
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        return context


class _Exchange:
    """One request and its response, on a thread of their own. The thread that waits for them can hang up."""

    def __init__(
        self, client: HttpClient, method: str, address: Address, headers: Mapping[str, str], most_bytes: int
    ) -> None:
        self.client = client
        self.method = method
        self.address = address
        self.headers = {"user-agent": client.options.get("user_agent", "gpuload"), **address.headers, **headers}
        self.most_bytes = max(most_bytes, SMALL_BYTES)  # an unwanted body is read too, to keep the connection
        self.lock = threading.Lock()  # so that no socket is shut down once it is closed, or is another request's
        self.socket: socket.socket | None = None
        self.is_dropped = False

    def drop(self) -> None:
        with self.lock, suppress(OSError):
            self.is_dropped = True
            if self.socket:
                socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # below TLS, which is in use on the other thread

    def run(self, proxy: SplitResult | None) -> HttpResponse | Exception:
        origin = origin_of(self.address.url)
        try:
            if idle := self.client.take_idle(origin):
                with suppress(ConnectionError, ssl.SSLEOFError):  # the server has closed it meanwhile
                    return self._send(idle, origin, proxy)
            if self.is_dropped:
                raise ConnectionAbortedError
            return self._send(self.client.connect(origin, proxy), origin, proxy)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return error.with_traceback(None)

    def _send(
        self, connection: http.client.HTTPConnection, origin: WebOrigin, proxy: SplitResult | None
    ) -> HttpResponse:
        parts = urlsplit(self.address.url)
        target = parts._replace(scheme="", netloc="", path=parts.path or "/", fragment="").geturl()
        headers = self.headers
        if proxy and origin.scheme == "http":
            target = parts._replace(fragment="").geturl()
            headers = headers | proxy_login(proxy)

        response = None
        is_reusable = False
        try:
            with self.lock:
                if self.is_dropped:
                    raise ConnectionAbortedError
                self.socket = connection.sock
            connection.request(self.method, target, headers=headers)
            response = connection.getresponse()
            body, is_whole = self._read(response)
            is_reusable = is_whole and not response.will_close
            received = {name.lower(): value for name, value in response.getheaders()}
            return HttpResponse(response.status, received, body, self.address)
        finally:
            with self.lock:
                self.socket = None
            if response:
                response.close()
            if is_reusable and not self.is_dropped:
                self.client.keep_idle(origin, connection)
            else:
                connection.close()

    def _read(self, response: http.client.HTTPResponse) -> tuple[bytes, bool]:
        """Read a body, and say whether that was all of it."""
        if (response.length or 0) > self.most_bytes:
            return b"", False
        deadline = time.monotonic() + _parse_duration(self.client.options["timeout"])
        body = []
        room = self.most_bytes
        while room >= 0 and (chunk := response.read1(_CHUNK_BYTES)):
            if time.monotonic() > deadline:
                raise TimeoutError
            body.append(chunk)
            room -= len(chunk)
        if response.length:
            raise http.client.IncompleteRead(b"")
        return b"".join(body), room >= 0


class WebOrigin(NamedTuple):
    """What two URLs must share for one's secrets to go to the other."""

    scheme: str
    host: str
    port: int | None


def origin_of(url: str) -> WebOrigin:
    parts = urlsplit(url)
    return WebOrigin(parts.scheme, parts.hostname or "", parts.port or _PORTS.get(parts.scheme))


def escape_url(url: str | bytes) -> str:
    """Escape a URL's spaces and non-ASCII letters, and leave the escapes that it has as they are."""
    return quote(url, safe="%/:?#[]@!$&'()*+,;=~|^")


def basic_login(login: str) -> str:
    """The value of an authorization header, from the "user:password" of a URL."""
    return "Basic " + base64.b64encode(unquote(login).encode()).decode()


def is_true(setting: object) -> bool:
    """Whether a setting, which may be a bool or text from the environment, is on."""
    return str(setting).lower() in ("true", "1", "yes", "y", "on")


def proxy_for(url: str, options: Mapping[str, Any]) -> SplitResult | None:
    """The proxy that the client options, or else the environment, name for a URL."""
    parts = urlsplit(url)
    if options.get("proxy_url"):
        proxy, excluded = options["proxy_url"], options.get("proxy_excludes", "")
    else:
        proxies = getproxies_environment()
        proxy, excluded = proxies.get(parts.scheme) or proxies.get("all"), proxies.get("no", "")
    if not proxy or any(_covers(entry.strip(), parts.hostname or "") for entry in excluded.split(",")):
        return None
    return urlsplit(proxy if "://" in proxy else f"http://{proxy}")


def _covers(entry: str, host: str) -> bool:
    """Whether an entry of NO_PROXY names the host: as itself, by its domain, or by its network."""
    with suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry, strict=False)
    return entry == "*" or f".{host}".endswith(f".{entry.lstrip('.').lower()}")


def proxy_login(proxy: SplitResult) -> dict[str, str]:
    """The header for the login in a proxy's URL, if it has one."""
    login, _, _ = proxy.netloc.rpartition("@")
    return {"proxy-authorization": basic_login(login)} if login else {}


def _parse_duration(duration: str | timedelta) -> float:
    """The seconds in a duration such as "2h 37min", which obstore has found valid."""
    if isinstance(duration, timedelta):
        return duration.total_seconds()
    total = 0.0
    for count, unit in re.findall(r"([\d.]+)\s*([A-Za-z]+)", duration):
        total += float(count) * next((seconds for start, seconds in _UNITS.items() if unit.startswith(start)), 1e-9)
    return total


def _translate_error(subject: str, error: Exception) -> TransientError:
    if isinstance(error, TimeoutError):
        return TransientError(make_error(TimeoutError, subject, TIMED_OUT), is_unreachable=True)
    if isinstance(error, http.client.IncompleteRead | ConnectionResetError):
        return TransientError(make_error(ConnectionError, subject, KEEPS_BREAKING))
    reason = "the host's name is unknown" if isinstance(error, socket.gaierror) else type(error).__name__
    return TransientError(make_error(ConnectionError, subject, f"the request failed ({reason})"), is_unreachable=True)


def _close_all(idle: deque[tuple[WebOrigin, http.client.HTTPConnection]]) -> None:
    for _, connection in list(idle):
        connection.close()
