"""`Source.sizes`: the same as Pillow's, from few bytes, and read once."""

import collections
import dataclasses
import errno
import io
import json
import os
import pickle
import sys
import threading
import time
import zipfile

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import servers
import viewgrain as vg
from examples import write_lmdb, write_tar, write_zip
from support import encode, read_files, real, texture, write_files
from viewgrain.core.codecs import heads
from viewgrain.grain_sources import Source, as_source
from viewgrain.grain_sources.files import local
from viewgrain.grain_sources.layouts import registry

pytestmark = pytest.mark.usefixtures("cache")


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


def upright(data):
    with PIL.Image.open(io.BytesIO(data)) as picture:
        return list(PIL.ImageOps.exif_transpose(picture).size[::-1])


def expected(files):
    return [upright(files[name]) for name in sorted(files)]


def settle():
    """A file that changed within the clock's tick is not trusted to stay as it is."""
    time.sleep(0.03)


@pytest.fixture(scope="module")
def formats():
    kinds = [("jpg", "JPEG", {"exif": turned(orientation)}) for orientation in range(1, 9)]
    kinds += [(name.lower(), name, {"exif": turned(6)}) for name in ("PNG", "WEBP", "TIFF")]
    kinds += [(name.lower(), name, {}) for name in ("PNG", "WEBP", "BMP", "GIF", "PPM")]
    kinds += [("webp", "WEBP", {"lossless": True}), ("webp", "WEBP", {"icc_profile": bytes(9)})]
    kinds += [("jpg", "JPEG", {"icc_profile": os.urandom(count), "exif": turned(8)}) for count in (9000, 90000)]
    kinds += [("png", "PNG", {"icc_profile": os.urandom(9000), "exif": turned(5)})]
    return {
        f"{i:02d}.{ending}": encode(texture(131 + i, 190 - i, i), format, **options)
        for i, (ending, format, options) in enumerate(kinds)
    }


@pytest.fixture(scope="module")
def photos():
    """Each is over 40 kB."""
    return {f"{i:02d}.jpg": encode(texture(200 + i, 300 - i, i), "JPEG", quality=98) for i in range(24)}


@pytest.fixture
def reads(monkeypatch):
    """The bytes that have been read of each loose file."""
    counts, read_at = collections.Counter(), local._Tree.read_at

    def counted(tree, position, *most):
        data = read_at(tree, position, *most)
        counts[tree.names[position]] += len(data)
        return data

    monkeypatch.setattr(local._Tree, "read_at", counted)
    return counts


def write_webdataset(path, files):
    return write_tar(path, files | {f"{name[:2]}.cls": "1" for name in files})


def write_parquet(path, files):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    images = [{"bytes": files[name], "path": name} for name in sorted(files)]
    parquet.write_table(pyarrow.table({"image": images, "text": sorted(files)}), path, row_group_size=5)
    return path


WRITERS = {
    "folder": write_files,
    "deflated.zip": write_zip,
    "stored.zip": lambda path, files: write_zip(path, files, zipfile.ZIP_STORED),
    "bzip2.zip": lambda path, files: write_zip(path, files, zipfile.ZIP_BZIP2),
    "plain.tar": write_tar,
    "webdataset.tar": write_webdataset,
    "rows.parquet": write_parquet,
    "keys.lmdb": write_lmdb,
}


@pytest.mark.parametrize("name", WRITERS)
def test_sizes_are_pillows_in_every_format_and_container(formats, tmp_path, name):
    source = vg.open(WRITERS[name](tmp_path / name, formats))
    assert source.sizes.dtype == np.int32
    assert source.sizes.tolist() == expected(formats) == [list(view.size) for view in source]
    assert pickle.loads(pickle.dumps(source))[::-2].sizes.tolist() == expected(formats)[::-2]
    assert source[:0].sizes.shape == (0, 2)


def test_no_head_gives_a_wrong_size(formats):
    for data in formats.values():
        for length in (*range(0, 400, 3), 9100):
            if header := heads.header_in(lambda count, cut=data[:length]: cut):
                assert list(header.size[:: -1 if header.orientation > 4 else 1]) == upright(data)


@pytest.mark.parametrize("name", ["photos", "exif_orientation"])
def test_sizes_of_real_photos(name):
    source = vg.open(folder := real(name))
    stored = [PIL.Image.open(folder / source.name(i)) for i in range(len(source))]
    sizes = [list(each.size[:: 1 if each.getexif().get(0x0112, 1) > 4 else -1]) for each in stored]
    for each in stored:
        each.close()
    assert source.sizes.tolist() == sizes


def test_a_picture_with_a_mask_has_its_stored_size(tmp_path):
    files = {f"images/{i}.jpg": encode(texture(30, 50, i), "JPEG", exif=turned(6)) for i in range(3)}
    files |= {f"masks/{i}.png": encode(texture(30, 50, i)[..., 0] > 128) for i in range(3)}
    write_files(tmp_path / "data", files), settle()
    assert vg.open(tmp_path / "data").sizes.tolist() == [[30, 50]] * 3
    assert vg.open(tmp_path / "data", layout="pictures").sizes.tolist() == [[50, 30]] * 3 + [[30, 50]] * 3


def test_posed_views_give_their_heads_and_are_held_to_their_cameras(tmp_path, reads):
    files = {f"{i}.png": encode(texture(60, 40 if i == 5 else 90, i)) for i in range(9)}
    frames = [{"file_path": name, "transform_matrix": np.eye(4).tolist()} for name in files]
    files["transforms.json"] = json.dumps({"fl_x": 99, "w": 180, "h": 120, "frames": frames})
    source = vg.open(write_files(tmp_path / "scene", files))
    reads.clear()
    assert source.sizes.tolist() == [[0, 0] if i == 5 else [60, 90] for i in range(9)]
    assert list(reads.values()) == [4096] * 9


@pytest.mark.parametrize("name", ["folder", "deflated.zip", "webdataset.tar", "rows.parquet"])
def test_an_unreadable_header_gives_zeros(photos, tmp_path, name):
    bad = {"03.jpg": b"", "04.jpg": b"<html>Not found</html>", "05.jpg": photos["05.jpg"][:100]}
    files = photos | bad | {"06.jpg": photos["06.jpg"][:5000]}  # Only its pixels are cut short.
    path = WRITERS[name](tmp_path / name, files)
    for _ in range(2):
        assert vg.open(path).sizes.tolist() == [[0, 0] if n in bad else upright(photos[n]) for n in sorted(photos)]


def test_only_heads_are_read_and_only_once(photos, tmp_path, reads):
    folder = write_files(tmp_path / "data", photos | {f"{name[:2]}.txt": "a caption" for name in photos})
    settle()
    before, names = read_files(folder), sorted(photos)

    def read_for(sizes, **options):
        source = vg.open(folder, "captions", **options)
        reads.clear()
        assert source.sizes.tolist() == sizes
        return dict(reads)

    assert read_for(expected(photos)[:5] * 2, first=5, xflip=True) == dict.fromkeys(names[:5], 4096)
    assert read_for(expected(photos)[:8], first=8, cache="encoded") == dict.fromkeys(names[5:8], 4096)
    assert read_for(expected(photos)) == dict.fromkeys(names[8:], 4096)
    assert read_for(expected(photos) * 2, xflip=True) == {}
    assert read_files(folder) == before


def test_a_split_is_scanned_alone(photos, tmp_path, reads):
    files = {f"{'train' if i < 20 else 'val'}/{name}": photos[name] for i, name in enumerate(photos)}
    write_files(tmp_path / "data", files), settle()
    source = vg.open(tmp_path / "data", split="val")
    reads.clear()
    assert source.sizes.tolist() == expected(photos)[20:]
    assert sorted(reads) == sorted(files)[20:]
    assert vg.open(tmp_path / "data").sizes.tolist() == expected(photos)


def test_splits_of_one_length_do_not_share_sizes(photos, root):
    halves = {"train": dict(list(photos.items())[:12]), "test": dict(list(photos.items())[12:])}
    for split, files in halves.items():
        write_parquet(root / f"{split}-00000-of-00001.parquet", files)
    settle()
    for split in ("train", "test", "train"):
        assert vg.open(root, split=split).sizes.tolist() == expected(halves[split])


@pytest.mark.parametrize("name", ["folder", "stored.zip", "rows.parquet", "shards/0.parquet"])
def test_a_picture_that_is_replaced_in_place_is_noticed(photos, root, name):
    (root / "shards").mkdir()
    write, path = WRITERS.get(name, write_parquet), root / name.partition("/")[0]
    for files in (photos, photos | {"07.jpg": photos["20.jpg"]}):
        write(root / name, files), settle()
        assert vg.open(path).sizes.tolist() == expected(files)


def test_a_mended_picture_is_noticed_even_if_it_is_not_watched(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(local, "_MOST_WATCHED_FILES", 2)
    write_files(tmp_path / "data", photos | {"07.jpg": b"damaged"}), settle()
    assert vg.open(tmp_path / "data").sizes[7].tolist() == [0, 0]
    (tmp_path / "data/07.jpg").write_bytes(photos["07.jpg"])
    assert vg.open(tmp_path / "data").sizes.tolist() == expected(photos)


def test_an_archive_that_changed_after_opening_is_refused(photos, tmp_path):
    source = vg.open(write_tar(tmp_path / "data.tar", photos))
    write_tar(tmp_path / "data.tar", dict(list(photos.items())[1:]))
    with pytest.raises(vg.DataError, match="has changed"):
        _ = source.sizes


def test_a_transient_error_is_retried_or_raised(photos, tmp_path, monkeypatch):
    write_files(tmp_path / "data", photos), settle()
    failures, read_at = collections.Counter({9: 100}), local._Tree.read_at

    def failing(tree, position, *most):
        if failures[position] > 0:
            failures[position] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return read_at(tree, position, *most)

    sources = [vg.open(tmp_path / "data") for _ in range(2)]
    monkeypatch.setattr(local._Tree, "read_at", failing)
    with pytest.raises(OSError, match="Input/output"):
        _ = sources[0].sizes
    failures[9] = 3
    assert sources[1].sizes.tolist() == expected(photos)


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("name", ["folder", "deflated.zip", "stored.zip", "plain.tar"])
def test_a_remote_picture_takes_one_short_request_and_then_none(photos, offline, web, root, scheme, name):
    WRITERS[name](root / name, photos)
    for requests in (len(photos), 0):
        source = servers.opened(web, scheme, name)
        web.asked.clear(), web.sent.clear()
        assert source.sizes.tolist() == expected(photos)
        assert web.asked.total() == requests
        assert web.sent.total() <= 5000 * requests


def test_remote_requests_overlap(photos, web, root):
    source = servers.opened(web, "http", write_files(root / "data", photos).name)
    flying, most = set(), [0]

    def delay():
        flying.add(threading.get_ident())
        time.sleep(0.2)
        most[0] = max(most[0], len(flying))
        flying.remove(threading.get_ident())

    web.delay = delay
    assert source.sizes.tolist() == expected(photos)
    assert most[0] > 4


@pytest.mark.parametrize("fault", ["no ranges", "some fail", "all fail"])
def test_a_faulty_server_never_gives_zeros(formats, web, root, fault):
    source = servers.opened(web, "http", write_files(root / "data", formats).name)
    if fault == "all fail":
        web.fault = lambda path: 500 if "/07" in path else None
        with pytest.raises(OSError, match="requests failed"):
            _ = source.sizes
    web.fault, web.failures = lambda path: fault if fault == "no ranges" else None, 0.1 * (fault == "some fail")
    assert source.sizes.tolist() == expected(formats)


def test_an_object_that_is_replaced_in_a_bucket_is_noticed(photos, offline, web, root):
    for files in (photos, photos | {"07.jpg": photos["20.jpg"]}):
        write_files(root / "data", files)
        assert servers.opened(web, "s3", "data").sizes.tolist() == expected(files)


def test_a_users_records_have_sizes(photos, tmp_path):
    data, path = photos["00.jpg"], write_files(tmp_path, {"a.jpg": photos["01.jpg"]}) / "a.jpg"
    images = [data, path, texture(7, 9), PIL.Image.fromarray(texture(5, 3)), tmp_path / "absent.jpg"]
    records = [*({"image": image} for image in images), {"label": 1}]
    assert as_source(records).sizes.tolist() == [[200, 300], [201, 299], [7, 9], [5, 3], [0, 0], [0, 0]]

    calls = []
    lazy = [vg.View(image=vg.Image(lambda: calls.append(1) or data)) for _ in range(3)]
    mirrored = vg.open(as_source(lazy), xflip=True)
    calls.clear()
    assert mirrored[[2, 5]].sizes.tolist() == [[200, 300]] * 2
    assert len(calls) == 1
    assert lazy[2].size == (200, 300)
    assert len(calls) == 2


class Pair(Source):
    def __len__(self):
        return 2

    def read(self, index):
        return vg.View(image=vg.Image(texture(4 + index, 6)))


def test_a_subclass_may_have_sizes_of_its_own():
    class Assigning(Pair):
        def __init__(self):
            self.sizes = [(64, 64), (128, 128)]

    @dataclasses.dataclass
    class Declaring(Pair):
        sizes: list
        title: str

    class Scales:
        @property
        def sizes(self):
            return [(64, 64), (128, 128)]

    class Inheriting(Pair, Scales):
        pass

    for source in (Assigning(), Declaring([(64, 64), (128, 128)], "mine"), Inheriting()):
        assert source.sizes == [(64, 64), (128, 128)]
        assert as_source(source).sizes.tolist() == source[:].sizes.tolist() == [[4, 6], [5, 6]]
    assert Pair().sizes.tolist() == [[4, 6], [5, 6]]


def test_a_users_wrapper_does_not_inherit_sizes(photos, tmp_path):
    class Cropped(Source):
        inner = vg.open(write_files(tmp_path / "data", photos))

        def __len__(self):
            return len(self.inner)

        def describe(self):
            return self.inner.catalog

        def read(self, index):
            return vg.transforms.CenterCrop((20, 30)).map(self.inner[index])

    assert Cropped().sizes.tolist() == vg.open(Cropped(), xflip=True).sizes.tolist()[24:] == [[20, 30]] * 24


def test_what_a_users_layout_gives_is_not_cached(photos, tmp_path):
    write_files(tmp_path / "data", photos), settle()
    for step in (1, -1):

        def open(store, step=step):
            return [{"image": store.read(name)} for name in list(store.names)[::step]]

        vg.register_layout("mine", detect=lambda store: True, open=open)
        assert vg.open(tmp_path / "data").sizes.tolist() == expected(photos)[::step]
        registry._registered.clear()


@pytest.mark.parametrize(("is_terminal", "quiet", "is_shown"), [(True, 0, True), (True, 99, False), (False, 0, False)])
def test_progress_is_shown_on_a_terminal_when_slow(monkeypatch, is_terminal, quiet, is_shown):
    monkeypatch.setattr(sys, "stderr", output := type("Output", (io.StringIO,), {"isatty": lambda _: is_terminal})())
    monkeypatch.setattr("viewgrain.grain_sources.sizes._QUIET_SECONDS", quiet)
    assert len(Pair().sizes) == 2
    assert ("Reading sizes" in output.getvalue()) == is_shown
