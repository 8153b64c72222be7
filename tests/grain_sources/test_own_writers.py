"""What archivers and databases write, even where it is unusual."""

import bz2
import gzip
import io
import lzma
import pickle
import re
import shutil
import struct
import subprocess
import tarfile
import zipfile
import zlib

import lmdb
import pytest

import viewgrain as vg
from examples import LABELLED, PNGS, class_folders, families, write_lmdb, write_tar, write_zip
from servers import opened
from support import assert_same, samples, warnings_of, write_files
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.stores.tar import TarStore
from viewgrain.grain_sources.stores.zip import ZipStore

FILES, EXPECTED = class_folders()


def unclosed(files):
    archive = tarfile.TarFile(fileobj=(buffer := io.BytesIO()), mode="w")
    for name, data in files.items():
        member = tarfile.TarInfo(name)
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize("zeros", ["no padding", 0, 100, 512, 1024])
def test_a_tar_needs_no_end_mark(tmp_path, zeros):
    data, last = unclosed(FILES), list(FILES.values())[-1]
    data = data[: data.rindex(last) + len(last)] if zeros == "no padding" else data + bytes(zeros)
    path = write_files(tmp_path, {"x.tar": data}) / "x.tar"
    assert_same(samples(vg.open(path)), EXPECTED)
    assert TarStore(LocalFile(path)).is_unclosed == (zeros != 1024)


def test_a_tar_that_ends_after_a_long_name_is_truncated(tmp_path):
    data = unclosed({"0.png": PNGS[0], "x" * 200 + ".png": PNGS[1]})
    with pytest.raises(vg.DataError, match="truncated"):
        vg.open(write_files(tmp_path, {"x.tar": data[: data.index(PNGS[1]) - 512]}) / "x.tar")


@pytest.mark.parametrize("library", [gzip, bz2, lzma])
def test_compressed_streams_with_padding_between_them_convert_whole(tmp_path, caplog, library):
    """bsdtar pads what it writes to a pipe. Neither part has an end mark."""
    parts = [library.compress(unclosed(dict(list(FILES.items())[i::2]))) + bytes(400) for i in (0, 1)]
    path = write_files(tmp_path, {"x": b"".join(parts)}) / "x"
    assert_same(samples(vg.convert(path, tmp_path / "out", workers=0)), EXPECTED)
    assert "no end mark" in caplog.text


def test_an_archive_made_from_a_folder_higher_up(tmp_path, monkeypatch):
    write_files(tmp_path, {"work/notes": ""} | {f"data/{name}": data for name, data in FILES.items()})
    (tmp_path / "data/c/link.png").hardlink_to(tmp_path / "data/a/00.png")
    monkeypatch.chdir(tmp_path / "work")
    with tarfile.open("x.tar", "w") as tar, zipfile.ZipFile("x.zip", "w") as zip:
        tar.add("../data")
        for name in [*FILES, "c/link.png"]:
            zip.write(f"../data/{name}")
    for name in ("x.tar", "x.zip"):
        assert_same(samples(vg.open(name)), samples(vg.open("../data")))


def test_a_file_appended_over_a_link_replaces_it(tmp_path):
    files = {"0.png": PNGS[0], "./1.png": (tarfile.SYMTYPE, "0.png"), "1.png": PNGS[1]}
    assert vg.open(write_tar(tmp_path / "x.tar", files))[1]["image"].data == PNGS[1]


def test_an_incremental_dump_gives_no_classes_named_by_its_times(tmp_path):
    write_files(tmp_path / "data", FILES)
    if not shutil.which("tar") or subprocess.run(["tar", "-G", "-cf", "x.tar", "data"], cwd=tmp_path).returncode:
        pytest.skip("GNU tar is absent")
    with pytest.raises(vg.DataError, match="incremental dump"):
        vg.open(tmp_path / "x.tar")


def test_an_lmdb_whose_last_pages_were_freed_unwritten(tmp_path):
    path = write_lmdb(tmp_path / "db", families())
    with lmdb.open(str(path), map_size=2**26) as environment:
        for count in (300, 600, 900):
            with environment.begin(write=True) as transaction:
                for key in (keys := [b"~%d" % i for i in range(count)]):
                    transaction.put(key, bytes(500))
                transaction.put(b"~", bytes(400 * count))
                for key in [b"~", *keys]:
                    transaction.delete(key)
        assert (path / "data.mdb").stat().st_size <= environment.info()["last_pgno"] * environment.stat()["psize"]
    assert_same(samples(vg.open(path)), LABELLED)


@pytest.mark.parametrize("protocol", [0, 1])
def test_an_lmdb_of_pickles_that_have_no_signature(tmp_path, protocol):
    source = vg.open(write_lmdb(tmp_path / "db", {str(i): pickle.dumps((PNGS[i], i), protocol) for i in range(3)}))
    assert [(view["image"].data, view["label"]) for view in source] == [(PNGS[i], i) for i in range(3)]


def test_shards_with_no_end_mark_give_one_warning_on_every_open(tmp_path, caplog):
    shards = {f"{i}.tar": unclosed({"0.png": PNGS[i], "0.cls": b"1"}) + bytes(1024 * (i == 0)) for i in range(3)}
    for options in ({}, {}, {"layout": "webdataset"}):
        warnings = warnings_of(caplog, write_files(tmp_path, shards), **options)
        shards = {}
        assert re.search(r"2 TAR\(s\) have no end mark, such as \S*1\.tar", str(warnings))
        assert str(warnings).count("no end mark") == 1


def zip_from_windows(path, has_both_names=False):
    """Its folders are named in GBK, in which the second happens to be valid UTF-8."""
    with zipfile.ZipFile(path, "w") as archive:
        for placeholder, folder in (("~~", "狗"), ("^^", "猫")):
            member, name = zipfile.ZipInfo(f"{placeholder}/0.png"), f"{folder}/0.png"
            field = b"\1" + struct.pack("<I", zlib.crc32(name.encode("gbk"))) + name.encode()
            member.extra = struct.pack("<HH", 0x7075, len(field)) + field if has_both_names else b""
            archive.writestr(member, PNGS[0])
    path.write_bytes(path.read_bytes().replace(b"~~/", "狗/".encode("gbk")).replace(b"^^/", "猫/".encode("gbk")))
    return path


def test_zip_names_in_a_code_page(tmp_path, caplog):
    def names(path, encoding=None):
        return list(ZipStore(LocalFile(path)).in_encoding(encoding).names)

    plain, both = zip_from_windows(tmp_path / "x.zip"), zip_from_windows(tmp_path / "y.zip", True)
    assert names(plain, "gbk") == names(both) == ["狗/0.png", "猫/0.png"]
    assert not caplog.text
    assert "狗/0.png".encode("gbk").decode("cp437") in names(plain)
    assert "Pass encoding=" in caplog.text
    with pytest.raises(vg.DataError, match="not ascii text"):
        names(plain, "ascii")


def test_a_zip_of_over_4_gib_whose_offsets_wrap_around(tmp_path):
    """As macOS writes it. The file is sparse, with a hole of 2 GiB before each member but the first."""
    data = write_zip(tmp_path / "x.zip", {f"{i}.png": PNGS[i] for i in range(4)}).read_bytes()
    with zipfile.ZipFile(tmp_path / "x.zip") as archive, (tmp_path / "y.zip").open("wb") as file:
        starts = [*(info.header_offset for info in archive.infolist()), archive.start_dir]
        listing = bytearray(data[starts[-1] :])
        for i, entry in enumerate(re.finditer(b"PK\1\2", bytes(listing))):
            struct.pack_into("<I", listing, entry.start() + 42, file.seek(starts[i] + i * 2**31) % 2**32)
            file.write(data[starts[i] : starts[i + 1]])
        struct.pack_into("<I", listing, len(listing) - 6, file.tell() % 2**32)
        file.write(listing)
    assert [view["image"].data for view in vg.open(tmp_path / "y.zip")] == PNGS[:4]


def test_a_remote_tar_with_no_end_mark(web, root, caplog):
    write_files(root, {"x.tar": unclosed(FILES)})
    assert_same(samples(opened(web, "http", "x.tar")), EXPECTED)
    assert "no end mark" in caplog.text
