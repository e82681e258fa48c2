"""A bucket's settings, and the credentials that obstore finds only through the cloud's own library."""

import importlib.util
import json
import os
from collections.abc import Mapping
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any

from gpuload.storage.remote.obstore_client import settings_error

_PREFIXES = {"s3": "aws_", "gs": "google_", "az": "azure_"}

_S3_CREDENTIALS = {"access_key_id", "skip_signature", "web_identity_token_file", "credential_provider"}
S3_REGIONS = ("region", "default_region")
ENDPOINTS = ("endpoint_url_s3", "endpoint", "base_url")
# obstore asks again five minutes before the end of this, and botocore renews ten minutes before the true end.
_PROFILE_LIFETIME = timedelta(minutes=6)

_GCS_CREDENTIALS = {"service_account", "service_account_key", "service_account_path", "bearer_token"}
_GCS_CREDENTIALS |= {"skip_signature", "credential_provider"}
_GCS_FILES_THAT_OBSTORE_READS = ("service_account", "authorized_user")
_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"


def short_name(scheme: str, name: str) -> str:
    """One spelling for AWS_REGION, aws_region and region."""
    short = name.lower().removeprefix(_PREFIXES[scheme]).removeprefix("storage_")
    return "endpoint" if short == "endpoint_url" else short


def settings_of(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the environment and then the options set, by short name."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_PREFIXES[scheme].upper())}
    given = {**variables, **(options.get("config") or {}), **options}
    return {short_name(scheme, name): value for name, value in given.items()}


def find(root_url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Find further options for a bucket's client. That may take requests, which cannot be cancelled."""
    scheme, _, _ = root_url.partition("://")
    try:
        settings = settings_of(scheme, options)
        if scheme == "s3" and not settings.keys() & _S3_CREDENTIALS:
            return _from_aws_profile(settings)
        if scheme == "gs" and not settings.keys() & _GCS_CREDENTIALS:
            return _from_google_auth(settings)
        return {}
    except Exception as error:
        reported = settings_error(root_url, error, [options])
    raise reported  # out here, so that it does not carry the library's error as its context


def _from_aws_profile(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options that ~/.aws holds, unless `settings` has them already."""
    if not importlib.util.find_spec("boto3"):
        return {}
    import botocore.session  # type: ignore[import-untyped, unused-ignore]
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    if not profile or session.get_credentials() is None:
        return {}
    options = {"credential_provider": Boto3CredentialProvider(session, ttl=_PROFILE_LIFETIME)}
    if "region" in profile and not settings.keys() & S3_REGIONS:
        options["region"] = profile["region"]
    if "endpoint_url" in profile and not settings.keys() & ENDPOINTS:
        options["endpoint"] = profile["endpoint_url"]
    return options


def _from_google_auth(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options for the credential files that obstore cannot read, such as Workload Identity Federation's."""
    gclouds_own = os.path.expanduser("~/.config/gcloud/application_default_credentials.json")
    path = Path(settings.get("application_credentials", gclouds_own))
    if not path.is_file() or json.loads(path.read_bytes()).get("type") in _GCS_FILES_THAT_OBSTORE_READS:
        return {}
    auth = importlib.import_module("google.auth")
    transport = importlib.import_module("google.auth.transport.requests")
    if path == Path(os.environ.get("GOOGLE_APPLICATION_CREDENTIALS", gclouds_own)):
        credentials, _ = auth.default(scopes=[_GCS_SCOPE])
    else:
        credentials, _ = auth.load_credentials_from_file(str(path), scopes=[_GCS_SCOPE])

    def fetch_token() -> dict[str, Any]:
        credentials.refresh(transport.Request())
        expiry = credentials.expiry and credentials.expiry.replace(tzinfo=UTC)
        return {"token": credentials.token, "expires_at": expiry}

    return {"credential_provider": fetch_token}
