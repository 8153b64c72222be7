"""Each stated limit is the real one, and its refusal names it."""

import gzip
import struct

import msgpack
import numpy as np
import PIL.Image
import pytest
import xxhash

import viewgrain as vg
from support import encode, texture
from viewgrain.core import codecs, decompressing
from viewgrain.core.codecs.rle import decode_rle
from viewgrain.core.errors import Undecodable
from viewgrain.grain_sources.files.local import LocalFile
from viewgrain.grain_sources.records import encoding, tf_example
from viewgrain.grain_sources.stores.store import FilesStore

PIXELS = texture(9, 14)


def claiming(format, height, width):
    """A file whose header states this size."""
    data = encode(PIXELS, format)
    layout, old, new = {
        "BMP": ("<ii", (14, 9), (width, height)),
        "GIF": ("<HH", (14, 9), (width, height)),
        "PNG": (">II", (14, 9), (width, height)),
        "JPEG": (">HH", (9, 14), (height, width)),
        "TIFF": ("<HHIIHHII", (256, 4, 1, 14, 257, 4, 1, 9), (256, 4, 1, width, 257, 4, 1, height)),
    }[format]
    return data.replace(struct.pack(layout, *old), struct.pack(layout, *new), 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["BMP", "GIF", "PNG", "JPEG", "TIFF"])
def test_the_limit_on_pixels(format):
    assert codecs.parse(claiming(format, 2**13, 2**15)).size == (2**13, 2**15)
    with pytest.raises(Undecodable, match="the limit is 268,435,456"):
        codecs.parse(claiming(format, 2**13, 2**15 + 1))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["BMP", "GIF", "PNG", "TIFF", "TIFF tiff_lzw"])
def test_pillows_own_limit_neither_applies_nor_changes(monkeypatch, format):
    picture = PIL.Image.fromarray(PIXELS).quantize(16)
    data = encode(picture, format.split()[0], compression=format.partition(" ")[2] or None)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 10)
    np.testing.assert_array_equal(codecs.parse(data).decode(), picture.convert("RGB"))
    np.testing.assert_array_equal(codecs.parse(data).decode_labels(), picture)
    assert PIL.Image.MAX_IMAGE_PIXELS == 10


def test_the_limits_of_single_formats_are_named():
    assert codecs.parse(encode(np.ones((1, 10**6), np.uint8))).decode().all()
    with pytest.raises(Undecodable, match="the limit for a side is 1,000,000"):
        codecs.parse(claiming("PNG", 1, 10**6 + 1))
    with pytest.raises(ValueError, match="the limit is 268,435,456"):
        decode_rle({"size": [1, 2**28 + 1], "counts": [2**28 + 1]})


def test_the_limit_on_a_file_that_was_given_by_name(tmp_path):
    with (tmp_path / "x").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(vg.DataError, match="limit for one file is 1,073,741,824"):
        FilesStore([LocalFile(tmp_path / "x")]).read("x")


def test_the_limit_on_what_a_gzip_file_expands_to(monkeypatch):
    monkeypatch.setattr(decompressing, "MAX_MEMBER_BYTES", 1000)
    data = gzip.compress(b"a" * 400) + gzip.compress(b"b" * 600)
    assert decompressing.decompressed(data, "x") == b"a" * 400 + b"b" * 600
    with pytest.raises(vg.DataError, match="over 1,000 bytes, the limit"):
        decompressing.decompressed(data + gzip.compress(b"c"), "x")
    with pytest.raises(vg.DataError, match="ends early"):
        decompressing.decompressed(data[:-1], "x")


def nested(levels):
    value = 1
    for level in range(levels):
        value = [value] if level % 2 else {"$": value}
    return value


def test_a_field_is_stored_and_read_up_to_the_limit_on_nesting():
    assert encoding.unpack(encoding.pack(vg.View(a=nested(100)), "x"), "x")[0]["a"] == nested(100)
    with pytest.raises(TypeError, match=r"Record x: .* more than 100 levels"):
        encoding.pack(vg.View(a=nested(101)), "x")
    for levels in (101, 1000, 10**5):
        body = msgpack.packb(["x", {"a": 1}])[:-1] + b"\x91" * levels + b"\1"
        with pytest.raises(vg.DataError, match="more than 100 levels"):
            encoding.unpack(xxhash.xxh3_64_digest(body) + body, "x")


def test_an_example_cannot_nest():
    record = tf_example.serialise({"a": b"x"}) + b"\x13" * 10**5 + b"\x14" * 10**5  # Groups of an unknown field.
    for parse in (tf_example.parse, tf_example.bodies):
        with pytest.raises(vg.DataError, match=r"not a tf\.Example"):
            parse(record, "x")
