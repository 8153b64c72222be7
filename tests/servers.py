"""Servers on loopback that stand in for remote storage, with the faults of the real thing."""

import collections
import contextlib
import gzip
import html
import http.server
import logging
import os
import random
import re
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import viewgrain as vg

# So that no client looks for credentials, or asks a metadata address what machine this is.
OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:0",  # These four are obstore's. Nothing can listen on port 0.
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:0",
    "GCE_METADATA_HOST": "127.0.0.1:0",
    "GCE_METADATA_IP": "127.0.0.1:0",
    "CLOUDSDK_CONFIG": os.devnull,
    "NO_GCE_CHECK": "true",
    "HF_HUB_OFFLINE": "1",
    "no_proxy": "127.0.0.1",
}
SECRET = "dummy-s3cr3t"


def s3_options(endpoint):
    return {"endpoint_url": endpoint, "key": "dummy", "secret": SECRET, "client_kwargs": {"region_name": "eu-west-1"}}


class Web(http.server.ThreadingHTTPServer):
    """The files of `root`: with index pages, and as `gs://bucket` and `s3://bucket`, whose XML protocols agree.

    `fault(path)` may name what goes wrong with a read: a status, perhaps with headers and a body; an address to go on
    to; "drop", "short", "stall" or "no ranges". It also stands in for a proxy. `prefix` limits access to keys below it,
    and with `gzipped` the files are served as GCS serves objects that have `Content-Encoding: gzip`. `written` counts
    the successful writes to each name. `listed_etag` formats the ETag that a listing shows.
    """

    request_queue_size = 512

    def __init__(self, root, latency=0.0, failures=0.0, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.latency, self.failures, self.fault = Path(root), latency, failures, lambda path: None
        self.url, self.has_index_pages, self.query = f"http://127.0.0.1:{self.server_port}", True, None
        self.prefix, self.is_writable, self.gzipped, self.listed_etag = "", True, False, "{}"
        if tls:
            self.socket, self.url = tls.wrap_socket(self.socket, server_side=True), self.url.replace("http", "https")
        self.gs_options = {"endpoint_url": self.url, "token": "anon"}
        self.sent, self.asked, self.failed = collections.Counter(), collections.Counter(), 0
        self.written = collections.Counter()
        self.lock, self.rng = threading.Lock(), random.Random(0)

    def delay(self):
        time.sleep(self.latency)

    def delay_write(self):
        pass

    def handle_error(self, request, client_address):
        pass  # Clients hang up on replies that they do not want.


def key_in(path):
    return path.removeprefix("/").removeprefix("bucket/")


def _about(version):
    return {"ETag": f'"{version}"', "x-goog-generation": version + 1, "Last-Modified": "Fri, 01 Jan 2021 00:00:00 GMT"}


class _Headers(dict):
    """By lower-case name. As in the standard library's, any case finds one, and an absent one is None."""

    def get(self, name, default=None):
        return super().get(name.lower(), default)

    __getitem__ = get

    def __contains__(self, name):
        return super().__contains__(name.lower())


class _Handler(http.server.BaseHTTPRequestHandler):
    """It parses and replies with little Python, since in benchmarks/remote.py it shares the client's cores."""

    disable_nagle_algorithm = True

    def parse_request(self):
        self.command, self.path, _ = self.raw_requestline.decode().split()
        self.headers, self.close_connection = _Headers(), False
        while line := self.rfile.readline().decode().strip():
            name, _, value = line.partition(":")
            self.headers[name.lower()] = value.strip()
        return True

    def head(self, status, length, headers):
        lines = "".join(f"{name}: {value}\r\n" for name, value in dict(headers).items())
        return f"HTTP/1.1 {status} Status\r\nContent-Length: {length}\r\n{lines}\r\n".encode()

    def reply(self, status, body=b"", headers=(), cut=False):
        sent = b"" if self.command == "HEAD" else body[: len(body) // 2] if cut else body
        self.wfile.write(self.head(status, len(body), headers) + sent)
        self.close_connection |= cut

    def do_GET(self):
        server, (path, _, query) = self.server, re.sub("^http://[^/]*", "", self.path).partition("?")
        path, asked = urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query)) if query else {}
        with server.lock:
            server.last_headers = self.headers
            fault = server.fault(path)
            if server.rng.random() < server.failures:
                fault, server.failed = server.rng.choice([500, 503, 429, "drop", "short"]), server.failed + 1
        time.sleep(0.5) if fault == "stall" else server.delay()
        if fault in ("drop", "stall"):
            self.close_connection = True
        elif str(fault).startswith("http://"):
            self.reply(302, b"", {"Location": fault})
        elif isinstance(fault, int) or server.query not in (None, query):
            self.reply(fault or 403)
        elif isinstance(fault, tuple):
            self.reply(fault[0], b"".join(fault[2:]), fault[1])
        elif not asked.get("prefix", key_in(path)).startswith(server.prefix):
            self.reply(403)
        elif "list-type" in asked:
            self.listing(asked, fault)
        else:
            name = key_in(path)
            if os.path.isfile(f"{server.root}/{name}"):
                self.file(name, fault)
            elif (server.root / name).is_dir() and server.has_index_pages and name == path[1:]:
                self.index_page(server.root / name)
            else:
                self.reply(403 if server.prefix else 404)

    do_HEAD = do_GET

    def index_page(self, folder):
        names = ["../", "?sort=name", *(urllib.parse.quote(p.name) + "/" * p.is_dir() for p in folder.iterdir())]
        links = "".join(f'<a href="{html.escape(name)}">link</a>' for name in names)
        self.reply(200, links.encode(), {"Content-Type": "text/html"})

    def file(self, name, fault):
        status = os.stat(path := f"{self.server.root}/{name}")
        start, stop, code, headers = 0, status.st_size, 200, _about(status.st_mtime_ns)
        if self.server.gzipped:
            headers["x-goog-stored-content-encoding"] = "gzip"
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                self.reply(200, gzip.decompress((self.server.root / name).read_bytes()), headers)
                return
            headers["Content-Encoding"] = "gzip"
        if (span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))) and fault != "no ranges":
            start, stop, code = int(span[1]), min(int(span[2]) + 1, stop), 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{status.st_size}"
            if start >= stop:
                self.reply(416)
                return
        with self.server.lock:
            self.server.sent[name] += stop - start
            self.server.asked[name] += 1
        with open(path, "rb", buffering=0) as file:
            self.reply(code, os.pread(file.fileno(), stop - start, start), headers, cut=fault == "short")

    def listing(self, asked, fault):
        """Five entries a page."""
        prefix, after, root, entries = asked.get("prefix", ""), asked.get("start-after", ""), self.server.root, {}
        for path in (root / prefix.rpartition("/")[0]).rglob("*"):
            if (key := str(path.relative_to(root))).startswith(prefix) and key > after and path.is_file():
                head, slash, _ = key.removeprefix(prefix).partition("/")
                entries |= {prefix + head + slash: None} if slash and "delimiter" in asked else {key: path.stat()}
        start, parts = int(asked.get("continuation-token", 0)), []
        for key, status in sorted(entries.items())[start : start + 5]:
            if status:
                etag = self.server.listed_etag.format(status.st_mtime_ns)
                about = f"<Size>{status.st_size}</Size><ETag>{etag}</ETag>"
                about += "<LastModified>2021-01-01T00:00:00Z</LastModified>"
                parts.append(f"<Contents><Key>{html.escape(key)}</Key>{about}</Contents>")
            else:
                parts.append(f"<CommonPrefixes><Prefix>{html.escape(key)}</Prefix></CommonPrefixes>")
        more = f"<NextContinuationToken>{start + 5}</NextContinuationToken>" * (start + 5 < len(entries))
        text = f"<ListBucketResult>{more}{''.join(sorted(parts))}</ListBucketResult>"
        self.reply(200, text.encode(), cut=fault == "short")

    def write(self, name, data, version=None):
        """Writes the object if it has `version`, which is "0" for an absent one."""
        server, path = self.server, self.server.root / name
        if not (server.is_writable and name.startswith(server.prefix)):
            self.reply(403)
            return
        with server.lock:
            old = path.stat().st_mtime_ns if path.is_file() else 0
            if is_allowed := version in (None, str(old)):
                path.parent.mkdir(parents=True, exist_ok=True)
                new, whole = max(time.time_ns(), old + 1), server.root.with_name(f".upload-{server.server_port}")
                whole.write_bytes(data)
                os.utime(whole, ns=(new, new))
                whole.replace(path)
                server.written[name] += 1
        self.reply(*(200, b"", _about(new)) if is_allowed else [412])

    def key(self):
        return key_in(urllib.parse.unquote(self.path.partition("?")[0]))

    def do_PUT(self):
        headers, data = self.headers, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.last_headers = headers
        self.server.delay_write()
        if source := headers["x-amz-copy-source"] or headers["x-goog-copy-source"]:
            data = (self.server.root / key_in(f"/{urllib.parse.unquote(source)}")).read_bytes()
        version = "0" if headers["If-None-Match"] else headers.get("If-Match", "").strip('"') or None
        if generation := headers["x-goog-if-generation-match"]:
            version = str(max(0, int(generation) - 1))
        self.write(self.key(), data, version)

    def do_DELETE(self):
        (self.server.root / self.key()).unlink(missing_ok=True)
        self.reply(200)


@contextlib.contextmanager
def serving(root, **faults):
    with Web(root, **faults) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@contextlib.contextmanager
def moto():
    """Options for moto's S3 server, and a client of it. It has the empty `s3://bucket`."""
    from moto.server import ThreadedMotoServer
    from s3fs import S3FileSystem

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    options = s3_options(url := f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    client = S3FileSystem(use_listings_cache=False, **options)
    client.mkdir("bucket")
    yield options, client
    urllib.request.urlopen(f"{url}/moto-api/reset", b"").close()  # Moto's buckets would outlive the server.
    server.stop()


def opened(web, scheme, name, **options):
    if scheme == "http":
        return vg.open(f"{web.url}/{name}", **options)
    given = web.gs_options if scheme == "gs" else s3_options(web.url)
    return vg.open(f"{scheme}://bucket/{name}", storage_options=given | options.pop("storage_options", {}), **options)
