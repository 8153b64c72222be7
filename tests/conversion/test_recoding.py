"""Shrinking and the zstd codec."""

import contextlib
import io

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import assert_same, decoded, difference, encode, every_kind_of_field, render, samples, take, texture
from viewgrain import transforms as T
from viewgrain.core.codecs.zstd import Zstd


def test_zstd_is_lossless_and_keeps_the_batches_and_the_state(pictures, tmp_path, caplog):
    views = every_kind_of_field()
    converted = vg.convert(views, tmp_path / "fields", codec="zstd")
    assert_same(samples(converted), samples(views))
    assert all(converted[0][name].data.startswith(b"VGZ1") for name in ("image", "pixels", "depth", "mask"))

    sources = vg.open(pictures), vg.convert(pictures, tmp_path / "pictures", codec="zstd")
    plain, recoded = (vg.batches(vg.recipes.classification(source, 16), 23) for source in sources)
    assert_same(take(recoded, 2), take(plain, 2))
    assert iter(recoded).get_state() == iter(plain).get_state()


def test_zstd_keeps_the_orientation_and_says_that_it_leaves_jpegs(tmp_path, caplog):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    views = [vg.View(image=vg.Image(encode(texture(20, 30), format, exif=exif))) for format in ("JPEG", "PNG")]
    converted = vg.convert(views, tmp_path, codec="zstd")
    assert_same(samples(converted), samples(views))
    assert converted[0]["image"].data == views[0]["image"].data
    assert "leaves JPEGs" in caplog.text


def test_a_damaged_zstd_picture_decodes_or_is_a_data_error():
    data, rng, shapes = Zstd.encode(texture(9, 11)), np.random.default_rng(0), []
    for _ in range(500):
        damaged = bytearray(data[: rng.choice([len(data), rng.integers(5, len(data))])])
        damaged[rng.integers(4, min(len(damaged), 40))] = rng.integers(256)
        with contextlib.suppress(vg.DataError):
            shapes.append(decoded(damaged).shape)
    assert set(shapes) == {(9, 11, 3)}


@pytest.mark.parametrize("format", ["arrayrecord", "tfds"])
def test_shrinking_takes_every_field_along(tmp_path, format):
    views = every_kind_of_field()
    shrunk = vg.convert(views, tmp_path, format, max_side=15)
    for view, stored in zip(views, shrunk, strict=True):
        expected, actual = render(view, T.Resize((10, 15))), render(stored)
        assert difference(actual.pop("image"), expected.pop("image")).max() <= 3  # Its alpha is kept.
        assert_same([actual], [expected])
        assert PIL.Image.open(io.BytesIO(stored["image"].data)).mode == "RGBA"
    np.testing.assert_allclose(render(shrunk[0])["K"], np.diag([12.5, 15, 1]))


def test_max_side_leaves_small_pictures_alone_and_changes_the_fingerprint(pictures, tmp_path):
    source, shrunk = vg.open(pictures), vg.convert(pictures, tmp_path, max_side=180)
    assert shrunk.fingerprint != source.fingerprint
    for view, stored in zip(source, shrunk, strict=True):
        assert stored.size == tuple(round(side * min(1, 180 / max(view.size))) for side in view.size)
        assert (stored["image"].data == view["image"].data) == (max(view.size) <= 180)
        assert stored["image"].data[:2] == view["image"].data[:2]
        assert difference(render(stored)["image"], render(view, T.Resize(stored.size))["image"]).mean() < 3


def test_quality_sets_the_jpeg_tables_and_never_enlarges_a_jpeg(tmp_path):
    picture = texture(60, 90)
    files = [encode(picture), encode(picture, "JPEG", quality=98), encode(picture, "JPEG", quality=20)]
    stored = [view["image"].data for view in vg.convert([{"image": vg.Image(f)} for f in files], tmp_path, quality=70)]
    tables = [
        PIL.Image.open(io.BytesIO(data)).quantization for data in (*stored[:2], encode(picture, "JPEG", quality=70))
    ]
    assert tables[0] == tables[1] == tables[2]
    assert stored[2] == files[2]
