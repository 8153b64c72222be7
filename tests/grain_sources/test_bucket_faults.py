"""Buckets, proxies and caches as they really are."""

import datetime
import errno
import fcntl
import gzip
import io
import ipaddress
import itertools
import os
import pickle
import select
import shutil
import socket
import ssl
import threading

import numpy as np
import pytest

import servers
import viewgrain as vg
from examples import class_folders, write_lmdb, write_tar
from servers import opened
from support import assert_same, read_files, samples, take, write_files
from viewgrain.grain_sources.files import access, buckets, clouds, paths, retries, throttle
from viewgrain.grain_sources.files.session import Session

pytestmark = pytest.mark.usefixtures("offline", "cache")
FILES, EXPECTED = class_folders()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that retries would have slept."""
    slept = []
    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": slept.append}))
    return slept


def as_in_a_new_worker(source):
    pickled = pickle.dumps(source)
    access._clients.clear()
    return pickle.loads(pickled)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "gs"])
def test_an_outage_costs_seven_requests_and_they_are_counted(web, root, scheme, waits):
    write_tar(root / "data.tar", FILES)
    iterator = iter(vg.batches(vg.recipes.classification(opened(web, scheme, "data.tar"), size=8), 1, threads=0))
    asked = []
    web.fault = lambda path: asked.append(path) or 500
    with pytest.raises(OSError, match=r"7 requests failed \(HTTP 500"):
        next(iterator)
    assert len(asked) == 7
    faults = iter([503, 500])
    web.fault = lambda path: next(faults, None)
    next(iterator)
    assert iterator.stats()["io_retries"] == 2


def test_retry_after_is_honoured(web, root, waits):
    write_tar(root / "data.tar", FILES)
    faults = iter([(429, {"Retry-After": "7"}), (503, {"Retry-After": "Fri, 01 Jan 2999 00:00:00 GMT"}), 503])
    web.fault = lambda path: next(faults, None)
    assert_same(samples(opened(web, "http", "data.tar")), EXPECTED)
    assert list(map(int, waits)) == [7, 300, 0]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
@pytest.mark.parametrize(("header", "pause"), [("7", 7), ("Fri, 01 Jan 2999 00:00:00 GMT", 300)])
def test_retry_after_is_honoured_by_buckets(web, root, scheme, waits, header, pause):
    write_tar(root / "data.tar", FILES)
    throttle.gate.cache_clear()
    web.fault = lambda path: (429, {"Retry-After": header}) if sum(waits) < pause else None
    assert_same(samples(opened(web, scheme, "data.tar")), EXPECTED)
    assert list(map(int, waits)) == [0, pause]


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_access_that_is_limited_to_a_prefix(web, root, pictures, scheme):
    shutil.copytree(pictures, root / "mine/photos")
    options = web.gs_options if scheme == "gs" else servers.s3_options(web.url)
    web.prefix = "mine/photos/"
    assert repr(opened(web, scheme, "mine/photos")) == repr(vg.open(pictures))
    with pytest.raises(OSError, match="access is denied"):
        opened(web, scheme, "theirs")
    web.prefix = "mine/out/"
    converted = vg.convert(pictures, f"{scheme}://bucket/mine/out", workers=0, storage_options=options)
    assert_same(samples(converted), samples(vg.open(pictures)))
    web.fault = lambda path: 403 if path.endswith("manifest.json") else None  # Listed, so not merely absent.
    with pytest.raises(OSError, match=r"manifest\.json: access is denied"):
        opened(web, scheme, "mine/out")


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_forbidden_write_is_not_retried(web, pictures, scheme, waits):
    web.is_writable, options = False, web.gs_options if scheme == "gs" else servers.s3_options(web.url)
    with pytest.raises(OSError, match="access is denied"):
        vg.convert(pictures, f"{scheme}://bucket/out", workers=0, storage_options=options)
    assert waits == []


def test_a_tfds_target_on_gcs(web, root, pictures, tmp_path):
    vg.convert(pictures, "gs://bucket/out", "tfds", workers=0, shard_size=9, storage_options=web.gs_options)
    vg.convert(pictures, tmp_path / "local", "tfds", workers=0, shard_size=9)
    assert read_files(root / "out") == read_files(tmp_path / "local")


@pytest.mark.parametrize("scheme", ["gs", "http"])
@pytest.mark.parametrize("name", ["renders", "data.tar", "converted"])
def test_gcs_objects_with_content_encoding_gzip(web, root, scenes, tmp_path, name, scheme):
    write = {
        "renders": lambda path: shutil.copytree(min(scenes.iterdir()), path),
        "data.tar": lambda path: write_tar(path, FILES),
        "converted": lambda path: vg.convert(scenes, path, workers=0, first=5),
    }
    (tmp_path / "plain").mkdir()
    write[name](tmp_path / "plain" / name)
    write_files(root, {key: gzip.compress(data) for key, data in read_files(tmp_path / "plain").items()})
    web.gzipped = True
    assert_same(samples(as_in_a_new_worker(opened(web, scheme, name))), samples(vg.open(tmp_path / "plain" / name)))


def test_a_redirect_is_remembered_until_it_fails(web, root):
    write_tar(root / "data.tar", FILES)
    with servers.serving(root) as front:
        redirects, web.query = [], "signature=1"
        front.fault = lambda path: redirects.append(path) or f"{web.url}{path}?{web.query}"
        source = as_in_a_new_worker(vg.open(f"{front.url}/data.tar"))
        assert_same(samples(source), EXPECTED)
        assert len(redirects) == 1
        web.query, front.latency = "signature=2", 0.05  # The first has expired, and twelve rows find that at once.
        batch = take(vg.batches(vg.stream(source, [vg.transforms.Render()], train=False), 12, workers=0))[0]
        np.testing.assert_array_equal(batch["image"], [each["image"] for each in EXPECTED])
        assert len(redirects) == 2


def test_a_passing_redirect_to_another_page_is_not_remembered(web, root):
    write_tar(root / "data.tar", FILES)
    (root / "maintenance.txt").write_text("Back soon.")
    source, faults = opened(web, "http", "data.tar"), iter([f"{web.url}/maintenance.txt", "no ranges"])
    web.fault = lambda path: next(faults, None)
    assert_same(samples(source), EXPECTED)


@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
@pytest.mark.parametrize(("spelling", "login"), [("{}", None), ("http://me:p%40ss@{}", "Basic bWU6cEBzcw==")])
def test_a_proxy_with_a_password_or_no_scheme(web, root, tmp_path, monkeypatch, scheme, spelling, login):
    write_tar(root / "data.tar", FILES)
    monkeypatch.setenv("http_proxy", spelling.format(web.url.removeprefix("http://")))
    for name in ("no_proxy", "NO_PROXY", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with servers.serving(tmp_path / "empty") as behind:
        assert_same(samples(opened(behind, scheme, "data.tar")), EXPECTED)
    assert web.last_headers["Proxy-Authorization"] == login


@pytest.mark.parametrize("refusal", [301, 400])
def test_a_buckets_region_is_found_once_for_all_workers(web, root, refusal):
    write_tar(root / "data.tar", FILES)
    moved = refusal, {"x-amz-bucket-region": "eu-north-1"}, b"<Code>AuthorizationHeaderMalformed</Code>"
    web.fault = lambda path: None if "/eu-north-1/s3/" in web.last_headers.get("Authorization", "") else moved
    source = as_in_a_new_worker(opened(web, "s3", "data.tar", storage_options={"requester_pays": True}))
    web.fault = lambda path: None if "/eu-north-1/s3/" in web.last_headers["Authorization"] else 403
    assert_same(samples(source), EXPECTED)
    assert web.last_headers["x-amz-request-payer"] == "requester"


@pytest.mark.parametrize(
    ("bucket", "more", "endpoint"),
    [
        ("bucket", {}, "https://bucket.s3.eu-north-1.amazonaws.com"),
        ("bucket", {"endpoint_url": "https://s3.amazonaws.com"}, "https://bucket.s3.eu-north-1.amazonaws.com"),
        ("with.dots", {}, "https://s3.eu-north-1.amazonaws.com"),
        ("bucket", {"endpoint_url": "http://minio.invalid/"}, "http://minio.invalid"),
        (
            "bucket",
            {"endpoint_url": "https://own.invalid", "config_kwargs": {"s3": {"addressing_style": "virtual"}}},
            "https://bucket.own.invalid",
        ),
    ],
)
def test_the_host_of_an_s3_bucket(bucket, more, endpoint):
    """No request is made."""
    assert clouds.s3(bucket, {"anon": True} | more, {"region": "eu-north-1"}).config["endpoint"] == endpoint


@pytest.mark.parametrize("scheme", ["gs", "s3"])
def test_a_failed_credential_look_up_does_not_leave_a_worker_anonymous(web, root, monkeypatch, scheme):
    import google.auth
    from google.oauth2.credentials import Credentials

    def google_default(scopes):
        if "AWS_ACCESS_KEY_ID" not in os.environ:
            raise google.auth.exceptions.DefaultCredentialsError("The metadata server timed out.")
        return Credentials("dummy"), None

    def provide_credentials(seconds=None):
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy")

    monkeypatch.setattr(google.auth, "default", google_default)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", servers.SECRET)
    provide_credentials()
    write_tar(root / "data.tar", FILES)
    logins = []
    web.fault = lambda path: logins.append(web.last_headers["Authorization"])
    source = as_in_a_new_worker(vg.open(f"{scheme}://bucket/data.tar", storage_options={"endpoint_url": web.url}))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": provide_credentials}))
    assert_same(samples(source), EXPECTED)
    assert "AWS_ACCESS_KEY_ID" in os.environ
    assert all("dummy" in login for login in logins)


@pytest.mark.slow
def test_large_shards_go_to_s3_in_parts_with_the_extra_arguments(s3_server, tmp_path, monkeypatch):
    options, client = s3_server
    monkeypatch.setattr(buckets, "_PART_BYTES", 5 * 2**20)
    records = [{"noise": np.random.default_rng(seed).integers(0, 256, 2**21, np.uint8)} for seed in range(3)]
    options = options | {"s3_additional_kwargs": {"ServerSideEncryption": "AES256"}}
    source = vg.convert(records, "s3://bucket/parts", workers=0, shard_size=3, storage_options=options)
    assert_same(samples(source), records)
    (shard,) = client.glob("bucket/parts/shard-*")
    about = client.call_s3("head_object", Bucket="bucket", Key=shard.removeprefix("bucket/"))
    assert (about["ETag"][-3:], about["ServerSideEncryption"]) == ('-2"', "AES256")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_tls_with_a_certificate_of_ones_own(root, tmp_path, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=loopback")
    span = datetime.datetime(2020, 1, 1), datetime.datetime(2099, 1, 1)
    host = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *span).add_extension(host, False)
    pem, file = serialization.Encoding.PEM, tmp_path / "own.pem"
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    file.write_bytes(secret + certificate.sign(key, hashes.SHA256()).public_bytes(pem))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(file)
    write_tar(root / "data.tar", FILES)
    with servers.serving(root, tls=context) as web:
        assert_same(samples(opened(web, "http", "data.tar", storage_options={"ca_certs": str(file)})), EXPECTED)
        for verify in (str(file), False):
            options = {"client_kwargs": {"verify": verify}}
            assert_same(samples(opened(web, "s3", "data.tar", storage_options=options)), EXPECTED)
        for scheme in ("http", "gs", "s3"):
            with pytest.raises(OSError, match=r"SSLCertVerificationError|UnknownIssuer"):
                opened(web, scheme, "data.tar")

        def tunnel(handler):
            tunnels.append(handler.path)
            with socket.create_connection(web.server_address) as server:
                handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
                ends = {server: handler.connection, handler.connection: server}
                while data := (ready := select.select(list(ends), [], [])[0][0]).recv(2**16):
                    ends[ready].sendall(data)
            handler.close_connection = True

        with servers.serving(tmp_path / "empty") as proxy:
            monkeypatch.setattr(proxy.RequestHandlerClass, "do_CONNECT", tunnel, raising=False)
            monkeypatch.setenv("https_proxy", proxy.url)
            for name in ("no_proxy", "NO_PROXY", "HTTPS_PROXY"):
                monkeypatch.delenv(name, raising=False)
            for scheme, options in [
                ("http", {"ca_certs": str(file)}),
                ("s3", {"client_kwargs": {"verify": str(file)}}),
            ]:
                tunnels, options["timeout"] = [], 21  # Other options, so a new client.
                assert_same(samples(opened(web, scheme, "data.tar", storage_options=options)), EXPECTED)
                assert set(tunnels) == {web.url.removeprefix("https://")}


def numbers(root, format="arrayrecord", count=8):
    records = [{"values": np.full(256, i, np.int32)} for i in range(count)]
    vg.convert(records, root / "numbers", format, workers=0, shard_size=8)
    return records


@pytest.mark.parametrize("format", ["arrayrecord", "lmdb"])
@pytest.mark.parametrize("leaves_a_trace", [True, False])
def test_a_damaged_copy_of_a_sound_shard_is_fetched_again(web, root, cache, format, leaves_a_trace):
    records = numbers(root, format)
    assert_same(samples(opened(web, "http", "numbers")), records)
    (copy,) = cache.glob("copies/*.copy")
    data, before = copy.read_bytes(), copy.stat()
    copy.write_bytes(data.replace(records[3]["values"].tobytes(), bytes(1024)))
    assert copy.read_bytes() != data
    os.utime(copy, ns=(0, 0 if leaves_a_trace else before.st_mtime_ns))
    assert_same(samples(opened(web, "http", "numbers")), records)
    assert copy.read_bytes() == data


def test_a_cache_that_is_deleted_under_a_download(web, root, cache):
    write_lmdb(root / "data", FILES)
    once = iter([True])

    def delete_the_cache(path):
        if any(cache.glob("copies/*.part")) and next(once, False):
            shutil.rmtree(cache)

    web.fault = delete_the_cache
    source = opened(web, "gs", "data")
    assert next(once, "spent") == "spent"
    shutil.rmtree(cache)
    assert_same(samples(source), EXPECTED)


def test_the_cache_under_the_locking_rules_of_nfs(web, root, monkeypatch):
    def flock(file, operation, flock=fcntl.flock):
        unfit = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
        if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == unfit:
            raise OSError(errno.EBADF, "Bad file descriptor")
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    records = numbers(root, count=32)
    monkeypatch.setenv("VIEWGRAIN_CACHE_SIZE", str(2 * max(path.stat().st_size for path in root.glob("*/shard-*"))))
    for _ in range(2):
        assert_same(samples(opened(web, "http", "numbers")), records)


def test_the_next_shard_of_a_shard_local_order_is_fetched_ahead(web, root, cache):
    numbers(root, count=64)
    ds = vg.shard_local(vg.stream(opened(web, "http", "numbers"), []), 2, lanes=1, window=1)
    batches = take(vg.batches(ds, 2, threads=0), 3)
    for thread in threading.enumerate():
        if thread.name == "viewgrain-ahead":
            thread.join()
    assert len({value // 8 for batch in batches for value in batch["values"][:, 0]}) == 1
    assert len(list(cache.glob("copies/*.copy"))) == 2
    web.fault = lambda path: 403
    assert ds[8]["values"][0] // 8 != batches[0]["values"][0, 0] // 8


@pytest.mark.parametrize("kind", ["gs", "s3", "moto"])
def test_of_conditional_writers_one_wins(web, s3_server, kind):
    options = {"gs": web.gs_options, "s3": servers.s3_options(web.url), "moto": s3_server[0]}[kind]
    with Session(options):
        url = paths.given(f"{kind.replace('moto', 's3')}://bucket/claim")
        assert not url.is_file()
        first = url.write(io.BytesIO(b"first"), only_new=True)
        assert url.at(url).stamp == first
        with pytest.raises(FileExistsError):
            url.write(io.BytesIO(b"second"), only_new=True)
        second = url.write(io.BytesIO(b"second"), replacing=first)
        with pytest.raises(FileExistsError):
            url.write(io.BytesIO(b"third"), replacing=first)
        assert (url.at(url).stamp, url.at(url).head(9)) == (second, b"second")
        url.remove()
        with pytest.raises(FileExistsError):
            url.write(io.BytesIO(b"third"), replacing=second)


def test_chunked_replies_after_early_hints(web, root, monkeypatch):
    def reply(handler, status, body=b"", headers=(), cut=False):
        head = handler.head(status, 0, headers).replace(b"Content-Length: 0", b"Transfer-Encoding: chunked")
        chunks = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in (body[:1], body[1:]) if part)
        handler.wfile.write(
            b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\n" + head + chunks + b"0\r\n\r\n" * (not cut)
        )
        handler.close_connection = cut

    write_files(root / "data", FILES)
    monkeypatch.setattr(web.RequestHandlerClass, "reply", reply)
    faults = itertools.cycle([None, None, "short"])
    source = opened(web, "http", "data")
    web.fault = lambda path: next(faults)
    assert_same(samples(source), EXPECTED)
