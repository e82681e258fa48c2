"""A bucket of S3, GCS or Azure, as a `Backend`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlsplit

from gpuload.storage import clients, credentials, native
from gpuload.storage.failures import RedirectedError, status_of
from gpuload.storage.http_client import Address, HttpClient
from gpuload.storage.messages import Listing, Request, Response
from gpuload.storage.waiting import Result, Waiter, in_background
from gpuload.storage.web import Web

# obstore reads these from AWS_PROXY_URL and the like, but forgets them once it is given any client option.
_CLIENT_VARIABLES = ("proxy_url", "proxy_ca_certificate", "proxy_excludes", "allow_invalid_certificates", "user_agent")
# Where a client may fetch credentials, besides any URL among its settings.
_CREDENTIAL_HOSTS = {
    "s3": ["169.254.0.0/16", "sts.{region}.amazonaws.com"],
    "gs": ["169.254.0.0/16", "metadata.google.internal", "oauth2.googleapis.com", "accounts.google.com"],
    "az": ["169.254.0.0/16", "login.microsoftonline.com"],
}
_WRONG_REGION = (HTTPStatus.MOVED_PERMANENTLY, HTTPStatus.BAD_REQUEST)


class Bucket:
    """Makes its requests through obstore, which signs them."""

    def __init__(self, root_url: str, options: Mapping[str, Any]) -> None:
        self.root_url = root_url
        self.scheme, _, self.name = root_url.partition("://")
        self.options = dict(options)
        self._connection: _Connection | None = None
        self.connection()  # before threads race to make it

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes its own connection."""
        return vars(self) | {"_connection": None}

    def connection(self) -> _Connection:
        clients.refuse_forked_child()
        if self._connection is None:
            self._connection = in_background(lambda: _Connection(self.root_url, self.options))
        return self._connection

    def url(self, key: str) -> str:
        connection = self.connection()
        account = connection.settings.get("account_name", "")
        return f"{connection.endpoint or self.scheme}/{account}/{self.name}/{quote(key)}"

    def get(self, request: Request, waiter: Waiter) -> Response:
        return self._in_its_region(lambda current: current.get(request, waiter), waiter)

    def list(self, folder: str, location: str, waiter: Waiter) -> Listing:
        return self._in_its_region(lambda current: native.list_folder(current.client, folder, location, waiter), waiter)

    def _in_its_region(self, call: Callable[[_Connection], Result], waiter: Waiter) -> Result:
        """S3 turns away a request that is signed for another region than the bucket's, and says which that is."""
        connection = self.connection()
        try:
            return call(connection)
        except OSError as error:
            if self.scheme != "s3" or status_of(error) not in _WRONG_REGION:
                raise
            region = connection.ask_for_region(self.name, waiter)
            if region in (None, connection.region):
                raise
        others = _without_region(self.options) | {"config": _without_region(self.options.get("config") or {})}
        self.options = others | {"region": region}
        self._connection = None
        waiter.retries += 1
        return call(self.connection())


def _without_region(options: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name in options if credentials.short_name("s3", name) not in credentials.S3_REGIONS]
    return {name: options[name] for name in names}


class _Connection:
    """An obstore client that takes no secret to another host. The clouds' own endpoints never redirect to one."""

    def __init__(self, root_url: str, options: Mapping[str, Any]) -> None:
        self.root_url = root_url
        self.scheme, _, _ = root_url.partition("://")
        options = {**_found_credentials(root_url, self.scheme, options), **options}
        self.settings = credentials.settings_of(self.scheme, options)
        self.endpoint = _first_of(self.settings, credentials.ENDPOINTS)
        self.region = _first_of(self.settings, credentials.S3_REGIONS) or "us-east-1"
        from_variables = {name: self.settings[name] for name in _CLIENT_VARIABLES if name in self.settings}
        self.client_options = from_variables | clients.client_options(root_url, options)
        self.is_signed = not clients.is_true(self.settings.get("skip_signature"))
        self.gateway: _Gateway | None = None

        could_leak = bool(self.endpoint) and self._has_secret_that_follows_redirects()
        has_proxy = clients.proxy_for(self.endpoint, self.client_options) is not None
        route = self.client_options
        if could_leak and not has_proxy:
            route = clients.confined(route, self._trusted_hosts())
        self.client = clients.connect(root_url, root_url, {**options, "client_options": route})
        if could_leak and has_proxy and self._can_presign():
            self.gateway = _Gateway(self)

    def _has_secret_that_follows_redirects(self) -> bool:
        """A header of the user's, S3's session token or Azure's SAS. A plain key goes only into `Authorization`."""
        if self.client_options.get("default_headers"):
            return True
        names = self.settings.keys()
        if self.scheme == "gs" or not self.is_signed:
            return False
        if names & {"session_token", "token", "sas_key", "sas_token", "credential_provider"}:
            return True
        return self.scheme == "s3" and "access_key_id" not in names  # a role comes with a session token

    def _trusted_hosts(self) -> list[str]:
        urls = [value for value in self.settings.values() if isinstance(value, str) and re.match("https?://", value)]
        hosts = [urlsplit(url).hostname or "" for url in urls]
        return hosts + [host.format(region=self.region) for host in _CREDENTIAL_HOSTS[self.scheme]]

    def _can_presign(self) -> bool:
        return self.scheme == "s3" and self.is_signed

    def get(self, request: Request, waiter: Waiter) -> Response:
        if self.gateway is None:
            try:
                return native.get(self.client, request.key, request, waiter)
            except RedirectedError:
                if not self._can_presign():
                    raise
            self.gateway = self.gateway or _Gateway(self)
            waiter.retries += 1
        return self.gateway.get(request, waiter)

    def ask_for_region(self, bucket: str, waiter: Waiter) -> str | None:
        """S3 tells anyone, even as it refuses the request."""
        url = f"{self.endpoint.rstrip('/') or 'https://s3.amazonaws.com'}/{bucket}"
        if self.endpoint and clients.is_true(self.settings.get("virtual_hosted_style_request")):
            url = self.endpoint
        answer = HttpClient(self.client_options).ask("HEAD", Address(url, {}), {}, self.root_url, waiter)
        region = answer.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None  # it becomes part of a host's name


class _Gateway(Web):
    """An S3 server that redirects to where its objects are. It is read as a web folder of presigned URLs."""

    def __init__(self, connection: _Connection) -> None:
        super().__init__(connection.root_url, connection.endpoint, {"client_options": connection.client_options})
        self.signer = connection.client

    def _entrance(self, request: Request, waiter: Waiter) -> Address:
        return Address(native.presign(self.signer, request, timedelta(hours=1), waiter), self.headers)


def _first_of(settings: Mapping[str, Any], names: tuple[str, ...]) -> str:
    return next((str(settings[name]) for name in names if settings.get(name)), "")


def _found_credentials(root_url: str, scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return credentials.find(scheme, credentials.settings_of(scheme, options))
    except ImportError:
        raise
    except Exception as error:
        reported = clients.invalid_settings(root_url, error, [options])
    raise reported  # out here, so that it does not carry the library's error as its context
