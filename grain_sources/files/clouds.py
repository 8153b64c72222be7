"""Turns `storage_options`, as s3fs, gcsfs and adlfs name them, into obstore's settings.

botocore and google-auth find the credentials, since obstore reads no AWS profile or SSO login, and has no anonymous
fallback. Their stores always get a provider: without one, obstore asks a metadata server even if told not to sign.
"""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from viewgrain.grain_sources.files.clients import Refusal

WRONG_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_AWS_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_S3_ENCRYPTION = {"ServerSideEncryption": "aws_server_side_encryption", "SSEKMSKeyId": "aws_sse_kms_key_id"}
_AZURE_KEYS = ("account_name", "account_key", "sas_token", "tenant_id", "client_id", "client_secret")
_AZURE_CONNECTION = {
    "AccountName": "account_name",
    "AccountKey": "account_key",
    "SharedAccessSignature": "sas_token",
    "BlobEndpoint": "endpoint",
}

OPTIONS: dict[str, tuple[str, ...]] = {
    "s3": (
        *("key", "secret", "token", "username", "password", "anon", "profile"),
        *("endpoint_url", "region_name", "use_ssl", "requester_pays"),
        *(f"client_kwargs.{name}" for name in ("region_name", "endpoint_url", "use_ssl", "verify", *_AWS_KEYS)),
        *(f"config_kwargs.{name}" for name in ("region_name", "signature_version", "s3.addressing_style")),
        *(f"s3_additional_kwargs.{name}" for name in _S3_ENCRYPTION),
    ),
    "gs": ("token", "anon", "project", "access", "endpoint_url", "requester_pays"),
    "az": (*_AZURE_KEYS, "connection_string", "anon", "endpoint_url"),
}
"""The options that each scheme takes. A dot leads into a nested dict."""


class Settings(NamedTuple):
    store: str
    """The name of obstore's class."""
    config: dict[str, Any]
    client_options: dict[str, Any]
    credentials: Callable[[], dict[str, Any]] | None
    """Returns credentials that are valid now. With None, obstore finds them."""
    own_address: str | None
    """The bucket's URL, if it is not on the cloud's own servers."""
    renew: Callable[[Refusal, dict[str, Any]], None] = lambda refusal, learned: None
    """Prepares for a new client, after this one's token or region was refused."""


def _renewed(**given: Any) -> dict[str, Any]:
    """obstore asks again five minutes before expiry. So this has it ask each minute, and the libraries renew."""
    credentials = {name: value and value.strip() for name, value in given.items()}
    if not all(value.isprintable() for value in credentials.values() if value):  # obstore would panic.
        raise ValueError("a key or token has several lines. Give a key file by its path, or as a dict")
    return credentials | {"expires_at": datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=6)}


def s3(bucket: str, options: Mapping[str, Any], learned: Mapping[str, Any]) -> Settings:
    import botocore.config
    import botocore.exceptions
    import botocore.session

    session = botocore.session.Session(profile=options.get("profile"))
    given = {**options, **options.get("config_kwargs", {})}
    given |= {name: value for name, value in options.get("client_kwargs", {}).items() if value is not None}
    if given.get("signature_version") not in (None, "s3v4", "v4"):
        raise ValueError("signature_version must be 's3v4'. Leave it out, and for unsigned requests pass anon=True.")
    keys = options.get("key") or options.get("username"), options.get("secret") or options.get("password")
    key, secret, token = map(given.get, _AWS_KEYS, (*keys, options.get("token")))
    if key and not secret:
        raise ValueError("storage_options has a key without its secret. Add secret.")
    if key:
        session.set_credentials(key, secret, token)
    credentials = None if options.get("anon") else session.get_credentials()
    # This client resolves the endpoint and the region, from the options, the environment and the profile.
    client = session.create_client(
        "s3",
        learned.get("region") or given.get("region_name"),
        use_ssl=given.get("use_ssl", True),
        verify=given.get("verify"),
        endpoint_url=given.get("endpoint_url") or None,
        config=botocore.config.Config(signature_version=botocore.UNSIGNED, s3=given.get("s3")),
    )
    endpoint, style = client.meta.endpoint_url.rstrip("/"), (client.meta.config.s3 or {}).get("addressing_style")
    region = (client.meta.region_name or "aws-global").replace("aws-global", "us-east-1")
    # The global host sends a new bucket's requests on with a 307, which loses their signature.
    endpoint = endpoint.replace("://s3.amazonaws.com", f"://s3.{region}.amazonaws.com")
    suits_a_host_name = endpoint.endswith(".amazonaws.com") and re.fullmatch("[a-z0-9-]+", bucket)
    if is_hosted := style == "virtual" or bool(style != "path" and suits_a_host_name):
        endpoint = endpoint.replace("://", f"://{bucket}.")
    encryption = options.get("s3_additional_kwargs", {})
    config = {own: encryption[name] for name, own in _S3_ENCRYPTION.items() if encryption.get(name)} | {
        "endpoint": endpoint,
        "aws_endpoint_url_s3": endpoint,  # The environment's value for this would otherwise win.
        "region": region,
        "virtual_hosted_style_request": is_hosted,
        "request_payer": bool(options.get("requester_pays")),
        "skip_signature": credentials is None,
        "disable_bulk_delete": True,  # Some servers lack it, and access to a prefix may not cover it.
    }
    verify = given.get("verify", session.get_config_variable("ca_bundle"))
    tls: dict[str, Any] = {"allow_invalid_certificates": verify is False}
    tls |= {"root_certificate": Path(verify).read_bytes()} if isinstance(verify, str | os.PathLike) else {}

    def current() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3] if credentials else ("", "", None)
        return _renewed(access_key_id=key, secret_access_key=secret, token=token)

    def renew(refusal: Refusal, learned: dict[str, Any]) -> None:
        if refusal.status == 301 or refusal.code in WRONG_REGION:
            try:
                reply = client.head_bucket(Bucket=bucket)
            except botocore.exceptions.ClientError as error:  # A denial names the region too.
                reply = error.response
            learned["region"] = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")

    own_address = None if ".amazonaws.com" in endpoint else endpoint if is_hosted else f"{endpoint}/{bucket}"
    return Settings("S3Store", config, tls, current, own_address, renew)


def gs(bucket: str, options: Mapping[str, Any], learned: Mapping[str, Any]) -> Settings:
    from google.auth.exceptions import RefreshError
    from google.auth.transport.requests import Request

    scopes = [f"https://www.googleapis.com/auth/devstorage.{options.get('access', 'full_control')}"]
    credentials: Any
    credentials, project = _google_credentials("anon" if options.get("anon") else options.get("token"), scopes)
    config: dict[str, Any] = {"skip_signature": credentials is None}
    if endpoint := options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST"):
        config["base_url"] = (endpoint if "://" in endpoint else f"http://{endpoint}").rstrip("/")
    headers = {}
    if payer := options.get("requester_pays"):
        if not (project := payer if isinstance(payer, str) else options.get("project") or project):
            raise ValueError("requester_pays needs a project to bill. Add project to storage_options.")
        headers["x-goog-user-project"] = project

    def current() -> dict[str, Any]:
        if credentials and not credentials.valid:
            credentials.refresh(Request())
        return _renewed(token=credentials.token if credentials else "")

    def renew(refusal: Refusal, learned: dict[str, Any]) -> None:
        if credentials is options.get("token") and credentials:  # A new client would get the same object.
            with contextlib.suppress(RefreshError):
                credentials.refresh(Request())

    own_address = f"{config['base_url']}/{bucket}" if endpoint else None
    return Settings("GCSStore", config, {"default_headers": headers}, current, own_address, renew)


def _google_credentials(token: Any, scopes: list[str]) -> tuple[Any, str | None]:
    """Returns the credentials that gcsfs's `token` stands for, or None for anonymous access, and their project."""
    import google.auth
    from google.auth import compute_engine, exceptions
    from google.oauth2 import credentials, service_account

    if token in ("cache", "browser"):
        raise ValueError(f"token={token!r} is not supported. Run `gcloud auth application-default login`, and omit it.")
    if token in (None, "google_default"):
        with contextlib.suppress(*() if token else [exceptions.DefaultCredentialsError]):
            return google.auth.default(scopes)
    if token in (None, "anon"):
        return None, None
    if token == "cloud":
        return compute_engine.Credentials(), None
    if isinstance(token, str | os.PathLike):
        if not (os.path.exists(token) or os.fspath(token).endswith(".json")):
            return credentials.Credentials(token), None
        token = json.loads(Path(token).read_bytes())
    if not isinstance(token, Mapping):
        return token, None
    if "private_key" in token:
        return service_account.Credentials.from_service_account_info(token, scopes=scopes), token.get("project_id")
    return credentials.Credentials.from_authorized_user_info(token), token.get("quota_project_id")


def az(bucket: str, options: Mapping[str, Any], learned: Mapping[str, Any]) -> Settings:
    parts = (part.partition("=") for part in options.get("connection_string", "").split(";"))
    config = {_AZURE_CONNECTION[name]: value for name, _, value in parts if name in _AZURE_CONNECTION}
    config |= {name: options[name] for name in _AZURE_KEYS if name in options}
    config |= {"endpoint": options["endpoint_url"]} if "endpoint_url" in options else {}
    if not (config.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
        raise ValueError("az:// needs the storage account. Add account_name or connection_string to storage_options.")
    own_address = f"{config['endpoint'].rstrip('/')}/{bucket}" if "endpoint" in config else None
    if options.get("anon"):
        return Settings("AzureStore", config | {"skip_signature": True}, {}, lambda: _renewed(token=""), own_address)
    return Settings("AzureStore", config, {}, None, own_address)
