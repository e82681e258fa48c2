"""obstore clients that can reach only the origins that they were made for.

obstore follows every redirect, with the old URL's query as `Referer` and with the headers, and has no setting against
that. Only a proxy has a say in where it connects. So a client that holds a secret gets one in this process, the *gate*,
which turns other origins away and passes all else on, through the user's proxy if there is one. TLS stays end to end.
"""

import functools
import re
import resource
import secrets
import select
import socket
import socketserver
import threading
import weakref
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from gpuload.storage.remote import obstore_client
from gpuload.storage.remote.failures import GATE_CANNOT_CONNECT, GATE_REFUSES
from gpuload.storage.remote.http_client import HttpClient, WebOrigin, basic_login, origin_of, proxy_for, proxy_login

# The clouds' and the Hub's own hosts, all of whose ports and subdomains are theirs too. They skip the gate.
_CLOUD = re.compile(r".*\.(amazonaws\.com|cloudfront\.net|googleapis\.com|windows\.net|cloudflarestorage\.com|hf\.co)")
_LOGIN = re.compile(rb"(?im)^proxy-authorization: (.*)\r\n")
_PLAIN_TARGET = re.compile(rb"\A(\w+ )http://[^/]*")
_CHUNK_BYTES = 256 << 10
_DESCRIPTORS = 4096  # a request takes three, and a load makes up to 512 at once


class _Permit(NamedTuple):
    """Where one obstore client may connect."""

    origins: set[WebOrigin]
    dialer: HttpClient  # has the user's timeouts and proxy


_permits: dict[bytes, _Permit] = {}  # by a client's login, without which the gate serves nobody


def connect(label: str, url: str, options: Mapping[str, Any], allowed_urls: Sequence[str]) -> Any:
    """Make an obstore client whose requests for any origin but those of `allowed_urls` raise RedirectedError."""
    client_options = options["client_options"]
    home = origin_of(allowed_urls[0])
    is_cloud = home.scheme == "https" and home.port == 443 and _CLOUD.fullmatch(home.host)
    is_direct = is_cloud and not proxy_for(allowed_urls[0], client_options)
    login = f"gpuload:{secrets.token_hex()}"
    route = {"proxy_url": f"http://{login}@127.0.0.1:{_open_gate()}", "proxy_excludes": home.host if is_direct else ""}
    client = obstore_client.connect(label, url, {**options, "client_options": client_options | route})

    key = basic_login(login).encode()
    _permits[key] = _Permit(set(map(origin_of, allowed_urls)), HttpClient(client_options))
    weakref.finalize(client, _permits.pop, key)
    return client


@functools.cache
def _open_gate() -> int:
    """Start the proxy, for as long as the process lives, and return its port."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(_DESCRIPTORS, hard)), hard))
    server = _GateServer(("127.0.0.1", 0), _GateHandler)
    threading.Thread(target=server.serve_forever, args=[None], name="gate", daemon=True).start()
    return server.server_address[1]


class _GateServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def handle_error(self, *_: object) -> None:
        """The client sees its connection break, and reports that. A traceback could show a secret."""


class _GateHandler(socketserver.BaseRequestHandler):
    """Serves one connection. obstore uses each for one origin, and writes the head of a request in one piece."""

    def handle(self) -> None:
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        head = self.request.recv(_CHUNK_BYTES)
        method, target, _ = head.decode("latin-1").split(" ", 2)
        is_tunnel = method == "CONNECT"
        url = f"https://{target}" if is_tunnel else target
        origin = origin_of(url)
        login = _LOGIN.search(head)
        permit = _permits.get(login[1] if login else b"")
        if permit is None or origin not in permit.origins:
            return self._reply(407 if is_tunnel else GATE_REFUSES)  # of a tunnel, obstore tells no other status

        proxy = proxy_for(url, permit.dialer.options)
        next_hop = origin_of(proxy.geturl()) if proxy else origin._replace(scheme="http")  # TLS is the client's own
        try:
            connection = permit.dialer.connect(next_hop, None)
        except (OSError, ValueError):
            return self._reply(GATE_CANNOT_CONNECT)
        with closing(connection):
            if proxy or not is_tunnel:
                connection.sock.sendall(_readdress(head, proxy))
            if is_tunnel:
                if proxy and connection.sock.recv(_CHUNK_BYTES).split()[1] != b"200":
                    return self._reply(GATE_CANNOT_CONNECT)
                self._reply(200)
            self._relay(connection.sock, proxy, is_tunnel)

    def _reply(self, status: int) -> None:
        ending = "" if status == 200 else "content-length: 0\r\nconnection: close\r\n"
        self.request.sendall(f"HTTP/1.1 {status} Gate\r\n{ending}\r\n".encode())

    def _relay(self, server: socket.socket, proxy: SplitResult | None, is_tunnel: bool) -> None:
        """Copy both ways until either side hangs up. obstore keeps the time."""
        server.settimeout(None)
        poller = select.poll()
        for side in self.request, server:
            poller.register(side, select.POLLIN)
        buffer = memoryview(bytearray(_CHUNK_BYTES))
        while True:
            for descriptor, _ in poller.poll():
                source, sink = (server, self.request) if descriptor == server.fileno() else (self.request, server)
                chunk = buffer[: source.recv_into(buffer)]
                if not chunk:
                    return
                sink.sendall(chunk if is_tunnel or source is server else _readdress(bytes(chunk), proxy))


def _readdress(head: bytes, proxy: SplitResult | None) -> bytes:
    """Rewrite a request to the gate as the user's proxy, or else the server, expects it."""
    if proxy is None:
        return _LOGIN.sub(b"", _PLAIN_TARGET.sub(rb"\1", head))
    lines = "".join(f"{name}: {value}\r\n" for name, value in proxy_login(proxy).items())
    return _LOGIN.sub(lines.encode(), head)
