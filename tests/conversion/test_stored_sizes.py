"""Conversion stores each record's size, so that `sizes` reads no record."""

import io
import json

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import viewgrain as vg
from support import FORMATS, ROOT, encode, read_files, texture, write_files
from viewgrain.conversion import shards
from viewgrain.grain_sources.records.converted import ConvertedSource

EXIF = PIL.Image.Exif()
EXIF[0x0112] = 6
FILES = {
    f"{i:02d}.jpg": encode(texture(40 + 4 * i, 120, i), "JPEG", exif=EXIF.tobytes() if i % 3 == 1 else b"")
    for i in range(9)
}
SIZES = [[40 + 4 * i, 120][:: -1 if i % 3 == 1 else 1] for i in range(9)]


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "pictures", FILES)


def convert(source, destination, format="arrayrecord", **options):
    return vg.convert(source, destination, format, **{"shard_size": 2, "workers": 0} | options)


def unread(source):
    """The sizes, which must take no record."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ConvertedSource, "read", None)
        return source.sizes.tolist()


def without_sizes(folder):
    """Makes a dataset as earlier releases wrote it."""
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / manifest["columns"].pop("canvas_sizes")["file"]).unlink()
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_every_format_has_the_sizes(folder, tmp_path, format):
    converted = convert(folder, tmp_path / "out", format)
    assert unread(converted) == SIZES
    assert converted.sizes.dtype == np.int32
    assert converted.fingerprint == vg.open(folder).fingerprint


def test_the_sizes_are_those_after_shrinking_also_from_workers(folder, tmp_path):
    small = convert(convert(folder, tmp_path / "full"), tmp_path / "small", max_side=60, workers=2)
    stored = [PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(view["image"].data))) for view in small]
    assert unread(small) == [[each.height, each.width] for each in stored] == (np.array(SIZES) // 2).tolist()


def test_subsets_mirrors_and_joins_keep_them_and_their_fingerprints(folder, tmp_path):
    parts = [tmp_path / "a", tmp_path / "b"]
    convert(vg.open(folder)[:4], parts[0]), convert(folder, parts[1], xflip=True)
    every = SIZES[:4] + SIZES * 2
    assert unread(vg.open(parts)) == every
    assert unread(vg.open(parts)[::-3]) == every[::-3]
    assert unread(vg.open(parts, first=6, xflip=True, cache="encoded")) == every[:6] * 2
    fingerprint = vg.open(parts).fingerprint
    for part in parts:
        without_sizes(part)
        assert (vg.open(parts).sizes.tolist(), vg.open(parts).fingerprint) == (every, fingerprint)


def test_plain_arrays_have_the_size_that_reading_gives(tmp_path):
    turned = vg.Image(FILES["01.jpg"])
    records = [{"image": texture(6, 8)}, vg.View(image=turned, mask=texture(44, 120)[..., 0] > 128), {"text": "no"}]
    converted = convert(records, tmp_path / "out")
    assert unread(converted) == [[6, 8], list(converted[1].size), [0, 0]] == [[6, 8], [44, 120], [0, 0]]


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_a_resumed_run_has_the_sizes_of_all_shards(folder, tmp_path, is_from_an_earlier_release):
    (folder / "07.jpg").write_bytes(b"damaged")
    with pytest.raises(vg.DataError):
        convert(folder, tmp_path / "out")
    receipts = list((tmp_path / "out").rglob("shard-*.json"))
    assert len(receipts) == 3
    for file in receipts * is_from_an_earlier_release:
        listed = {key: value for key, value in json.loads(file.read_bytes())[1].items() if key != "sizes"}
        file.write_bytes(shards._with_checksum(json.dumps(listed).encode()))
    assert unread(convert(write_files(folder, FILES), tmp_path / "out")) == SIZES


@pytest.mark.parametrize("is_from_an_earlier_release", [False, True])
def test_an_extended_dataset_has_all_the_sizes(folder, tmp_path, is_from_an_earlier_release):
    convert(folder, out := tmp_path / "out", limit=5)
    if is_from_an_earlier_release:
        without_sizes(out)
    before = read_files(out)
    assert convert(folder, out, limit=5).sizes.tolist() == SIZES[:5]
    assert read_files(out) == before
    assert unread(convert(folder, out)) == SIZES


def test_an_old_dataset_is_scanned_once():
    old = ROOT / "tests/stored/version_1/lmdb"
    assert vg.open(old).sizes.tolist() == unread(vg.open(old)) == [[4, 6]] * 3


def test_a_layout_that_rebuilds_its_records_has_their_sizes(poses, tmp_path):
    source = vg.open(poses, split="test")
    assert convert(source, tmp_path / "out").sizes.tolist() == [list(view.size) for view in source]
