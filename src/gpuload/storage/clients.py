"""Make an obstore client: its timeouts, its retries and its credentials. Only this module imports obstore."""

import importlib.util
import os
import re
from collections.abc import Mapping
from typing import Any

# obstore's own default is 30 s for a whole body, which a slow link shared by 32 requests would miss.
_TIMEOUTS = {"read_timeout": "30s", "timeout": "30m"}

# obstore's S3 settings, in lower case and without "aws_".
_CREDENTIAL_SETTINGS = {"access_key_id", "skip_signature", "web_identity_token_file", "credential_provider"}
_REGION_SETTINGS = {"region", "default_region"}
_ENDPOINT_SETTINGS = {"endpoint", "endpoint_url", "endpoint_url_s3"}

_SHORTEST_SECRET = 4  # blanking out a shorter value would only garble a message

_owner_pid: int | None = None  # the process that started obstore's threads


def refuse_forked_child() -> None:
    """A fork leaves obstore's threads behind. A request would hang, and take its parent's next one with it."""
    global _owner_pid
    if _owner_pid not in (None, os.getpid()):
        cause = "this process was forked from one that had read a URL, so it cannot read one itself"
        raise RuntimeError(f"{cause}; start it with multiprocessing's 'spawn' or 'forkserver' method")
    _owner_pid = os.getpid()


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def connect(label: str, url: str, storage_options: Mapping[str, Any]) -> Any:
    """A client for a bucket or a web folder. `label` names it in messages, since the other two may hold secrets."""
    try:
        from obstore import store as stores
    except ImportError as error:
        raise ImportError("reading a URL needs obstore: pip install 'gpuload[remote]'") from error

    options = _with_defaults(url, storage_options)
    try:
        if is_http(url):  # `from_url` would take a cloud's host for a bucket, and look for credentials
            return stores.HTTPStore.from_url(url, **options)
        if url.startswith("s3://"):
            options = _from_aws_profile(options) | options
        return stores.from_url(url, **options)
    except Exception as error:
        first_line, _, _ = str(error).partition("\n")
        cause = _without_secrets(first_line, [url, *storage_options.values()])
    # Raised out here, the error does not carry obstore's own as its context.
    raise ValueError(f"{label}: check storage_options and the environment: {cause}")


def _with_defaults(url: str, storage_options: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(storage_options)
    allow_http = not url.startswith("https://")  # a bucket's endpoint is plain HTTP only if the user sets one that is
    options["client_options"] = {"allow_http": allow_http} | _TIMEOUTS | dict(options.get("client_options") or {})
    options["retry_config"] = {"max_retries": 0}  # ours can be counted and cancelled
    return options


def _without_secrets(text: str, secrets: list[object]) -> str:
    for secret in secrets:
        if isinstance(secret, str) and len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "...")
    return re.sub(r"\?\S+", "?...", text)


def _from_aws_profile(options: Mapping[str, Any]) -> dict[str, Any]:
    """The settings in ~/.aws, which obstore reads only through boto3. Options and the environment come first."""
    given = _given_s3_settings(options)
    if given & _CREDENTIAL_SETTINGS or not importlib.util.find_spec("boto3"):
        return {}
    import botocore.session  # type: ignore[import-untyped, unused-ignore]
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    if not profile or session.get_credentials() is None:
        return {}
    settings = {"credential_provider": Boto3CredentialProvider(session)}
    if "region" in profile and not given & _REGION_SETTINGS:
        settings["region"] = profile["region"]
    if "endpoint_url" in profile and not given & _ENDPOINT_SETTINGS:
        settings["endpoint"] = profile["endpoint_url"]
    return settings


def _given_s3_settings(options: Mapping[str, Any]) -> set[str]:
    """The names of the settings that the options or the environment already hold."""
    keys = list(options)
    keys += options.get("config") or []
    keys += [variable for variable in os.environ if variable.startswith("AWS_")]
    return {key.lower().removeprefix("aws_") for key in keys}
