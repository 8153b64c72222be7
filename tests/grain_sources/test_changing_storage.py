"""Local files that are replaced, lost or damaged, and disks that fail."""

import os
import pickle
import shutil
import subprocess
import sys
import time

import h5py
import numpy as np
import object_data
import psutil
import pytest

import viewgrain as vg
from examples import PIXELS, PNGS, write_array_record, write_hdf5, write_lmdb, write_tar, write_zip
from support import FORMATS, ROOT, assert_same, encode, samples, take, viewgrain, write_files
from viewgrain import transforms as T
from viewgrain.grain_sources import Frame, Lens, Scenes
from viewgrain.grain_sources.files import index_cache

BMPS = [encode(pixels, "BMP") for pixels in PIXELS]  # Of one size, so that any order fills the same bytes.


def named(order):
    return {f"{i:02d}.bmp": BMPS[i] for i in order}


def converted(format):
    def write(path, order):
        vg.convert([{"image": vg.Image(BMPS[i])} for i in order], path, format, workers=0)
        return next(path.glob("shard-*"))

    return write


def write_tfrecord(path, order):
    path.write_bytes(object_data.frames(BMPS[i] for i in order))
    return path


# Each gives the file that holds the pictures.
CONTAINERS = {
    "tar": lambda path, order: write_tar(path, named(order)),
    "zip": lambda path, order: write_zip(path, named(order), 0),
    "lmdb": lambda path, order: write_lmdb(
        path, dict(zip(named(range(12)), named(order).values(), strict=True)), False
    ),
    "hdf5": lambda path, order: write_hdf5(path, {"images": [PIXELS[i] for i in order]}),
    "chunked hdf5": lambda path, order: write_hdf5(
        path, {"images": [PIXELS[i] for i in order]}, chunks=(1, 14, 22, 3), compression="gzip"
    ),
    "encoded hdf5": lambda path, order: write_hdf5(path, {"images": [BMPS[i] for i in order]}),
    "arrayrecord": lambda path, order: write_array_record(path, [BMPS[i] for i in order]),
    "tfrecord": write_tfrecord,
} | {f"converted {format}": converted(format) for format in FORMATS}
EXPECTED = [{"image": pixels} for pixels in PIXELS]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_replaced_file_is_not_read_at_the_old_offsets(tmp_path, kind):
    file = CONTAINERS[kind](tmp_path / "data", range(12))
    source = vg.open(tmp_path / "data")
    for_a_worker = pickle.dumps(source)
    file.chmod(0o640)
    assert_same(samples(pickle.loads(for_a_worker)), EXPECTED)

    assert_same(samples(source), EXPECTED)
    CONTAINERS[kind](tmp_path / "new", range(11, -1, -1)).replace(file)
    with pytest.raises(vg.DataError, match="changed since it was opened"):
        samples(pickle.loads(for_a_worker))
    assert_same(samples(source), EXPECTED)  # It still has the old file open.


@pytest.mark.parametrize("kind", ["tar", "hdf5", "chunked hdf5", "tfrecord"])
def test_nor_is_one_that_is_overwritten_while_it_is_open(tmp_path, kind):
    file = CONTAINERS[kind](tmp_path / "data", range(12))
    os.utime(file, (0, 0))
    source = vg.open(file)
    assert_same(samples(source), EXPECTED)
    time.sleep(0.02)  # A tick of the file system's clock.
    shutil.copyfile(CONTAINERS[kind](tmp_path / "new", range(11, -1, -1)), file)
    os.utime(file, (0, 0))  # As a reproducible build does.
    with pytest.raises(vg.DataError, match="changed since it was opened"):
        samples(source)


@pytest.mark.parametrize("format", FORMATS)
def test_the_same_conversion_may_run_again_under_a_reader(pictures, tmp_path, format):
    for_a_worker = pickle.dumps(vg.convert(pictures, tmp_path, format, workers=0))
    vg.convert(pictures, tmp_path, format, workers=0, overwrite=True)
    source = pickle.loads(for_a_worker)
    assert_same(samples(source), samples(vg.open(pictures)))
    np.testing.assert_array_equal(source.labels, vg.open(pictures).labels)


EVERY_READ_FAILS_ONCE = """
import ctypes, itertools, json, pickle, sys
import numpy as np, viewgrain as vg
from viewgrain.grain_sources.files import retries

retries._WAITS = (0,)
countdown = ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "reads_before_failure")
for path in sys.argv[2:]:
    ds = vg.stream(vg.open(path), [vg.transforms.Render()], train=False)
    expected, pickled = np.stack([ds[i]["image"] for i in range(12)]), pickle.dumps(ds)
    for good in itertools.count():
        iterator = iter(vg.batches(pickle.loads(pickled), 12, threads=0, workers=0, on_error="replace"))
        countdown.value = good
        batch = next(iterator)
        has_failed, countdown.value = countdown.value < 0, -1
        stats = iterator.stats()
        assert (batch["image"] == expected).all(), (path, good)
        assert (stats["bad_records"], stats["io_retries"]) == (0, has_failed), (path, good, stats)
        if not has_failed:
            break
    print(good)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads a library")
def test_an_io_error_at_any_read_is_retried_and_is_no_bad_record(tmp_path):
    library = tmp_path / "failing.so"
    subprocess.run(["cc", "-shared", "-fPIC", ROOT / "tests/failing_reads.c", "-o", library], check=True)
    for kind, write in CONTAINERS.items():
        write(tmp_path / kind, range(12))
    command = [sys.executable, "-c", EVERY_READ_FAILS_ONCE, library, *(tmp_path / kind for kind in CONTAINERS)]
    result = subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    reads = dict(zip(CONTAINERS, map(int, result.stdout.split()), strict=True))
    assert all(count >= (1 if "lmdb" in kind else 4) for kind, count in reads.items()), reads


@pytest.mark.parametrize("kind", CONTAINERS)
def test_each_record_of_a_lost_file_counts_as_bad_and_the_file_is_logged_once(tmp_path, kind, caplog):
    files = [CONTAINERS[kind](tmp_path / f"part {number}", range(12)) for number in range(4)]
    source = pickle.dumps(vg.open(tmp_path / "part ?"))
    files[1].unlink()

    def bad_records(limit):
        ds = vg.stream(pickle.loads(source), [T.Render()])
        iterator = iter(vg.batches(ds, 16, on_error="replace", max_bad_records=limit, threads=0))
        for _ in range(9):
            next(iterator)
        return iterator.stats()["bad_records"]

    assert bad_records(12) == 12
    assert caplog.text.count("Skipped") == 1
    with pytest.raises(vg.DataError, match="over 11 records are bad"):
        bad_records(11)


def test_an_index_is_stale_if_a_file_changes_while_it_is_built(tmp_path):
    root = write_files(tmp_path / "data", {"a.png": PNGS[0], "x.txt": "1", "edit me": ""})
    time.sleep(0.05)  # So that the files count as settled.

    def frames(reader):
        pose = np.eye(4)
        pose[0, 3] = float(reader.bytes("x.txt"))
        if pose[0, 3] == 1:
            (root / "x.txt").write_text("2")
            time.sleep(0.05)
        yield Frame("scene", "a.png", pose, Lens(9, 9, 11, 7))

    vg.register_layout("edited", detect=lambda store: False, open=lambda store: Scenes(store, frames))
    places = [vg.open(root, layout="edited")[0]["camera"].world_from_camera[0, 3] for _ in range(2)]
    assert places == [1, 2]


def test_an_index_is_stale_once_a_dangling_links_target_appears(tmp_path):
    root = write_files(tmp_path / "data", {"a/0.png": PNGS[0], "c/0.png": PNGS[2]})
    (root / "b").symlink_to(tmp_path / "disk/b")
    time.sleep(0.05)
    assert vg.open(root).class_names == ("a", "c")
    write_files(tmp_path / "disk", {"b/0.png": PNGS[1]})
    assert vg.open(root).class_names == ("a", "b", "c")


@pytest.mark.slow
def test_a_restarted_worker_rebuilds_a_deleted_cache(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "_SHARED_BYTES", 1)
    ds = vg.recipes.classification(vg.open(pictures), size=16)
    others = set(psutil.Process().children())
    iterator = iter(vg.batches(ds, 4, workers=1))
    batches = [next(iterator)]
    shutil.rmtree(tmp_path / "cache")
    (worker,) = set(psutil.Process().children()) - others
    worker.kill()
    assert_same(batches + take(iterator, 9), take(vg.batches(ds, 4, workers=0), 10))
    assert iterator.stats()["worker_restarts"] == 1
    assert any((tmp_path / "cache").glob("*.index"))


def test_a_rebuilt_index_must_be_the_same(tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index_cache, "_SHARED_BYTES", 1)
    for_a_worker = pickle.dumps(vg.open(write_files(tmp_path / "data", named(range(1, 4)))))
    shutil.rmtree(tmp_path / "cache")
    write_files(tmp_path / "data", named([0]))
    with pytest.raises(vg.DataError, match="changed since it was opened"):
        pickle.loads(for_a_worker)


CHECK_EACH = """
import contextlib, io, sys
from viewgrain.commands.cli import main
for path in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()):
        status = main(["check", path])
    print(status)
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lmdb", "converted lmdb"])
def test_check_reports_a_flipped_bit_in_an_lmdb_page_header(tmp_path, kind):
    file = CONTAINERS[kind](tmp_path / "sound", range(12))
    data, page = file.read_bytes(), os.sysconf("SC_PAGE_SIZE")
    in_tree = [at for at in range(2 * page, len(data), page) if data[at + 10 : at + 12] in (b"\1\0", b"\2\0")]
    # The high bytes of the free space's start, which gives the number of nodes, and of the first node's place.
    places = [(at + offset, bit) for at in in_tree[:3] for offset, bit in ((13, 0x40), (13, 0x04), (17, 0x80))]
    for number, (at, bit) in enumerate(places):
        copy = tmp_path / str(number)
        target = copy if kind == "lmdb" else shutil.copytree(tmp_path / "sound", copy) / file.name
        target.write_bytes(data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :])
    command = [sys.executable, "-c", CHECK_EACH, tmp_path / "sound", *(tmp_path / str(n) for n in range(len(places)))]
    result = subprocess.run(command, capture_output=True, text=True)
    assert len(places) == 9
    assert (result.returncode, result.stdout.split()) == (0, ["0", *"1" * 9])


@pytest.mark.slow
def test_hdf5plugins_filters_work_in_workers_and_in_conversion(tmp_path):
    import hdf5plugin

    with h5py.File(tmp_path / "data.h5", "w") as file:
        smooth = np.repeat(PIXELS, 4, axis=2)
        column = file.create_dataset("images", data=smooth, chunks=(1, 14, 88, 3), **hdf5plugin.Zstd())
        assert column.id.get_storage_size() < smooth.nbytes  # A filter that gains nothing is skipped.
    ds = vg.stream(vg.open(tmp_path / "data.h5"), [T.Render()], train=False)
    np.testing.assert_array_equal(take(vg.batches(ds, 12, workers=1))[0]["image"], smooth)
    assert viewgrain("convert", tmp_path / "data.h5", tmp_path / "out", "--workers=1").returncode == 0
    assert_same(samples(vg.open(tmp_path / "out")), [{"image": pixels} for pixels in smooth])
