"""Archives and databases as people have them, and damaged."""

import contextlib
import gzip
import os
import pickle
import shutil
import stat
import struct
import subprocess
import sys
import tarfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor

import lmdb
import numpy as np
import pytest

import viewgrain as vg
from examples import (
    IN_ONE_CONTAINER,
    LABELLED,
    PIXELS,
    PNGS,
    STORES,
    class_folders,
    families,
    write_lmdb,
    write_tar,
    write_zip,
)
from support import FORMATS, assert_same, encode, render, samples, texture, viewgrain, write_files
from viewgrain.grain_sources.files import index_cache, paths
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.stores.lmdb_file import LmdbFile
from viewgrain.grain_sources.stores.store import FolderStore

FILES, EXPECTED = class_folders()


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_zip_methods_are_read_and_their_crc_is_checked(tmp_path, method, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)  # Every size and offset then goes in ZIP64 records.
    path = write_zip(tmp_path / "x.zip", FILES, method)
    assert b"PK\6\6" in path.read_bytes()
    assert_same(samples(vg.open(path)), EXPECTED)
    data = bytearray(path.read_bytes())
    data[300] ^= 1
    path.write_bytes(data)
    with pytest.raises(vg.DataError, match=r"x\.zip: a/00\.png: .*CRC"):
        render(vg.open(path)[0])


def test_a_zip_from_windows_or_macos(tmp_path):
    files = {"top\\" + name.replace("/", "\\").replace("c", "~~"): data for name, data in FILES.items()}
    litter = {"__MACOSX/top/a/._00.png": "x", "top/.DS_Store": "x", "top/": "", "top/a/": "", "top/a/Thumbs.db": "x"}
    path = write_zip(tmp_path / "x.zip", files | litter)
    path.write_bytes(b"#!self-extractor\n" + path.read_bytes().replace(b"top\\~~", "top\\é".encode()))  # No UTF-8 flag.
    source = vg.open(path)
    assert source.class_names == ("a", "b", "é")
    assert_same(samples(source), EXPECTED)


@pytest.mark.parametrize(
    ("signature", "offset", "value", "cause"),
    [
        (b"PK\1\2", 8, 1, "encrypted.*Extract"),
        (b"PK\1\2", 10, 9, "Deflate64.*Extract"),
        (b"PK\5\6", 4, 2, "multi-part.*Join"),
    ],
)
def test_zips_that_cannot_be_read_are_refused_at_open(tmp_path, signature, offset, value, cause):
    data = bytearray(write_zip(tmp_path / "x.zip", FILES).read_bytes())
    data[data.rindex(signature) + offset] = value
    with pytest.raises(vg.DataError, match=cause):
        vg.open(write_files(tmp_path, {"x.zip": data}) / "x.zip")


def test_a_member_cannot_swell_past_its_listed_size_or_the_limit(tmp_path):
    data = bytearray(write_zip(tmp_path / "x.zip", {"0.png": bytes(10**7)}).read_bytes())
    for size, cause in ((100, "corrupt"), (2**31, "limit")):
        struct.pack_into("<I", data, data.rindex(b"PK\1\2") + 24, size)
        with pytest.raises(vg.DataError, match=cause):
            render(vg.open(write_files(tmp_path, {"x.zip": data}) / "x.zip")[0])


@pytest.mark.parametrize("name", ["0.png", "dataset.json"])
def test_a_huge_file_is_refused_unread(tmp_path, name):
    write_files(tmp_path, {"0.png": PNGS[0], name: ""})
    os.truncate(tmp_path / name, 2**33)
    with pytest.raises(vg.DataError, match=f"{name}.*limit"):
        render(vg.open(tmp_path)[0])


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_tar_long_names_and_links(tmp_path, format):
    long = "./é" + "x" * 150
    files = {
        ".": (tarfile.DIRTYPE, ""),
        "./a/0.png": PNGS[5],
        f"{long}/0.png": PNGS[0],
        "./b": (tarfile.SYMTYPE, "a"),
        "./a/1.png": (tarfile.LNKTYPE, f"{long}/0.png"),
        "./a/2.png": (tarfile.SYMTYPE, "../a/1.png"),
        "a/0.png": PNGS[1],  # Appended later, so it wins.
    }
    source = vg.open(write_tar(tmp_path / "x.tar", files, format=format))
    assert source.class_names == ("a", "b", long[2:])
    assert [view["image"].data for view in source] == [PNGS[i] for i in (1, 0, 0, 1, 0, 0, 0)]


def test_names_and_links_never_lead_outside(tmp_path):
    outside = write_files(tmp_path, {"secret.png": PNGS[0]}) / "secret.png"
    for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
        for target in (str(outside), "../secret.png", "0.png"):
            source = vg.open(write_tar(tmp_path / "x.tar", {"0.png": (kind, target), "1.png": PNGS[1]}))
            with pytest.raises(vg.DataError, match=r"0\.png: it is a link to something outside"):
                render(source[0])
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        link = zipfile.ZipInfo("0.png")
        link.external_attr = (stat.S_IFLNK | 0o777) << 16
        archive.writestr(link, str(outside))
    with pytest.raises(vg.DataError, match="outside"):
        render(vg.open(tmp_path / "x.zip")[0])
    for write in (write_zip, write_tar):
        with pytest.raises(vg.DataError, match="leads outside"):
            vg.open(write(tmp_path / "archive", {"a/../../secret.png": PNGS[1]}))
    listed = {"0.png": PNGS[1], "labels.txt": "0.png 1\n../secret.png 2\n"}
    assert len(vg.open(write_files(tmp_path / "data", listed))) == 1
    with pytest.raises(vg.DataError, match="no such file in the dataset"):
        vg.open(tmp_path / "data", label_file="../secret.png")


def test_folder_links_in_a_circle_end(tmp_path):
    files = {"a/0.png": PNGS[0], "b/0.png": PNGS[1], "a/self": (tarfile.SYMTYPE, "."), "a/top": (tarfile.SYMTYPE, "..")}
    assert len(vg.open(write_tar(tmp_path / "x.tar", files))) == 2
    with pytest.raises(vg.DataError, match="links"):
        vg.open(
            write_tar(tmp_path / "y.tar", files | {"a/b": (tarfile.SYMTYPE, "../b"), "b/a": (tarfile.SYMTYPE, "../a")})
        )


def test_a_sparse_member_is_refused_by_name(tmp_path):
    with pytest.raises(vg.DataError, match=r"holes\.png: it is a sparse"):
        vg.open(write_tar(tmp_path / "x.tar", {"holes.png": (tarfile.GNUTYPE_SPARSE, "")}, format=tarfile.GNU_FORMAT))


def test_tars_joined_by_cat_are_read_whole(tmp_path):
    halves = [write_tar(tmp_path / str(i), dict(list(FILES.items())[i::2])).read_bytes() for i in (0, 1)]
    assert_same(samples(vg.open(write_files(tmp_path, {"x.tar": b"".join(halves)}) / "x.tar")), EXPECTED)


def test_a_tar_cut_inside_a_member_or_with_a_bad_header_is_not_taken_for_shorter(tmp_path):
    path = write_tar(tmp_path / "x.tar", FILES)
    with tarfile.open(path) as archive:
        member, data = archive.getmembers()[5], path.read_bytes()
    cuts = member.offset + 1, member.offset + 511, member.offset_data, member.offset_data + member.size - 1
    for damaged in (*(data[:cut] for cut in cuts), data[: member.offset] + b"?" + data[member.offset + 1 :]):
        path.write_bytes(damaged)
        with pytest.raises(vg.DataError, match="truncated or damaged"):
            vg.open(path)


@pytest.mark.slow
@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_compressed_tar_converts_but_does_not_open(tmp_path, compression):
    path = write_tar(tmp_path / "x", FILES, f"w:{compression}")
    with pytest.raises(vg.DataError, match=r"no random access.*convert"):
        vg.open(path)
    assert_same(samples(vg.convert(path, tmp_path / "out", shard_size=5, workers=2 * (compression == "gz"))), EXPECTED)
    assert not list((tmp_path / "out").rglob("*.tmp"))
    for damaged in (path.read_bytes()[:-40], gzip.compress(b"words")):
        with pytest.raises(vg.DataError, match="x: the file is truncated"):
            vg.convert(write_files(tmp_path, {"x": damaged}) / "x", tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_an_lmdb_opens_twice_without_a_lock_file_or_write_access(tmp_path):
    path = write_lmdb(tmp_path / "db", families())
    (path / "lock.mdb").unlink()
    (tmp_path / "link").symlink_to(path)
    (path / "data.mdb").chmod(0o444)
    for source in [vg.open(other) for other in (path, path, tmp_path / "link", path / "data.mdb")]:
        assert_same(samples(source), LABELLED)
    assert os.listdir(path) == ["data.mdb"]


def test_an_lmdb_that_the_user_has_open_is_explained(tmp_path):
    path = write_lmdb(tmp_path / "db", families())
    with lmdb.open(str(path)), pytest.raises(vg.DataError, match="Close that environment"):
        vg.open(path)


@pytest.mark.parametrize("store", ["zip", "tar", "lmdb"])
def test_an_index_is_cached_and_follows_its_file(tmp_path, monkeypatch, store):
    path = STORES[store](tmp_path / "data", FILES)
    time.sleep(0.05)  # A file changed this instant is not trusted.
    vg.open(path)
    with monkeypatch.context() as patch:
        patch.delattr(index_cache, "_save")
        assert len(vg.open(path)) == 12
    assert len(vg.open(STORES[store](path, FILES | {"d/0.png": PNGS[0]}))) == 13


def test_a_large_index_reaches_workers_by_reference(tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "cache"))
    source = vg.open(write_zip(tmp_path / "x.zip", {f"{'x' * 200}{i:03d}.png": PNGS[0] for i in range(500)}))
    by_value = pickle.dumps(source)
    monkeypatch.setattr(index_cache, "_SHARED_BYTES", 1000)
    by_reference = pickle.dumps(source)
    assert len(by_reference) < len(by_value) / 20
    np.testing.assert_array_equal(render(pickle.loads(by_reference)[499])["image"], PIXELS[0])
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(render(pickle.loads(by_reference)[499])["image"], PIXELS[0])
    assert len(pickle.loads(pickle.dumps(source))) == 500


CONTAINERS = {
    "x.zip": lambda path: write_zip(path, FILES),
    "x.tar": lambda path: write_tar(path, FILES),
    "x.lmdb": IN_ONE_CONTAINER["SURF raw LMDB"][1],
    "raw.h5": IN_ONE_CONTAINER["SURF raw HDF5"][1],
    "encoded.h5": IN_ONE_CONTAINER["SURF encoded HDF5"][1],
    "x.array_record": IN_ONE_CONTAINER["ArrayRecord of pictures"][1],
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_truncated_container_is_a_data_error(tmp_path, name):
    data = CONTAINERS[name](tmp_path / name).read_bytes()
    end = len(data.rstrip(b"\0")) if name == "x.tar" else len(data)
    lengths = {0, 1, 30, 600, end - 1, *np.random.default_rng(0).integers(end, size=25).tolist()}
    if name == "x.tar":  # It may end between members.
        with tarfile.open(tmp_path / name) as archive:
            for last in (member.offset_data + member.size for member in archive):
                lengths -= set(range(last, last + -last % 512 + 1))
    for length in lengths:
        with pytest.raises(vg.DataError, match=f"{length}-{name}"):
            samples(vg.open(write_files(tmp_path, {f"{length}-{name}": data[:length]}) / f"{length}-{name}"))


@pytest.mark.slow
def test_an_lmdb_that_a_download_left_half_zeros_is_a_data_error(tmp_path):
    path = write_lmdb(tmp_path / "db", {f"{i:05d}": PNGS[0] for i in range(400)}) / "data.mdb"
    data = path.read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    result = viewgrain("check", path)
    assert (result.returncode, "truncated or damaged" in result.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["x.zip", "x.tar"])
def test_a_damaged_archive_gives_true_members_or_a_data_error(tmp_path, name):
    data, rng, failures = CONTAINERS[name](tmp_path / name).read_bytes(), np.random.default_rng(0), 0
    headers = [i for i in range(len(data)) if data.startswith((b"PK", b"/0"), i)]
    for _ in range(400):
        damaged = bytearray(data)
        damaged[min(rng.choice(headers) + rng.integers(160 if name == "x.tar" else 46), len(data) - 1)] = rng.integers(
            256
        )
        (tmp_path / name).write_bytes(damaged)
        try:
            assert {view["image"].data for view in vg.open(tmp_path / name)} <= set(PNGS)
        except vg.DataError:
            failures += 1
    assert 50 < failures < 400


LIMITED = """
import resource, sys
import viewgrain as vg
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
source = vg.open(sys.argv[1])
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as pool:
    read = list(pool.map(lambda i: (int(source[i]["label"]), source[i]["image"].size), [*range(1100)] * 2))
assert read == [(i, (2, 3)) for i in range(1100)] * 2
"""


@pytest.mark.slow
@pytest.mark.parametrize("format", ["tar", *FORMATS])
def test_more_shards_than_open_files(tmp_path, format):
    png = encode(texture(2, 3))
    if format == "tar":
        for i in range(1100):
            write_tar(tmp_path / f"{i}.tar", {"0.png": png, "0.cls": str(i)})
    else:
        vg.convert(
            [{"image": vg.Image(png), "label": i} for i in range(1100)], tmp_path, format, shard_size=1, workers=0
        )
    subprocess.run([sys.executable, "-c", LIMITED, tmp_path], check=True, timeout=300)
    with contextlib.suppress(OSError):
        shutil.rmtree(tmp_path)


def test_positions_in_a_folder_map_to_the_top_store(tmp_path):
    write_files(tmp_path / "data", dict.fromkeys(["a/0", "b/0", "b/1", "b/2", "b/3"], b"x"))
    folder = FolderStore(LocalFile(tmp_path / "data")).under("b")
    for positions in (range(4), range(0, 4, 2), range(3, -1, -1), [1, 3]):
        assert [folder.top.names[at] for at in folder.in_top(positions)] == [f"b/{at}" for at in positions]


def test_one_thread_opens_an_lmdb_while_another_closes_it(tmp_path):
    file = paths.given(write_lmdb(tmp_path / "db", {"key": b"value"}) / "data.mdb")
    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(lambda _: LmdbFile(file).get(b"key"), range(2000))) == {b"value"}
