"""The options, credentials and errors of buckets, and what obstore needs in order to live in a user's process."""

import base64
import datetime
import hashlib
import hmac
import io
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback

import pytest
import requests

import servers
import viewgrain as vg
from examples import PNGS, class_folders, write_files, write_tar
from servers import SECRET, opened
from support import assert_same, samples
from viewgrain.grain_sources.files import clouds, paths
from viewgrain.grain_sources.files.session import Session

pytestmark = pytest.mark.usefixtures("offline", "cache")
FILES, EXPECTED = class_folders()


@pytest.fixture
def read(web, root):
    """Reads a TAR with these options, and returns the headers of the last request."""
    write_tar(root / "data.tar", FILES)

    def read(scheme, **options):
        source = vg.open(f"{scheme}://bucket/data.tar", storage_options={"endpoint_url": web.url} | options)
        assert_same(samples(pickle.loads(pickle.dumps(source))), EXPECTED)
        return web.last_headers

    return read


@pytest.fixture
def tokens(monkeypatch):
    """Stands in for Google's token server, which gives `token-1`, `token-2` and so on. Returns what it was sent."""
    asked = []

    def request(session, method, url, data=None, **more):
        asked.append(data)
        response = requests.Response()
        response.status_code = 200
        response._content = json.dumps({"access_token": f"token-{len(asked)}", "expires_in": 3600}).encode()
        return response

    monkeypatch.setattr(requests.Session, "request", request)
    return asked


USER = {"type": "authorized_user", "refresh_token": SECRET, "client_id": "me", "client_secret": SECRET}


@pytest.mark.slow
def test_s3fs_options_keep_their_meaning(read):
    for options, key in [
        ({"anon": True, "key": None}, None),
        ({}, None),  # No credentials are found.
        ({"username": "first", "password": "secret", "token": "token"}, "first"),
        ({"client_kwargs": {"aws_access_key_id": "second", "aws_secret_access_key": "secret"}}, "second"),
        ({"key": "third\n", "secret": "secret\n", "config_kwargs": {"signature_version": "s3v4"}}, "third"),
    ]:
        headers = read("s3", **options)
        assert f"Credential={key}/" in headers["Authorization"] if key else "Authorization" not in headers
        assert headers["X-Amz-Security-Token"] == options.get("token")


def test_a_region_may_be_given_at_any_level():
    """No request is made. With no region, the host is still a regional one, which never replies 307."""
    region = {"region_name": "eu-west-3"}
    for options in (region, {"client_kwargs": region}, {"config_kwargs": region}, {}):
        endpoint = clouds.s3("bucket", {"anon": True} | options, {}).config["endpoint"]
        assert endpoint == f"https://bucket.s3.{'eu-west-3' if options else 'us-east-1'}.amazonaws.com"


def test_fsspecs_configuration_gives_defaults(read, monkeypatch):
    import fsspec.config

    encrypted = {"s3_additional_kwargs": {"ServerSideEncryption": "AES256", "ACL": "private"}}
    monkeypatch.setattr(fsspec.config, "conf", {"gs": {"token": "configured"}, "s3": encrypted})
    assert read("gs")["Authorization"] == "Bearer configured"
    options = paths.given("s3://bucket").access.options | {"anon": True}
    assert clouds.s3("bucket", options, {}).config["aws_server_side_encryption"] == "AES256"


@pytest.mark.parametrize(
    ("scheme", "options", "cause"),
    [
        ("gs", {"token": json.dumps(USER, indent=1)}, "several lines"),
        ("s3", {"key": SECRET}, "without its secret"),
        ("s3", {"anon": True, "config_kwargs": {"signature_version": "s3"}}, "must be 's3v4'"),
    ],
)
def test_unusable_credentials_are_explained(read, scheme, options, cause):
    with pytest.raises((OSError, ValueError), match=cause) as caught:
        read(scheme, **options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_an_aws_profile_gives_keys_region_and_endpoint(read, web, tmp_path, monkeypatch):
    profile = "region = ap-south-1\naws_access_key_id = third\naws_secret_access_key = secret"
    (tmp_path / "config").write_text(f"[profile lab]\n{profile}\nendpoint_url = {web.url}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    assert clouds.s3("bucket", {"profile": "lab"}, {}).config["endpoint"] == web.url
    signature = read("s3", profile="lab")["Authorization"]
    assert "Credential=third/" in signature
    assert "/ap-south-1/s3/" in signature


@pytest.mark.slow
def test_gcsfs_options_keep_their_meaning(read, tokens, tmp_path, monkeypatch):
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa
    from google.oauth2.credentials import Credentials

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    service = {"private_key": key.decode(), "client_email": "me@own.invalid", "token_uri": "https://own.invalid"}
    (tmp_path / "user.json").write_text(json.dumps(USER))
    assert "Authorization" not in read("gs", token="anon")
    assert read("gs", token="raw")["Authorization"] == "Bearer raw"
    assert read("gs", token=Credentials("made"))["Authorization"] == "Bearer made"
    for token, grant in [(USER, b"refresh_token"), (str(tmp_path / "user.json"), b"refresh_token"), (service, b"jwt")]:
        assert read("gs", token=token)["Authorization"] == f"Bearer token-{len(tokens)}"
        assert grant in tokens[-1]
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "user.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "default")
    headers = read("gs", requester_pays=True)
    assert (headers["Authorization"], headers["x-goog-user-project"]) == ("Bearer token-4", "default")
    assert read("gs", token="raw", requester_pays=True, project="mine")["x-goog-user-project"] == "mine"


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_anonymous_writes_and_deletes_ask_no_metadata_server(web, tmp_path, monkeypatch, scheme):
    with servers.serving(tmp_path / "metadata") as metadata, Session({"anon": True, "endpoint_url": web.url}):
        asked = []
        metadata.verify_request = lambda connection, address: asked.append(address)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", metadata.url)
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, metadata.url.removeprefix("http://"))
        url = paths.given(f"{scheme}://bucket/claim")
        url.write(io.BytesIO(b"second"), replacing=url.write(io.BytesIO(b"first"), only_new=True))
        url.write(io.BytesIO(b"third"))
        url.remove()
    assert (asked, web.written["claim"], url.afresh().is_file()) == ([], 3, False)


@pytest.mark.parametrize(
    ("scheme", "options", "name"),
    [
        ("s3", {"secrit": SECRET}, "secrit"),
        ("s3", {"session": object()}, "session"),
        ("s3", {"config_kwargs": {"proxies": {"http": SECRET}}}, "config_kwargs.proxies.http"),
        ("s3", {"s3_additional_kwargs": {"ACL": "private"}}, "s3_additional_kwargs.ACL"),
        ("gs", {"consistency": "md5"}, "consistency"),
        ("http", {"key": SECRET}, "key"),
    ],
)
def test_any_other_option_is_refused_by_name(web, scheme, options, name):
    with pytest.raises(TypeError, match=f"does not take {name} in storage_options. Leave it out") as caught:
        opened(web, scheme, "data.tar", storage_options=options)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("as_object", [False, True])
def test_one_401_refreshes_the_token(read, web, tokens, as_object):
    from google.oauth2.credentials import Credentials

    token = Credentials.from_authorized_user_info(USER) if as_object else USER
    source = opened(web, "gs", "data.tar", storage_options={"token": token})
    web.fault = lambda path: 401 if web.last_headers["Authorization"] == "Bearer token-1" else None
    assert_same(samples(source), EXPECTED)
    assert len(tokens) == 2
    web.fault = lambda path: 401
    with pytest.raises(OSError, match="access is denied"):
        source[0]["image"].stored.data()
    assert len(tokens) == 3


PAYS = "Bucket is a requester pays bucket but no user project provided"


@pytest.mark.parametrize(
    ("scheme", "status", "body", "cause"),
    [
        ("gs", 400, f"<Error><Code>UserProjectMissing</Code><Message>{PAYS}.</Message></Error>", f"Missing: {PAYS}"),
        ("s3", 403, f"<Code>Denied</Code><Message>Not {SECRET}</Message><Token-0>{SECRET}</Token-0>", "Denied: Not "),
        ("http", 403, json.dumps({"error": f"This dataset is gated for {SECRET}"}), "403: This dataset is gated"),
        ("http", 401, "Please log in.\n", "401: Please log in"),
        ("http", 403, "<html>\n<p>\nForbidden\n</p></html>", r"\(HTTP 403\)"),
    ],
)
def test_an_error_quotes_the_servers_cause_and_no_secret(web, scheme, status, body, cause):
    web.fault = lambda path: (status, {}, body.encode())
    options = {"headers": {"Authorization": f"Bearer {SECRET}"}} if scheme == "http" else {}
    with pytest.raises(OSError, match=cause) as caught:
        opened(web, scheme, "data.tar", storage_options=options)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.slow
def test_the_marks_of_folders_are_no_files(s3_server, tmp_path):
    """Twenty folders are listed whole, and an empty class keeps its label."""
    options, client = s3_server
    files = {f"{top:02}/full/a.png": PNGS[0] for top in range(20)} | {"00/blank": b"", "01/full/a.txt": b""}
    for name, data in (files | dict.fromkeys(["", "00/", "00/full/", "00/empty/", "bare/"], b"")).items():
        client.call_s3("put_object", Bucket="bucket", Key=f"marks/{name}", Body=data)
    with Session(options):
        assert list(paths.given("s3://bucket/marks").listing().names) == sorted([*files, "00/empty/", "bare/"])
    client.call_s3("put_object", Bucket="bucket", Key="marks/00//b.png")
    with pytest.raises(vg.DataError, match=r"marks/00//b\.png.*Rename"):
        vg.open("s3://bucket/marks", storage_options=options)


@pytest.mark.slow
def test_an_empty_object_that_has_a_folders_name_stands_for_it(s3_server):
    """So it is in Azure's hierarchical accounts, and in what blobfuse writes."""
    options, client = s3_server
    files = {"a/1.png": PNGS[0], "a-b.png": PNGS[1], "blank": b""}
    for name, data in {"marked": b"", "marked/a": b"", **{f"marked/{n}": d for n, d in files.items()}}.items():
        client.call_s3("put_object", Bucket="bucket", Key=name, Body=data)
    with Session(options):
        folder = paths.given("s3://bucket/marked")
        assert (folder.is_folder(), folder.child("blank").is_file()) == (True, True)
        assert list(folder.listing().names) == sorted(files)


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_names_keep_their_special_characters(web, root, scheme):
    names = ["a b", "a+b", "a%20b", "a%2Fb", "100%", "a#b", "a?b", "a&b=c", "é日"]
    write_files(root / "d %41+", {name: name.encode() for name in names})
    with Session(web.gs_options if scheme == "gs" else servers.s3_options(web.url)):
        listing = paths.given(f"{scheme}://bucket/d %41+").listing()
        assert [listing.read_at(place).decode() for place in range(len(names))] == sorted(names)


def test_a_listing_whose_etags_are_not_those_of_the_objects(web, root):
    write_files(root / "data", FILES)
    web.listed_etag, listings = "listed-{}", []
    source = opened(web, "s3", "data")
    web.fault = lambda path: listings.append(path) if path.rstrip("/") == "/bucket" else None
    assert_same(samples(source), EXPECTED)
    assert len(listings) <= 1
    (root / "data" / min(FILES)).write_bytes(FILES[min(FILES)] + b"1")
    with pytest.raises(vg.DataError, match="changed"):
        samples(source)


def test_one_page_shows_that_a_folder_exists(web, root):
    write_files(root / "data", FILES)
    asked = []
    web.fault = asked.append
    with Session(web.gs_options):
        assert paths.given("gs://bucket/data").is_folder()
    assert asked == ["/bucket/data", "/bucket"]


def test_only_reads_from_gcs_accept_gzip(web, root):
    """obstore could not read a compressed listing."""
    write_files(root / "data", FILES)
    accepted = set()
    web.fault = lambda path: accepted.add((path == "/bucket", web.last_headers["Accept-Encoding"]))
    assert_same(samples(opened(web, "gs", "data")), EXPECTED)
    assert accepted == {(False, "gzip"), (True, None)}


def test_a_conditional_upload_may_outlast_the_timeout_and_a_lease_is_not_cached(web):
    with Session(web.gs_options):
        paths.given("gs://bucket/lease").write(io.BytesIO(b"mine"), only_new=True)
    assert web.last_headers["Cache-Control"] == "no-cache"
    web.delay_write = lambda: time.sleep(0.5)
    with Session(web.gs_options | {"timeout": 0.3}):
        paths.given("gs://bucket/shard").write(io.BytesIO(bytes(2**21)), only_new=True)
    assert (web.written["shard"], web.last_headers["x-goog-if-generation-match"]) == (1, "0")


@pytest.mark.slow
def test_a_pattern_over_buckets_reads_each(s3_server):
    options, client = s3_server
    for number in range(2):
        client.mkdir(f"part-{number}")
        client.pipe_file(f"part-{number}/name", b"%d" % number)
    with Session(options):
        assert [file.head(9) for file in paths.expand("s3://part-{0..1}/name")] == [b"0", b"1"]


PROGRAM = """
import os, signal, sys, threading, time, viewgrain as vg
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
source = vg.open("gs://bucket/data.tar", storage_options={"endpoint_url": sys.argv[1], "token": "anon", "timeout": 600})
read = lambda: source[0]["image"].stored.data()
expected = read()
if not os.fork():
    signal.alarm(30)
    os._exit(read() != expected)
print(os.wait()[1], flush=True)
input()
for _ in range(4):
    threading.Thread(target=read, daemon=True).start()
try:
    read()
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.slow
def test_a_fork_reads_and_ctrl_c_ends_a_process_with_requests_in_flight(read, web):
    command = [sys.executable, "-W", "ignore", "-c", PROGRAM, web.url]
    arrived, released = threading.Semaphore(0), threading.Event()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "0\n"
            web.delay = lambda: arrived.release() or released.wait()
            print(file=process.stdin, flush=True)
            assert all(arrived.acquire(timeout=30) for _ in range(5))
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=30)[0], process.returncode) == ("interrupted\n", 0)
        finally:
            released.set()
            process.kill()


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """Options for Azurite, which has the empty `az://bucket`."""
    if not shutil.which("azurite-blob"):
        pytest.skip("it needs azurite-blob, from `npm install azurite`")
    key = base64.b64encode(SECRET.encode()).decode()
    flags = "--blobHost 127.0.0.1 --blobPort 0 --disableTelemetry --inMemoryPersistence --skipApiVersionCheck --silent"
    environment = os.environ | {"AZURITE_ACCOUNTS": f"account:{key}"}
    with subprocess.Popen(
        ["azurite-blob", *flags.split()],
        cwd=tmp_path_factory.mktemp("azurite"),
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            if not (address := next((line.split()[-1] for line in process.stdout if "listens on" in line), None)):
                pytest.skip("azurite-blob does not start, perhaps because Node.js is too old")
            endpoint = f"{address}/account"
            now = datetime.datetime.now(datetime.UTC).strftime("%a, %d %b %Y %H:%M:%S GMT")
            headers = {"x-ms-date": now, "x-ms-version": "2023-11-03"}
            signed = "PUT" + "\n" * 12 + "".join(f"{name}:{value}\n" for name, value in headers.items())
            signed += "/account/account/bucket\nrestype:container"
            signature = base64.b64encode(hmac.digest(SECRET.encode(), signed.encode(), hashlib.sha256)).decode()
            headers["Authorization"] = f"SharedKey account:{signature}"
            requests.put(f"{endpoint}/bucket?restype=container", headers=headers).raise_for_status()
            yield {"account_name": "account", "account_key": key, "endpoint_url": endpoint}
        finally:
            process.kill()


@pytest.mark.slow
def test_azure(azurite, pictures, tmp_path):
    write_tar(tmp_path / "data.tar", FILES)
    with Session(azurite):
        top = paths.given("az://bucket")
        for name, data in FILES.items():
            top.child(f"folder/{name}").write(io.BytesIO(data))
        stamp = top.child("data.tar").write(io.BytesIO(b"first"), only_new=True)
        with pytest.raises(FileExistsError):
            top.child("data.tar").write(io.BytesIO(b"second"), only_new=True)
        top.child("data.tar").write(io.BytesIO((tmp_path / "data.tar").read_bytes()), replacing=stamp)
    text = "AccountName={account_name};AccountKey={account_key};BlobEndpoint={endpoint_url}".format(**azurite)
    for name, options in (("folder", azurite), ("data.tar", {"connection_string": text})):
        assert_same(
            samples(pickle.loads(pickle.dumps(vg.open(f"az://bucket/{name}", storage_options=options)))), EXPECTED
        )
    converted = vg.convert(pictures, "az://bucket/out", workers=0, shard_size=9, storage_options=azurite)
    assert_same(samples(converted), samples(vg.open(pictures)))
    with pytest.raises(vg.DataError, match="no such file"):
        vg.open("az://bucket/absent", storage_options=azurite)
    with pytest.raises(OSError, match=r"access is denied \(HTTP 403 Auth"):
        vg.open("az://bucket/folder", storage_options=azurite | {"account_key": "d3Jvbmc="})
