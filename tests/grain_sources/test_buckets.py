import gzip
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
import time
import traceback

import numpy as np
import object_data
import pytest

import rooms
import servers
import viewgrain as vg
from examples import IN_ANY_STORE, IN_ONE_CONTAINER, PNGS, STORES, class_folders, write_tar, write_zip
from servers import opened
from support import FORMATS, assert_same, read_files, samples, take, write_files
from viewgrain.commands.cli import main
from viewgrain.grain_sources.files import buckets, copies, retries

pytestmark = pytest.mark.usefixtures("offline", "cache")


def assert_equal_sources(remote, local):
    assert (remote.layout, repr(remote)) == (local.layout, repr(local))  # With the length and the fingerprint.
    assert (remote.splits, remote.class_names) == (local.splits, local.class_names)
    assert_same(samples(pickle.loads(pickle.dumps(remote))), samples(local))


def photo_batches(source, count, **options):
    return take(vg.batches(vg.recipes.classification(source, size=32), 8, **options), count)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "store"), [("http", "folder"), ("gs", "wrapped zip"), ("s3", "tar"), ("gs", "lmdb")]
)
def test_every_layout_in_every_store(web, root, scheme, store):
    for name, (_, files, expected, options) in IN_ANY_STORE.items():
        local = vg.open(STORES[store](root / name, files), **options)
        remote = opened(web, scheme, name, **options)
        assert repr(remote) == repr(local)
        assert_same(samples(remote), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "name"), [("http", "chunks"), ("s3", "chunks"), ("gs", "WAI"), ("s3", "Replica")])
def test_scenes_and_their_conversion(web, root, scheme, name):
    local = vg.open(write_files(root / "data", rooms.files_of(name)))
    assert_equal_sources(opened(web, scheme, "data"), local)
    vg.convert(local, root / "converted", workers=0)
    for remote in (opened(web, scheme, "data"), opened(web, scheme, "converted")):
        np.testing.assert_equal(*(source.catalog.group_array("covisibility", 0) for source in (remote, local)))


@pytest.mark.parametrize("name", IN_ONE_CONTAINER)
def test_every_container(web, root, name):
    path = IN_ONE_CONTAINER[name][1](root / "data")
    assert_equal_sources(opened(web, "gs", path.relative_to(root)), vg.open(path))


@pytest.mark.slow
def test_in_motos_s3(s3_server, root):
    options, client = s3_server
    files = {name.replace("/", "/a b+c%20#?é", 1): data for name, data in class_folders()[0].items()}
    write_files(root / "folder", files | {".hidden/x.png": PNGS[0]})
    write_zip(root / "all.zip", files)
    for path in root.rglob("*"):
        if path.is_file():
            client.pipe_file(f"bucket/moto/{path.relative_to(root)}", path.read_bytes())
    client.call_s3("put_object", Bucket="bucket", Key="moto/folder/")  # As a console makes a folder.
    for name in ("folder", "all.zip"):
        assert_equal_sources(vg.open(f"s3://bucket/moto/{name}", storage_options=options), vg.open(root / name))
    for absent in ("s3://bucket/moto/fold", "s3://absent/folder", "s3://bucket/moto/*.tar"):
        with pytest.raises(vg.DataError, match=re.escape(absent) + ": no "):
            vg.open(absent, storage_options=options)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
def test_parts_by_folder_and_pattern(web, root, scheme):
    (root / "parts").mkdir()
    for part in range(11):
        write_tar(root / f"parts/p-{part}.tar", {f"{part}.png": PNGS[part], f"{part}.cls": str(part)})
    for pattern in ("parts", "parts/", "parts/*.tar", "*/p-{0..2}.tar", "**/p-[12].tar"):
        assert_equal_sources(opened(web, scheme, pattern), vg.open(f"{root}/{pattern}"))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "gs"])
def test_cameras_and_the_files_beside_a_dataset(web, root, scenes, poses, scheme):
    shutil.copytree(scenes, root / "car_train")
    (root / "car_train_list.txt").write_text("\n".join(vg.open(scenes).group_names[1:]))
    remote = opened(web, scheme, "car_train")
    assert len(remote) == 24
    assert_equal_sources(remote, vg.open(root / "car_train"))
    (root / "chosen.txt").write_text(vg.open(scenes).group_names[0])
    chosen = f"{web.url if scheme == 'http' else 'gs://bucket'}/chosen.txt"
    assert len(opened(web, scheme, "car_train", object_list=chosen)) == 12

    shutil.copytree(poses, root / "poses")
    sources = opened(web, scheme, "poses/test"), vg.open(root / "poses/test")  # Its models are beside it.
    assert repr(sources[0]) == repr(sources[1])
    assert_same(*(take(vg.batches(vg.recipes.pose(source), 2, threads=1, workers=0), 1) for source in sources))


def test_tfrecords_and_tfds(web, root, pictures, tmp_path):
    stem = "tetrominoes_train"
    records = object_data.scenes(stem, 5)
    object_data.write_records(root / f"{stem}.tfrecords", stem, records, compression="plain")
    object_data.write_port_file(root / f"{stem}.hdf5", records)
    vg.convert(pictures, root / "tfds", "tfds", workers=0, shard_size=9)
    (root / "tfds/manifest.json").unlink()
    for name in (f"{stem}.tfrecords", f"{stem}.hdf5", "tfds"):
        assert_equal_sources(opened(web, "gs", name), vg.open(root / name))
    (root / "packed.tfrecords").write_bytes(gzip.compress((root / f"{stem}.tfrecords").read_bytes()))
    write_tar(root / "packed.tgz", class_folders()[0], "w:gz")
    for name in ("packed.tfrecords", "packed.tgz"):
        converted = vg.convert(f"{web.url}/{name}", tmp_path / name, workers=0)
        assert_equal_sources(converted, vg.convert(root / name, tmp_path / f"local {name}", workers=0))


@pytest.mark.parametrize("format", FORMATS)
def test_a_converted_dataset_needs_no_index_pages(web, root, pictures, format):
    local = vg.convert(pictures, root / "data", format, workers=0, shard_size=9)
    web.has_index_pages = False
    remote = vg.open(f"{web.url}/data")
    assert sum(count for name, count in web.sent.items() if "shard" in name) == 3  # A byte of each.
    assert_equal_sources(remote, local)
    np.testing.assert_array_equal(remote.labels, local.labels)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
def test_with_latency_and_failures_batches_equal_local_ones(web, root, pictures, scheme):
    shutil.copytree(pictures, root / "folder")
    write_zip(root / "all.zip", read_files(pictures))
    vg.convert(pictures, root / "converted", workers=0, shard_size=6)
    web.latency, web.failures = 0.03, 0.05
    expected = photo_batches(vg.open(pictures), 8)
    for name in ("folder", "all.zip", "converted"):
        assert_same(photo_batches(opened(web, scheme, name), 8, on_error="replace", workers=0), expected)
    assert web.failed >= 5


def test_the_rows_of_one_batch_are_fetched_at_once(web, root, pictures):
    shutil.copytree(pictures, root / "folder")
    ds = vg.recipes.classification(opened(web, "http", "folder"), size=8, train=False)
    iterator = iter(vg.batches(ds, 23, threads=1, workers=0))
    iterator.get_state()  # The fingerprint's reads come one by one, as does one that shows the data to be remote.
    together, trial = threading.Barrier(23, timeout=20), iter([True])
    web.delay = lambda: next(trial, False) or together.wait()
    assert next(iterator)["valid"].all()
    assert not together.broken


@pytest.mark.slow
def test_a_state_restores_after_the_move_and_in_workers(s3_server, pictures):
    options, client = s3_server
    client.put(f"{pictures}/", "bucket/moved/", recursive=True)
    local = iter(vg.batches(vg.recipes.classification(vg.open(pictures), size=32), 8, start_step=5))
    source = vg.open("s3://bucket/moved", storage_options=options)
    remote = iter(vg.batches(vg.recipes.classification(source, size=32), 8))
    remote.set_state(local.get_state())
    assert_same(take(remote, 2), take(local, 2))


def test_a_record_costs_one_request(web, root):
    for store in ("folder", "zip", "tar"):
        STORES[store](root / store, class_folders()[0])
        source = opened(web, "gs", store)
        web.asked.clear()
        samples(source)
        assert web.asked.total() == len(source)


@pytest.mark.parametrize("scheme", ["http", "gs", "s3"])
@pytest.mark.parametrize("fault", [500, 503, 403, "drop", "short", "no ranges"])
def test_a_failure_of_the_storage_is_never_a_bad_record(web, root, scheme, fault):
    write_tar(root / "data.tar", class_folders()[0])
    source = opened(web, scheme, "data.tar")
    iterator = iter(vg.batches(vg.recipes.classification(source, size=8), 2, on_error="replace", threads=0))
    web.fault = lambda path: fault
    with pytest.raises(OSError, match=r"data\.tar: "):
        next(iterator)
    web.fault = lambda path: None
    assert_same([next(iterator)], take(vg.batches(vg.recipes.classification(vg.open(root), size=8), 2), 1))
    assert iterator.stats()["bad_records"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["zip", "tar", "SURF raw HDF5", "SURF encoded HDF5"])
def test_an_outage_at_any_request_of_opening_is_no_damage(web, root, cache, kind, monkeypatch):
    monkeypatch.setattr("viewgrain.grain_sources.files.urls._LEAST_BYTES", 16)
    monkeypatch.setattr("viewgrain.grain_sources.files.urls._MOST_BYTES", 1024)
    monkeypatch.setattr(retries, "_WAITS", ())
    STORES[kind](root / "data", class_folders()[0]) if kind in STORES else IN_ONE_CONTAINER[kind][1](root / "data")
    for good in range(1000):
        shutil.rmtree(cache, ignore_errors=True)
        faults = iter([None] * good + [503])
        web.fault = lambda path, faults=faults: next(faults, None)
        try:
            read = samples(vg.open(f"{web.url}/data"))
        except OSError:
            continue
        break
    assert good > 5
    assert next(faults, "spent") != "spent"  # So no failure was swallowed.
    assert_same(read, samples(vg.open(root / "data")))


@pytest.mark.slow
def test_a_stalled_request_times_out_and_is_repeated(web, root):
    write_tar(root / "data.tar", class_folders()[0])
    for scheme in ("http", "gs", "s3"):
        source = opened(web, scheme, "data.tar", storage_options={"timeout": 0.1})
        web.fault = lambda path: "stall"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(retries, "_WAITS", (0,))
            with pytest.raises(OSError, match=r"2 requests failed \(Timed?[oO]ut"):
                samples(source)
        web.fault = lambda path: None


@pytest.mark.parametrize(("scheme", "store"), [("http", "tar"), ("gs", "folder"), ("s3", "folder"), ("s3", "lmdb")])
def test_a_change_or_loss_is_bad_data_and_opening_again_sees_it(web, root, cache, scheme, store):
    files = {"a.png": PNGS[0], "b.png": PNGS[1] + b"1"}
    STORES[store](root / "data", files)
    source = pickle.dumps(opened(web, scheme, "data"))  # As for a worker that has yet to read.
    shutil.rmtree(cache / "copies", ignore_errors=True)
    (root / "data").rename(root / "old")
    with pytest.raises(vg.DataError, match="no such file"):
        samples(pickle.loads(source))
    STORES[store](root / "data", {"b.png": PNGS[1] + b"2", "c.png": PNGS[0]} if store != "folder" else files)
    with pytest.raises(vg.DataError, match="changed since it was opened"):
        samples(pickle.loads(source))
    assert_equal_sources(opened(web, scheme, "data"), vg.open(root / "data"))


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http", "gs"])
def test_indexes_are_cached_until_stale(web, root, scenes, scheme):
    shutil.copytree(scenes, root / "renders")
    first, last = sorted((root / "renders").rglob("pose/*.txt"))[::34]  # Detection reads the very last one.
    opened(web, scheme, "renders")
    web.sent.clear()
    before = opened(web, scheme, "renders")
    assert web.sent[str(last.relative_to(root))] <= 1
    last.write_bytes(first.read_bytes())
    after = opened(web, scheme, "renders")
    assert before.fingerprint != after.fingerprint == vg.open(root / "renders").fingerprint


@pytest.mark.slow
def test_secrets_stay_out_of_everything_that_is_shown_or_kept(web, root, s3_server, pictures, cache):
    write_tar(root / "data.tar", class_folders()[0])
    web.query = f"signature={servers.SECRET}"
    address = f"{web.url.replace('//', f'//me:{servers.SECRET}@')}/data.tar?{web.query}"
    options = {"http": {"headers": {"X-Key": servers.SECRET}}, "s3": s3_server[0]}
    source = vg.open(address, storage_options=options)
    converted = vg.convert(address, "s3://bucket/secret", workers=0, storage_options=options)
    shown = [
        repr(source),
        repr(vars(source)),
        repr(vars(converted)),
        repr(source[0]),
        repr(vars(source.catalog.inputs[0])),
    ]
    shown.append(json.dumps(iter(vg.batches(vg.recipes.classification(converted), 2)).get_state()))
    for fault in (403, 404, 500, "drop"):
        web.fault = lambda path, fault=fault: fault
        with pytest.raises((OSError, vg.DataError)) as caught:
            samples(source)
        shown += traceback.format_exception(caught.value)
    kept = [*s3_server[1].cat("bucket/secret", recursive=True, on_error="omit").values(), *read_files(cache).values()]
    assert len(kept) > 5
    assert servers.SECRET not in "".join(shown)
    assert servers.SECRET.encode() not in b"".join(kept)
    with pytest.raises(ValueError, match="several schemes, so give storage_options by scheme"):
        vg.convert(address, "s3://bucket/secret", storage_options=s3_server[0])


def test_a_redirect_is_followed_without_the_keys(web, root):
    write_tar(root / "data.tar", class_folders()[0])
    with servers.serving(root) as front:
        front.fault = lambda path: web.url + path
        source = vg.open(f"{front.url.replace('//', '//me:pw@')}/data.tar", storage_options={"headers": {"X-Key": "k"}})
        assert_same(samples(source), class_folders()[1])
    assert (front.last_headers["Authorization"], front.last_headers["X-Key"]) == ("Basic bWU6cHc=", "k")
    assert (web.last_headers["Authorization"], web.last_headers["X-Key"]) == (None, None)


def test_bad_addresses_and_a_missing_extra(web, pictures, monkeypatch):
    with pytest.raises(ValueError, match="ftp:// is not known"):
        vg.open("ftp://127.0.0.1/data")
    with pytest.raises(ValueError, match="cannot be written"):
        vg.convert(pictures, f"{web.url}/out")
    with pytest.raises(ValueError, match="all local or all remote"):
        vg.open([pictures, f"{web.url}/more"])
    web.fault = lambda path: 403
    with pytest.raises(OSError, match="access is denied"):
        vg.open(f"{web.url}/data")
    monkeypatch.setitem(sys.modules, "obstore", None)
    monkeypatch.setattr(buckets, "_obstore", buckets._obstore.__wrapped__)
    with pytest.raises(ImportError, match=r"needs obstore. Install viewgrain's extra `buckets`"):
        opened(web, "s3", "data")


@pytest.mark.slow
def test_the_command_line(web, root, s3_server, pictures, capsys):
    shutil.copytree(pictures, root / "photos")
    option = "storage_options=" + json.dumps({"s3": s3_server[0]})
    converting = ["convert", f"{web.url}/photos", "s3://bucket/cli", "--shard-size=12", "--workers=1", "--quiet"]
    assert main([*converting, "-o", option]) == 0
    assert "Wrote 23 records" in capsys.readouterr().out
    assert main(["info", "s3://bucket/cli", "--json", "-o", option]) == 0
    assert json.loads(capsys.readouterr().out)["records"] == 23
    assert main(["check", f"{web.url}/absent"]) == 1
    assert capsys.readouterr().err.count("\n") == 1


READER = """
import sys, numpy as np, viewgrain as vg
source = vg.open(sys.argv[1])
for index in np.random.default_rng(int(sys.argv[2])).integers(len(source), size=40).tolist():
    assert (source[index]["values"] == index).all()
"""


def numbers(root, format="arrayrecord", shards=8, each=4):
    records = [{"values": np.full(16, i, np.int32)} for i in range(shards * each)]
    vg.convert(records, root / "numbers", format, workers=0, shard_size=each)
    return max(path.stat().st_size for path in root.glob("numbers/shard-*"))


def reader(web, seed):
    return subprocess.Popen([sys.executable, "-c", READER, f"{web.url}/numbers", str(seed)])


def held(cache):
    with copies._changing(copies._folder()):
        return [path.stat().st_size for path in cache.glob("copies/*.*")]


@pytest.mark.slow
def test_processes_share_a_cache_and_keep_it_within_its_size(web, root, cache, monkeypatch):
    size = numbers(root, "lmdb")
    monkeypatch.setenv("VIEWGRAIN_CACHE_SIZE", str(2 * size))
    processes, most = [reader(web, seed) for seed in range(3)], 0
    while any(process.poll() is None for process in processes):
        most = max(most, sum(held(cache)))
        time.sleep(0.002)
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert most == 2 * size


@pytest.mark.slow
def test_each_shard_is_fetched_once_and_a_killed_download_is_cleared(web, root, cache):
    size = numbers(root)
    web.fault = lambda path: "stall" if any(cache.glob("copies/*.part")) else None
    victim = reader(web, 0)
    while not any(cache.glob("copies/*.part")) and victim.poll() is None:
        time.sleep(0.002)
    victim.kill()
    assert victim.wait() < 0
    web.fault, web.latency = lambda path: None, 0.02
    web.sent.clear()
    assert [process.wait() for process in [reader(web, 0), reader(web, 0)]] == [0, 0]
    assert {count // size for name, count in web.sent.items() if "shard" in name} == {1}
    assert not any(cache.glob("copies/*.part"))


def test_an_evicted_file_serves_its_reader_and_is_then_closed(web, root, cache, monkeypatch):
    size = numbers(root, "lmdb")
    monkeypatch.setenv("VIEWGRAIN_CACHE_SIZE", str(size))
    source = vg.open(f"{web.url}/numbers")
    in_use = source._shards[0].get()
    assert [source[i]["values"][0] for i in range(4, 32)] == list(range(4, 32))
    assert (len(in_use.read(3)) > 64, held(cache)) == (True, [size])
    del in_use
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            assert sum(str(cache) in line for line in maps) == 1
    monkeypatch.setenv("VIEWGRAIN_CACHE_SIZE", "1k")
    with pytest.raises(OSError, match=r"the cache holds 1,000. Set VIEWGRAIN_CACHE_SIZE"):
        source[0]


def test_a_damaged_shard_is_named_by_its_address(web, root):
    numbers(root, shards=1)
    (shard,) = root.glob("numbers/shard-*")
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(vg.DataError, match=f"{web.url}/numbers/{shard.name}: the file is truncated or damaged"):
        vg.open(f"{web.url}/numbers")[0]


@pytest.mark.slow
def test_the_shard_local_order_fetches_the_data_about_once(web, root, tmp_path, monkeypatch, caplog):
    total = 64 * numbers(root, shards=64, each=15)
    monkeypatch.setenv("VIEWGRAIN_CACHE_SIZE", str(total // 4))

    def fetched(order, hosts, steps):
        web.sent.clear()
        seen = []
        for host in range(hosts):
            monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / f"{host} of {hosts} for {steps}"))
            ds = order(vg.stream(vg.open(f"{web.url}/numbers"), []))
            seen += [batch["values"][:, 0] for batch in take(vg.batches(ds, 32, shard=(host, hosts)), steps)]
        return web.sent.total() / total, np.bincount(np.concatenate(seen))

    for hosts, epochs in ((4, 1), (1, 2)):
        times, counts = fetched(lambda ds: vg.shard_local(ds, 32), hosts, 30 * epochs)
        assert counts.tolist() == [epochs] * 960
        assert times < 1.3 * epochs
    assert not caplog.text
    monkeypatch.setattr(copies.Copy, "_wasted", 0)
    assert fetched(lambda ds: ds, 1, 6)[0] > 1.3  # The usual order, in a fifth of an epoch.
    assert "Use vg.shard_local" in caplog.text
