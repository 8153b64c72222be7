"""Writers that share a bucket or a disk: rivals, successors of a killed one, and the hosts of one job."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grain
import pytest

import servers
import viewgrain as vg
from support import FORMATS, ROOT, Gated, assert_same, read_files, samples, write_files
from viewgrain.conversion import destination, lease
from viewgrain.grain_sources.files import retries

RENEWAL, EXPIRY = 0.1, 1.5
URL = "s3://bucket/out"
PRELUDE = f"""
import json, pathlib, signal, sys, time
import support, viewgrain as vg
from viewgrain.conversion import lease
signal.signal(signal.SIGINT, signal.default_int_handler)
lease._RENEWAL_SECONDS, lease._EXPIRY_SECONDS = {RENEWAL}, {EXPIRY}
place, gate = json.loads(sys.argv[1]), pathlib.Path(sys.argv[2])
"""
CONVERT = "vg.convert(support.Gated(gate), shard_size=4, workers=0, **place)"
LAST_OF_THREE = """
import grain

def function(batch):
    if batch["data"][0] == 20:
        gate.with_name("waiting-2").touch()
        time.sleep(600)
    return batch["data"] ** 2

vg.precompute(grain.MapDataset.range(24), function, batch_size=2, shard_size=4, shard=(2, 3), workers=0, **place)
"""


@pytest.fixture(autouse=True)
def _one_machine(tmp_path, monkeypatch):
    for name, value in (servers.OFFLINE | {"VIEWGRAIN_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retries, "_WAITS", (0.001,) * 6)
    monkeypatch.setattr(lease, "_RENEWAL_SECONDS", RENEWAL)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", EXPIRY)


@pytest.fixture
def out(tmp_path):
    """Where the destination's files lie."""
    (tmp_path / "served").mkdir()
    return tmp_path / "served/out"


@pytest.fixture
def web(out):
    with servers.serving(out.parent) as server:
        yield server


@pytest.fixture
def bucket(web):
    return {"destination": URL, "storage_options": servers.s3_options(web.url)}


@pytest.fixture(params=["disk", "bucket"])
def place(request, out):
    return {"destination": str(out)} if request.param == "disk" else request.getfixturevalue("bucket")


def eventually(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextlib.contextmanager
def elsewhere(code, place, tmp_path, cache="another cache"):
    """Runs `code` as another machine would, with a cache of its own, until it waits at its gate."""
    (tmp_path / "gate").touch()
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "VIEWGRAIN_CACHE": str(tmp_path / cache)}
    command = [sys.executable, "-c", PRELUDE + code, json.dumps(place), tmp_path / "gate"]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: any(tmp_path.glob("waiting-*")) or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            yield process
        finally:
            process.kill()


def convert(tmp_path, **options):
    return vg.convert(Gated(tmp_path / "no gate"), **{"shard_size": 4, "workers": 0} | options)


def squares(host=0, hosts=1, function=lambda batch: batch["data"] ** 2, **place):
    options = {"batch_size": 2, "shard_size": 4, "shard": (host, hosts), "workers": 0, "progress": False}
    return [int(each["latent"]) for each in vg.precompute(grain.MapDataset.range(24), function, **options, **place)]


def assert_as_unbroken(out, tmp_path, **options):
    convert(tmp_path, destination=tmp_path / "unbroken", **options)
    assert read_files(out) == read_files(tmp_path / "unbroken")


def rewritten(web):
    return [name for name, count in web.written.items() if count > 1 and "/lease" not in name]


@pytest.mark.slow
def test_a_rival_is_refused_by_name_and_a_successor_resumes(bucket, web, out, tmp_path, monkeypatch):
    with elsewhere(CONVERT, bucket, tmp_path) as first, monkeypatch.context() as patch:
        patch.setattr(lease, "_EXPIRY_SECONDS", 60)  # However busy this machine is.
        rivals = [
            lambda: convert(tmp_path, overwrite=True, **bucket),
            lambda: squares(**bucket),
            lambda: squares(1, 2, **bucket),
        ]
        for rival in rivals:
            with pytest.raises(vg.DataError, match=rf"another conversion is writing here \(process {first.pid} on "):
                rival()
        assert len(list(out.glob("shard-*"))) == len(list(out.glob(".unfinished/shard-*"))) == 5
    os.utime(out / ".unfinished/lease", (2**32, 2**32))  # Another clock, far ahead.
    convert(tmp_path, **bucket)
    assert_as_unbroken(out, tmp_path)
    assert not rewritten(web)


@pytest.mark.slow
def test_a_writer_that_lost_its_lease_publishes_and_removes_nothing(bucket, out, tmp_path):
    with elsewhere(CONVERT, bucket, tmp_path) as first:
        first.send_signal(signal.SIGSTOP)
        convert(tmp_path, format="hdf5", **bucket)
        published = read_files(out)
        (tmp_path / "gate").unlink()
        first.send_signal(signal.SIGCONT)
        assert "another conversion took over" in first.communicate(timeout=180)[1]
    assert published.items() <= read_files(out).items()
    assert not list(out.glob(".unfinished/*"))
    assert_same(samples(vg.open(out)), samples(Gated(tmp_path / "no gate")[n] for n in range(40)))


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "cache"), [(signal.SIGINT, "another cache"), (signal.SIGKILL, "cache")])
def test_nobody_waits_after_ctrl_c_or_a_kill_on_the_same_machine(bucket, out, tmp_path, caplog, ending, cache):
    with elsewhere(CONVERT, bucket, tmp_path, cache) as first:
        first.send_signal(ending)
        first.wait(180)
    assert (out / ".unfinished/lease").exists() == (ending == signal.SIGKILL)
    convert(tmp_path, **bucket)
    assert "Waiting" not in caplog.text
    assert_as_unbroken(out, tmp_path)


@pytest.mark.slow
def test_a_disk_whose_locks_do_not_work_still_refuses_a_rival(out, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError("no locks")

    monkeypatch.setattr(destination.fcntl, "flock", flock)
    with elsewhere(CONVERT, {"destination": str(out)}, tmp_path) as first, monkeypatch.context() as patch:
        patch.setattr(lease, "_EXPIRY_SECONDS", 60)
        with pytest.raises(vg.DataError, match=f"process {first.pid} on "):
            convert(tmp_path, destination=out)
        (tmp_path / "gate").unlink()
        assert first.wait(180) == 0
    assert_as_unbroken(out, tmp_path)


@pytest.mark.slow
def test_every_host_that_waits_says_which_one_died(place, out, tmp_path, caplog):
    with elsewhere(LAST_OF_THREE, place, tmp_path) as last, ThreadPoolExecutor() as pool:
        others = [pool.submit(squares, host, 3, **place) for host in (0, 1)]
        last.kill()

        def told():
            return {each.thread for each in caplog.records if f"host 2 (process {last.pid} on " in each.getMessage()}

        try:
            eventually(lambda: len(told()) == 2)
        finally:
            results = [squares(2, 3, **place), *(each.result() for each in others)]
    assert results == [[number**2 for number in range(24)]] * 3
    squares(destination=tmp_path / "one")
    assert read_files(out) == read_files(tmp_path / "one")


def test_no_name_is_written_by_two_hosts(bucket, web, out, tmp_path):
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: squares(host, 3, **bucket), range(3)))
    assert not rewritten(web)
    assert len([name for name in web.written if "/lease" in name]) == 3
    squares(destination=tmp_path / "one")
    assert read_files(out) == read_files(tmp_path / "one")


def test_a_shard_that_two_hosts_redo_at_once_is_uploaded_once(bucket, web, out, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        squares(function=lambda batch: batch["data"] ** 2 // (1 // int(batch["data"][0] != 20)), **bucket)
    (lost,) = out.glob("shard-00004-*")
    lost.unlink()
    web.written.clear()
    together, holds = threading.Barrier(2, timeout=180), destination.Destination._holds

    def racing(self, file, part):
        is_held = holds(self, file, part)
        if part.file == lost.name:
            together.wait()
        return is_held

    monkeypatch.setattr(destination.Destination, "_holds", racing)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda host: squares(host, 2, **bucket), range(2))) == [[n**2 for n in range(24)]] * 2
    assert web.written[f"out/{lost.name}"] == 1
    assert not rewritten(web)


def test_a_writer_that_stalls_at_its_last_write_leaves_its_successors_dataset(bucket, out, tmp_path, monkeypatch):
    write = destination._Bucket.write

    def stalling(self, name, data, **condition):
        if name == "manifest.json" and b"arrayrecord" in data:
            monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "another cache"))
            convert(tmp_path, format="hdf5", **bucket)
        write(self, name, data, **condition)

    monkeypatch.setattr(lease.Lease, "_renew", lambda self: None)
    monkeypatch.setattr(lease, "_EXPIRY_SECONDS", 0.1)
    monkeypatch.setattr(destination._Bucket, "write", stalling)
    with pytest.raises(vg.DataError, match="another conversion finished first"):
        convert(tmp_path, **bucket)
    assert_as_unbroken(out, tmp_path, format="hdf5")


def test_a_writer_that_got_the_lease_late_overwrites_nothing(bucket, out, tmp_path, monkeypatch):
    convert(tmp_path, destination=tmp_path / "first", format="hdf5")
    write_files(out, {".unfinished/lease": "damaged"})
    monkeypatch.setattr(lease, "_successor", lambda *_: write_files(out, read_files(tmp_path / "first")) and None)
    with pytest.raises(vg.DataError, match="already here"):
        convert(tmp_path, **bucket)
    assert_as_unbroken(out, tmp_path, format="hdf5")


def test_a_write_that_arrived_counts_though_its_reply_was_lost(bucket, out, tmp_path, monkeypatch, caplog):
    reply, lost = servers._Handler.reply, []

    def losing(handler, status, *rest, **more):
        if handler.command == "PUT" and status == 200 and handler.path.endswith(("/lease", "/manifest.json")):
            lost.append(handler.path.rpartition("/")[2])
            return reply(handler, 500)
        return reply(handler, status, *rest, **more)

    class Slow(Gated):
        def __getitem__(self, index):
            eventually(lambda: len(lost) > 2)
            return super().__getitem__(index)

    monkeypatch.setattr(servers._Handler, "reply", losing)
    vg.convert(Slow(tmp_path / "no gate"), shard_size=4, workers=0, **bucket)
    assert lost.count("manifest.json") == 1
    assert "Waiting" not in caplog.text
    assert_as_unbroken(out, tmp_path)


def test_a_stopped_upload_keeps_its_shards(bucket, web, out, tmp_path):
    records = [{"value": number} for number in range(9)]
    options = {"workers": 0, "shard_size": 3, **bucket}
    with pytest.raises(TypeError, match="Record 7"):
        vg.convert([*records[:7], {"value": object()}, records[8]], **options)
    with pytest.raises(vg.DataError, match="did not finish"):
        vg.open(URL, storage_options=bucket["storage_options"])
    assert len(list(out.glob("shard-*"))) == 2
    assert [each["value"] for each in vg.convert(records, **options)] == list(range(9))
    assert not rewritten(web)


def test_a_foreign_prefix_is_not_touched(bucket, web, out, tmp_path):
    write_files(out, {"notes.txt": "mine"})
    with pytest.raises(vg.DataError, match="not a converted dataset"):
        convert(tmp_path, overwrite=True, **bucket)
    assert not web.written


def test_an_overwrite_mends_a_damaged_shard_and_leaves_the_others_alone(place, out, tmp_path):
    convert(tmp_path, **place)
    damaged, *others = sorted(out.glob("shard-*"))
    damaged.write_bytes(bytes(damaged.stat().st_size))
    before = [each.stat().st_mtime_ns for each in others]
    convert(tmp_path, overwrite=True, **place)
    assert [each.stat().st_mtime_ns for each in others] == before
    assert_as_unbroken(out, tmp_path)


@pytest.mark.slow
def test_a_bucket_gets_the_files_that_a_folder_would(pictures, tmp_path):
    with servers.moto() as (options, client):
        for format in [*FORMATS, "tfds"]:
            target, given = f"s3://bucket/{format}", {"workers": 0, "storage_options": options}
            vg.convert(pictures, target, "tfds", **given)
            with pytest.raises(vg.DataError, match="already here"):
                vg.convert(pictures, target, format, **given)
            remote = vg.convert(pictures, target, format, shard_size=12, overwrite=True, **given)
            local = vg.convert(pictures, tmp_path / format, format, workers=0, shard_size=12)
            assert repr(remote) == repr(local)
            assert_same(samples(remote), samples(local))
            uploaded = {name.removeprefix(f"bucket/{format}/"): client.cat_file(name) for name in client.find(target)}
            assert uploaded == read_files(tmp_path / format)
    assert not read_files(tmp_path / "cache/uploads")
