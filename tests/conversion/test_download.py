"""Against a server on loopback. Every call gives its address."""

import base64
import http.server
import threading

import google_crc32c
import numpy as np
import pytest

import viewgrain as vg
from support import read_files, viewgrain
from viewgrain.conversion import download as downloading
from viewgrain.grain_sources.files import retries

FILE = "tetrominoes_train.tfrecords"
DATA = np.random.default_rng(0).bytes(100_000)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, data = self.server, self.server.data
        server.asked.append((self.path, self.headers["Range"]))
        server.seen.append([file.name for file in server.folder.glob("[a-z]*")])
        if server.statuses:
            return self.send_error(server.statuses.pop(0))
        etag, start, end = f'"{hash(data)}"', 0, len(data) - 1
        if server.ranges and self.headers["Range"] and self.headers["If-Range"] in (None, etag):
            first, last = self.headers["Range"].removeprefix("bytes=").split("-")
            start, end = int(first), int(last or end)
            if start >= len(data):
                return self.send_error(416)
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{end}/{len(data)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", end + 1 - start)
        self.send_header("ETag", etag)
        if server.crc_of:
            crc = base64.b64encode(google_crc32c.Checksum(server.crc_of).digest()).decode()
            self.send_header("x-goog-hash", f"crc32c={crc}")
        self.end_headers()
        return self.wfile.write(data[start : end + 1][: server.drops.pop(0) if server.drops else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(retries, "_WAITS", (0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(data=DATA, crc_of=None, ranges=True, drops=[], statuses=[], asked=[], seen=[])
        server.folder, server.url = tmp_path, f"http://127.0.0.1:{server.server_port}/mirror/"
        server.fetch = lambda name="tetrominoes", *variants: downloading.download(
            name, tmp_path, variants, server.url, False
        )
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.slow
def test_the_command_resumes_after_each_dropped_connection(server, tmp_path):
    server.drops, server.statuses, server.crc_of = [10_001] * 9, [503], DATA
    result = viewgrain("download", "tetrominoes", tmp_path, "--base-url", server.url)
    assert (result.returncode, read_files(tmp_path)) == (0, {FILE: DATA})
    assert "100%" in result.stderr
    ranges = [None, None, *(f"bytes={start}-" for start in range(10_000, 100_000, 10_000))]
    assert server.asked == [(f"/mirror/tetrominoes/{FILE}", each) for each in ranges]
    assert not any(server.seen)


@pytest.mark.parametrize("later", [DATA, DATA[::-1], DATA[:99]])
def test_a_later_run_resumes_unless_the_file_changed(server, tmp_path, later):
    server.drops = [40_001, 1, 1, 1]
    with pytest.raises(vg.DataError, match="3 requests failed"):
        server.fetch()
    assert not (tmp_path / FILE).exists()
    server.data = later
    server.fetch()
    assert (server.asked[-1][1], read_files(tmp_path)) == ("bytes=40000-", {FILE: later})


def test_a_server_without_ranges_and_a_part_that_is_too_long(server, tmp_path):
    (tmp_path / f".{FILE}.part").write_bytes(DATA + b"more")
    server.fetch()
    assert read_files(tmp_path) == {FILE: DATA}
    (tmp_path / FILE).unlink()
    server.ranges, server.drops = False, [500, 300]
    server.fetch()
    assert read_files(tmp_path) == {FILE: DATA}


@pytest.mark.parametrize(
    ("present", "requests"), [(DATA, 1), (DATA[:-1], 2), (DATA[::-1], 2)], ids=["whole", "cut", "other"]
)
def test_a_file_that_is_there_is_checked(server, tmp_path, present, requests):
    server.crc_of = DATA
    (tmp_path / FILE).write_bytes(present)
    server.fetch()
    assert (len(server.asked), read_files(tmp_path)) == (requests, {FILE: DATA})


def test_a_missing_or_corrupt_file_leaves_nothing(server, tmp_path):
    server.statuses, server.crc_of = [404], b"other"
    for cause in ("404", "checksum"):
        with pytest.raises(vg.DataError, match=cause):
            server.fetch()
        assert not read_files(tmp_path)
    assert len(server.asked) == 2


def test_only_the_files_needed(server):
    server.fetch("multi_dsprites")
    server.fetch("objects_room", "six_objects", "train")
    assert [path for path, _ in server.asked] == [
        "/mirror/multi_dsprites/multi_dsprites_colored_on_grayscale.tfrecords",
        "/mirror/objects_room/objects_room_test_six_objects.tfrecords",
        "/mirror/objects_room/objects_room_train.tfrecords",
    ]
    assert len(downloading.files_of("cater_with_masks")) == 200
    assert downloading.files_of("cater_with_masks", ["test"])[99:] == ["cater_with_masks_test.tfrecords-00099-of-00100"]
    for arguments in (["clevr"], ["tetrominoes", "test"]):
        with pytest.raises(ValueError, match=arguments[-1]):
            server.fetch(*arguments)
