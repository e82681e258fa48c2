"""A bucket of S3, GCS or Azure, as a `Backend`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from gpuload.storage.remote import credentials, gate, obstore_client
from gpuload.storage.remote.backend import Listing, ObjectRequest, ObjectResponse
from gpuload.storage.remote.failures import RedirectedError, status_of
from gpuload.storage.remote.http_client import Address, HttpClient, is_true
from gpuload.storage.remote.web import WebFolder
from gpuload.storage.waiting import Result, Waiter, call_in_background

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
    """A bucket, whose requests obstore signs and makes."""

    def __init__(self, root_url: str, options: Mapping[str, Any]) -> None:
        self.root_url = root_url
        self.scheme, _, self.name = root_url.partition("://")
        self.options = dict(options)
        self._client: _BucketClient | None = None
        self.client()  # before threads race to make it

    def __getstate__(self) -> dict[str, Any]:
        """Another process makes its own client."""
        return vars(self) | {"_client": None}

    def client(self) -> _BucketClient:
        obstore_client.refuse_forked_child()
        if self._client is None:
            self._client = call_in_background(lambda: _BucketClient(self.root_url, self.options))
        return self._client

    def url(self, key: str) -> str:
        client = self.client()
        account = client.settings.get("account_name", "")
        return f"{client.endpoint or self.scheme}/{account}/{self.name}/{quote(key)}"

    def get(self, request: ObjectRequest, waiter: Waiter) -> ObjectResponse:
        return self._call_in_its_region(lambda client: client.get(request, waiter), waiter)

    def list(self, folder: str, location: str, waiter: Waiter) -> Listing:
        return self._call_in_its_region(lambda client: client.list(folder, location, waiter), waiter)

    def _call_in_its_region(self, call: Callable[[_BucketClient], Result], waiter: Waiter) -> Result:
        """S3 turns away a request that is signed for another region than the bucket's, and says which that is."""
        client = self.client()
        try:
            return call(client)
        except OSError as error:
            if self.scheme != "s3" or status_of(error) not in _WRONG_REGION:
                raise
            region = client.ask_for_region(self.name, waiter)
            if region in (None, client.region):
                raise
        others = _without_region(self.options) | {"config": _without_region(self.options.get("config") or {})}
        self.options = others | {"region": region}
        self._client = None
        waiter.retries += 1
        return call(self.client())


def _without_region(options: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name in options if credentials.short_name("s3", name) not in credentials.S3_REGIONS]
    return {name: options[name] for name in names}


class _BucketClient:
    """An obstore client that takes no secret to another origin. Without an endpoint, it trusts the cloud's own."""

    def __init__(self, root_url: str, options: Mapping[str, Any]) -> None:
        self.root_url = root_url
        self.scheme, _, _ = root_url.partition("://")
        options = {**credentials.find(root_url, options), **options}
        self.settings = credentials.settings_of(self.scheme, options)
        self.endpoint = _first_of(self.settings, credentials.ENDPOINTS)
        self.region = _first_of(self.settings, credentials.S3_REGIONS) or "us-east-1"
        from_variables = {name: self.settings[name] for name in _CLIENT_VARIABLES if name in self.settings}
        self.client_options = from_variables | obstore_client.client_options(root_url, options)
        self.is_signed = not is_true(self.settings.get("skip_signature"))
        self.presigned: _PresignedBucket | None = None

        options["client_options"] = self.client_options
        if self.endpoint and self._sends_a_secret():
            self.obstore = gate.connect(root_url, root_url, options, [self.endpoint, *self._credential_urls()])
        else:
            self.obstore = obstore_client.connect(root_url, root_url, options)

    def _sends_a_secret(self) -> bool:
        """Whether requests hold a token or a header of the user's. A plain S3 key only signs them, and is not sent."""
        names = self.settings.keys()
        is_plain_key = "access_key_id" in names and not names & {"session_token", "token", "credential_provider"}
        return bool(self.client_options.get("default_headers")) or (self.is_signed and not is_plain_key)

    def _credential_urls(self) -> list[str]:
        """Where obstore may have to fetch credentials, which the gate must then allow."""
        if not self.is_signed or self.settings.keys() & _GIVEN_CREDENTIALS:
            return []
        values = [str(value) for name, value in self.settings.items() if name != "proxy_url"]
        urls = [value for value in values if re.match("https?://", value)]
        return urls + [url.format(region=self.region) for url in _CREDENTIAL_URLS[self.scheme]]

    def list(self, folder: str, location: str, waiter: Waiter) -> Listing:
        return obstore_client.list_folder(self.obstore, folder, location, waiter)

    def get(self, request: ObjectRequest, waiter: Waiter) -> ObjectResponse:
        if self.presigned is None:
            try:
                return obstore_client.get(self.obstore, request.key, request, waiter)
            except RedirectedError:
                if self.scheme != "s3" or not self.is_signed:  # then no URL can be presigned
                    raise
            self.presigned = self.presigned or _PresignedBucket(self)
            waiter.retries += 1
        return self.presigned.get(request, waiter)

    def ask_for_region(self, bucket: str, waiter: Waiter) -> str | None:
        """Find the bucket's region, which S3 tells anyone, even as it refuses the request."""
        url = f"{self.endpoint.rstrip('/') or 'https://s3.amazonaws.com'}/{bucket}"
        response = HttpClient(self.client_options).request("HEAD", Address(url, {}), {}, self.root_url, waiter)
        region = response.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]+", region) else None  # it becomes part of a host's name


class _PresignedBucket(WebFolder):
    """An S3 server that redirects to where its objects are. It is read as a web folder of presigned URLs."""

    def __init__(self, client: _BucketClient) -> None:
        super().__init__(client.root_url, client.endpoint, {"client_options": client.client_options})
        self.signer = client.obstore

    def _first_address(self, request: ObjectRequest, waiter: Waiter) -> Address:
        return Address(obstore_client.presign(self.signer, request, timedelta(hours=1), waiter), self.headers)


def _first_of(settings: Mapping[str, Any], names: tuple[str, ...]) -> str:
    return next((str(settings[name]) for name in names if settings.get(name)), "")
