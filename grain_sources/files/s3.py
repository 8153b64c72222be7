"""An S3 client that takes s3fs's options. botocore finds credentials and builds requests, and `Http` sends them."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import ssl
import threading
import time
import urllib.parse
from collections.abc import Callable, Mapping
from typing import IO, Any, NamedTuple

from viewgrain.grain_sources.files.clients import Address, Client, Facts, Page, require_credentials
from viewgrain.grain_sources.files.http import Http, Refusal, Reply

_PART_BYTES, _MOST_PARTS = 2**26, 10_000
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]+)/s3/aws4_request")
_SIGNATURE_HEADERS = ("x-amz-date", "x-amz-content-sha256", "x-amz-security-token")
# These options are ignored, since they only tune the internals of s3fs or aiobotocore.
_IGNORED_OPTIONS = re.compile(
    r"default_\w+|version_aware|cache_regions|max_\w+|fixed_upload_size|local_expiry_check|asynchronous|loop|batch_size"
    r"|use_listings_cache|listings_expiry_time|skip_instance_cache|connector_args|http_session_cls"
)


class _Template(NamedTuple):
    """The URL prefix, headers and region of botocore's last GET from a bucket, for later GETs to reuse."""

    start: str
    headers: dict[str, str]
    region: str | None
    """None if the request was unsigned."""


def _effective(options: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (options or {}).items() if not _IGNORED_OPTIONS.fullmatch(name)}


class S3(Client):
    def __init__(self, timeout: float, **options: Any) -> None:
        import fsspec.config

        self._timeout, self._options = timeout, _effective(fsspec.config.conf.get("s3", {}) | options)
        self._templates: dict[str, _Template] = {}
        self._sent, self._lock = threading.local(), threading.Lock()
        self._connect(**self._options)

    def _connect(
        self,
        anon: bool = False,
        key: str | None = None,
        secret: str | None = None,
        token: str | None = None,
        username: str | None = None,
        password: str | None = None,
        endpoint_url: str | None = None,
        use_ssl: bool = True,
        requester_pays: bool = False,
        profile: str | None = None,
        session: Any = None,
        client_kwargs: Mapping[str, Any] | None = None,
        config_kwargs: Mapping[str, Any] | None = None,
        s3_additional_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        import botocore.config
        import botocore.session

        client: dict[str, Any] = {"endpoint_url": endpoint_url, "use_ssl": use_ssl, **(client_kwargs or {})}
        names, given = (
            ("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
            (key or username, secret or password, token),
        )
        keys = [client.pop(name, None) or value for name, value in zip(names, given, strict=True)]
        own = botocore.session.Session(profile=profile or (session and session.profile))
        self._renew_at = math.inf
        if session and not (keys[0] or anon):  # Only an event loop can renew an aiobotocore session's credentials.
            keys, self._renew_at = _keys_of(session), time.monotonic() + 60
        if keys[0]:
            own.set_credentials(*keys)
        credentials = None if anon else own.get_credentials()
        settings = {
            "retries": {"total_max_attempts": 1},
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            **_effective(config_kwargs),
            **({} if credentials else {"signature_version": botocore.UNSIGNED}),
        }
        s3 = own.create_client("s3", config=botocore.config.Config(**settings), **client)
        s3.meta.events.register("before-send.s3", self._send)
        verify = client.get("verify", own.get_config_variable("ca_bundle"))
        tls = functools.partial(_tls, verify, s3.meta.config.client_cert)
        self._http = Http(self._timeout, tls, s3.meta.config.proxies)
        self._extra = {**(s3_additional_kwargs or {}), **({"RequestPayer": "requester"} if requester_pays else {})}
        self._templates.clear()
        self._s3, self._credentials = s3, credentials

    def _prepare(self, address: Address) -> None:
        with self._lock:
            if time.monotonic() > self._renew_at or (self._credentials is None and "credentials" in address.learned):
                self._connect(**self._options)
        require_credentials(address, self._credentials is not None)

    def _send(self, request: Any, **event: Any) -> Any:
        from botocore.awsrequest import AWSResponse

        headers = {k: v.decode() if isinstance(v, bytes) else v for k, v in request.headers.items() if k != "Expect"}
        self._sent.request = request.url, headers
        response = self._http.send(request.method, request.url, headers, request.body)
        return AWSResponse(request.url, response.status, response.headers, response)

    def _call(self, method: str, address: Address, **arguments: Any) -> Any:
        from botocore.exceptions import ClientError, ParamValidationError

        self._prepare(address)
        (bucket, _, key), meta = address.text.partition("/"), self._s3.meta
        takes = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        arguments |= {name: value for name, value in (self._extra | {"Key": key}).items() if name in takes}
        try:
            return getattr(self._s3, method)(Bucket=bucket, **arguments)
        except ParamValidationError:
            raise Refusal(400, "for an invalid name or option") from None
        except ClientError as error:
            about, code = error.response["ResponseMetadata"], str(error.response.get("Error", {}).get("Code"))
            if about["HTTPStatusCode"] == 403 and self._credentials is None and not self._options.get("anon"):
                self._renew_at = 0  # The search for credentials may have failed transiently, so repeat it.
            raise Refusal(about["HTTPStatusCode"], code if code.isalpha() else "", about["HTTPHeaders"]) from None

    def get(self, address: Address, headers: dict[str, str]) -> Reply:
        """Sends a GET, bypassing botocore's client where possible, since that takes as long as decoding a photo.

        botocore makes the first request, which finds the bucket's region and host, and later requests copy it. If a
        copy is refused, the request goes through botocore again.
        """
        self._prepare(address)
        bucket, _, key = address.text.partition("/")
        key = urllib.parse.quote(key)
        if template := self._templates.get(bucket):
            try:
                return self._get_by_template(template, key, headers)
            except Refusal as refusal:
                if refusal.status > 403:
                    raise
        reply = self._call("get_object", address, **headers)
        url, sent = self._sent.request
        scope = _SCOPE.match(sent.get("Authorization", ""))
        if url.endswith(key) and (scope or "Authorization" not in sent):
            own = {
                k: v for k, v in sent.items() if k.lower().startswith("x-amz-") and k.lower() not in _SIGNATURE_HEADERS
            }
            self._templates[bucket] = _Template(url.removesuffix(key), own, scope and scope[1])
        about = reply["ResponseMetadata"]
        return Reply(about["HTTPStatusCode"], about["HTTPHeaders"], reply["Body"], "etag")

    def _get_by_template(self, template: _Template, key: str, headers: dict[str, str]) -> Reply:
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest

        request = AWSRequest("GET", template.start + key, template.headers | headers)
        if template.region and (credentials := self._credentials):
            S3SigV4Auth(credentials.get_frozen_credentials(), "s3", template.region).add_auth(request)
        response = self._http.send("GET", request.url, dict(request.headers))
        return Reply(response.status, response.headers, response, "etag")

    def page(self, prefix: Address, whole_tree: bool, token: str | None) -> Page:
        start = prefix.text.partition("/")[2]
        query = ({} if whole_tree else {"Delimiter": "/"}) | ({"ContinuationToken": token} if token else {})
        reply = self._call("list_objects_v2", prefix, Prefix=start, **query)
        return Page(
            {o["Key"][len(start) :]: Facts(o["Size"], o["ETag"].strip('"')) for o in reply.get("Contents", ())},
            [folder["Prefix"][len(start) :] for folder in reply.get("CommonPrefixes", ())],
            reply["NextContinuationToken"] if reply["IsTruncated"] else None,
        )

    def put(self, address: Address, content: IO[bytes], size: int, version: str | None) -> str:
        def upload(start: int, stop: int, **part: Any) -> Any:
            return self._call("upload_part", address, Body=content.read(stop - start), **part)

        if size > _PART_BYTES and version is None:
            return self._in_parts(address, size, upload)
        condition = {} if version is None else {"IfMatch": f'"{version}"'} if version else {"IfNoneMatch": "*"}
        return str(self._call("put_object", address, Body=content.read(), **condition)["ETag"].strip('"'))

    def copy(self, address: Address, target: Address, size: int) -> None:
        source = dict(zip(("Bucket", "Key"), address.text.split("/", 1), strict=True))

        def copy_part(start: int, stop: int, **part: Any) -> Any:
            span = f"bytes={start}-{stop - 1}"
            return self._call("upload_part_copy", target, CopySource=source, CopySourceRange=span, **part)[
                "CopyPartResult"
            ]

        if size > _PART_BYTES:
            self._in_parts(target, size, copy_part)
        else:
            self._call("copy_object", target, CopySource=source)

    def _in_parts(self, address: Address, size: int, send: Callable[..., Any]) -> str:
        step, parts = max(_PART_BYTES, -(-size // _MOST_PARTS)), []
        upload = self._call("create_multipart_upload", address)["UploadId"]
        try:
            for number, start in enumerate(range(0, size, step), 1):
                sent = send(start, min(start + step, size), UploadId=upload, PartNumber=number)
                parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            reply = self._call("complete_multipart_upload", address, UploadId=upload, MultipartUpload={"Parts": parts})
            return str(reply["ETag"].strip('"'))
        except BaseException:
            with contextlib.suppress(Exception):  # The parts of an abandoned upload are billed until it is aborted.
                self._call("abort_multipart_upload", address, UploadId=upload)
            raise

    def remove(self, address: Address) -> None:
        self._call("delete_object", address)


def _keys_of(session: Any) -> list[str | None]:
    from fsspec.asyn import get_loop, sync

    credentials = sync(get_loop(), session.get_credentials)
    return list(sync(get_loop(), credentials.get_frozen_credentials)[:3]) if credentials else [None]


def _tls(verify: bool | str | None, client_cert: Any) -> ssl.SSLContext:
    from botocore.httpsession import get_cert_path

    context = ssl.create_default_context(cafile=verify if isinstance(verify, str) else None)
    if verify is False:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif not isinstance(verify, str):
        context.load_verify_locations(get_cert_path(True))
    if client_cert:
        context.load_cert_chain(*([client_cert] if isinstance(client_cert, str) else client_cert))
    return context
