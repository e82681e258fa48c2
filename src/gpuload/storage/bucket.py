"""A bucket of S3, GCS or Azure, as a `Backend`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from gpuload.storage import clients, credentials, gate, native
from gpuload.storage.failures import RedirectedError, status_of
from gpuload.storage.http_client import Address, HttpClient
from gpuload.storage.messages import Listing, Request, Response
from gpuload.storage.waiting import Result, Waiter, in_background
from gpuload.storage.web import Web

# obstore reads these from AWS_PROXY_URL and the like, but forgets them once it is given any client option.
_CLIENT_VARIABLES = ("proxy_url", "proxy_ca_certificate", "proxy_excludes", "allow_invalid_certificates", "user_agent")
# Where a client that was given no credentials may fetch them, besides any URL among its settings.
_CREDENTIAL_URLS = {
    "s3": ["http://169.254.169.254", "http://169.254.170.2", "https://sts.{region}.amazonaws.com"],
    "gs": [
        "http://169.254.169.254",
        "http://metadata.google.internal",
        "https://oauth2.googleapis.com",
        "https://accounts.google.com",
    ],
    "az": ["http://169.254.169.254", "https://login.microsoftonline.com"],
}
_GIVEN_CREDENTIALS = {"access_key_id", "bearer_token", "token", "sas_key", "sas_token", "account_key"}
_GIVEN_CREDENTIALS |= {"credential_provider"}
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
    """An obstore client that takes no secret to another origin. Without an endpoint, it trusts the cloud's own."""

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

        options["client_options"] = self.client_options
        if self.endpoint and self._sends_a_secret():
            self.client = gate.connect(root_url, root_url, options, [self.endpoint, *self._credential_urls()])
        else:
            self.client = clients.connect(root_url, root_url, options)

    def _sends_a_secret(self) -> bool:
        """A plain S3 key is not sent. It only signs each request."""
        names = self.settings.keys()
        is_plain_key = "access_key_id" in names and not names & {"session_token", "token", "credential_provider"}
        return bool(self.client_options.get("default_headers")) or (self.is_signed and not is_plain_key)

    def _credential_urls(self) -> list[str]:
        if not self.is_signed or self.settings.keys() & _GIVEN_CREDENTIALS:
            return []
        values = [str(value) for name, value in self.settings.items() if name != "proxy_url"]
        urls = [value for value in values if re.match("https?://", value)]
        return urls + [url.format(region=self.region) for url in _CREDENTIAL_URLS[self.scheme]]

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
