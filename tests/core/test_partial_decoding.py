"""Decoding a part of a file gives what other libraries give for the whole of it."""

import contextlib
import io
import struct
import zlib

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import decoded, encode, exr, exr_channel, pillow_rgb, real, render, texture
from viewgrain import transforms as T
from viewgrain.core import codecs, native
from viewgrain.core.codecs import exr_zip
from viewgrain.core.codecs.base import Patch
from viewgrain.core.codecs.zstd import Zstd

PICTURE = texture(203, 317)


def regions(size, count=30):
    rng = np.random.default_rng(0)
    for _ in range(count):
        (top, bottom), (left, right) = (sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in size)
        yield left, top, right, bottom
    yield 0, 0, size[1], size[0]
    yield size[1] - 17, size[0] - 17, size[1], size[0]


def assert_regions_equal(data, whole, count=30):
    picture = codecs.parse(data)
    for region in regions(picture.size, count):
        left, top, right, bottom = region
        actual = picture.decode_region(region).covering(region).samples
        np.testing.assert_array_equal(actual, whole[top:bottom, left:right], str(region), strict=True)


def rows_of(data, rows):
    picture = codecs.parse(data)
    return picture.decode_plane(None, (0, min(rows), picture.size[1], max(rows) + 1)).whole(picture.size)[rows]


def by_our_exr_reader(data, size, name):
    return Patch(*exr_zip.channel(data, exr_zip.lines_of(data), size, 0, name).decoded()).whole(size)


def share_decoded(data, region=(100, 100, 140, 140)):
    picture = codecs.parse(data)
    return np.prod(picture.decode_region(region).samples.shape[:2]) / np.prod(picture.size)


def drafted(data, factor):
    picture = PIL.Image.open(io.BytesIO(data))
    picture.draft(picture.mode, (picture.width // factor, picture.height // factor))
    return np.asarray(picture)


def sprite(box=(90, 40, 230, 170)):
    """A textured disc with a soft edge, on nothing."""
    left, top, right, bottom = box
    rows, columns = np.mgrid[:203, :317]
    radius = np.hypot((2 * columns - left - right) / (right - left), (2 * rows - top - bottom) / (bottom - top))
    alpha = ((1 - radius) * 2000).clip(0, 255).astype(np.uint8)
    return np.dstack([PICTURE, alpha]) * (alpha > 0)[..., None]


def png(samples, filters):
    """A file with the given filter on each row, by the formulas of the PNG specification."""
    height, width, step = samples.shape
    padded = np.pad(samples.astype(int), ((1, 0), (1, 0), (0, 0)))
    left, up, corner = padded[1:, :-1], padded[:-1, 1:], padded[:-1, :-1]
    nearest = np.argmin([abs(left + up - corner - each) for each in (left, up, corner)], axis=0)
    predictions = 0 * up, left, up, (left + up) // 2, np.choose(nearest, (left, up, corner))
    rows = (bytes([f]) + (samples[y] - predictions[f][y]).astype(np.uint8).tobytes() for y, f in enumerate(filters))
    header = struct.pack(">IIBB3x", width, height, 8, {1: 0, 2: 4, 3: 2, 4: 6}[step])
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(b"".join(rows)), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


@pytest.mark.parametrize("factor", [1, 2, 4, 8])
@pytest.mark.parametrize("restart", [0, 1, 4, 7, 20])
@pytest.mark.parametrize("subsampling", [0, 1, 2, "grey"])
def test_a_region_of_a_jpeg_equals_pillows_whole(subsampling, restart, factor):
    picture, subsampling = (PICTURE[..., 0], 0) if subsampling == "grey" else (PICTURE, subsampling)
    data = encode(picture, "JPEG", subsampling=subsampling, restart_marker_blocks=restart)
    whole = np.atleast_3d(drafted(data, factor))
    for trusted in (False, True):
        for left, top, right, bottom in regions(whole.shape[:2], 12):
            job, actual = native.Job(), np.empty((bottom - top, right - left, 3), np.uint8)
            job.add((left, 1, 0, right - left, False), (top, 1, 0, bottom - top, False), actual)
            codecs.parse(data, trusted).draw(job, factor, None)
            assert (actual == whole[top:bottom, left:right]).all()


@pytest.mark.parametrize("quality", [80, 95])
@pytest.mark.parametrize("width", [317, 300, 290])
def test_a_converted_jpeg_is_decoded_from_the_tiles_of_a_crop(tmp_path, width, quality):
    image = vg.convert([{"image": vg.Image(PICTURE[:, :width])}], tmp_path, quality=quality)[0]["image"]
    crop, expected = T.Crop(40, top=100, left=100), pillow_rgb(image.data)[100:140, 100:140]
    # With the first and the last tile spoilt, only a decoder that reads neither can give the crop.
    first, last = image.data.index(b"\xff\xd0"), len(image.data) - 2
    spoilt = image.data[: first - 40] + image.data[first : last - 40] + image.data[last:]
    image.stored.given = spoilt
    np.testing.assert_array_equal(render(vg.View(image=image), crop)["image"], expected)
    with pytest.raises(vg.DataError, match="corrupt"):
        decoded(spoilt, crop)


@pytest.mark.parametrize("restart", [0, 4])
def test_a_jpeg_with_a_piece_missing_is_an_error_for_a_crop_after_it(restart):
    data = encode(PICTURE, "JPEG", restart_marker_blocks=restart)
    for damaged in (data[:-900], data[:1500] + data[len(data) // 2 :]):
        with pytest.raises(vg.DataError, match="truncated or corrupt"):
            decoded(damaged, T.CenterCrop(100))


@pytest.mark.slow
@pytest.mark.parametrize("filters", [0, 1, 2, 3, 4, "mixed"])
def test_a_region_of_a_png_equals_its_samples(filters):
    filters = np.random.default_rng(0).integers(5, size=203) if filters == "mixed" else [filters] * 203
    runs_down, runs_right = sprite(), sprite()
    runs_down[100:, 150], runs_right[100, 150:] = 7, 9  # Under some filters these leave no residual.
    for samples in (PICTURE, PICTURE[..., :1], sprite(), sprite()[..., 2:], runs_down, runs_right):
        assert_regions_equal(png(samples, filters), samples.squeeze(), count=8)
    assert share_decoded(png(sprite(), filters), (0, 0, 317, 203)) < 0.3
    assert share_decoded(png(PICTURE, filters)) < 0.35


def test_regions_and_rows_of_sixteen_bit_pngs():
    deep = PICTURE.astype(np.uint16) * 251
    assert_regions_equal(cv2.imencode(".png", deep[..., ::-1])[1].tobytes(), deep)
    rows = np.array([150, 31, 31, 90])
    np.testing.assert_array_equal(rows_of(encode(deep[..., 0]), rows), deep[rows, :, 0])


def test_damage_to_a_png_never_changes_a_crop():
    data, rng, errors = encode(sprite()), np.random.default_rng(0), 0
    expected = decoded(data, T.CenterCrop(50))
    for at in [*range(8, 45), *rng.integers(len(data), size=100)]:
        try:
            actual = decoded(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :], T.CenterCrop(50))
            np.testing.assert_array_equal(actual, expected)
        except vg.DataError:
            errors += 1
    assert errors > 120


def test_a_region_of_a_zstd_picture_equals_its_samples():
    depth = np.where(sprite()[..., 3], PICTURE[..., 0] / 7, 0).astype(np.float32)
    depth[5, 300] = -0.0
    for samples in (PICTURE, sprite(), depth, np.zeros_like(depth), np.tile(sprite()[..., 3] > 0, (2, 2))):
        data = Zstd.encode(samples)
        assert codecs.parse(data).decode().tobytes() == samples.tobytes()
        assert_regions_equal(data, samples)
        if samples.ndim == 2:
            for rows in ([0, 1], [202], [190, 3, 100, 100]):
                np.testing.assert_array_equal(rows_of(data, rows), samples[rows])
    assert share_decoded(Zstd.encode(PICTURE), (0, 80, 317, 120)) < 0.4


def test_the_zstd_frames_are_ordinary_and_a_single_one_still_reads():
    assert imagecodecs.zstd_decode(Zstd.encode(PICTURE)[20:], out=PICTURE.size) == PICTURE.tobytes()
    single = b"VGZ1|u1\1" + struct.pack("<III", 203, 317, 3) + imagecodecs.zstd_encode(PICTURE.tobytes())
    assert_regions_equal(single, PICTURE)


def test_a_damaged_zstd_index_never_moves_the_picture():
    data = Zstd.encode(sprite())
    for damaged in [data[:-1], *(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(4, 60))]:
        with contextlib.suppress(vg.DataError):
            np.testing.assert_array_equal(decoded(damaged), decoded(data))
    with pytest.raises(vg.DataError, match="truncated"):
        decoded(data[:-1], T.CenterCrop(2))


@pytest.mark.parametrize("size", [(48, 64), (37, 51), (5, 203)])
@pytest.mark.parametrize("dtypes", ["e", "f", "eeee", "efIe"])
def test_a_channel_of_a_zip_exr_equals_what_was_written(size, dtypes):
    planes = {"ABGR"[k]: (PICTURE[: size[0], : size[1], k % 3] // 8 * 3).astype(t) for k, t in enumerate(dtypes)}
    data = exr(planes)
    for name, plane in planes.items():
        np.testing.assert_array_equal(by_our_exr_reader(data, size, name), plane, strict=True)


def test_damage_anywhere_in_a_zip_exrs_pixels_is_an_error():
    data = exr({"Z": (PICTURE[..., 0] // 8).astype(np.float16)})
    for at in range(600, len(data), len(data) // 20):
        with pytest.raises(vg.DataError, match="corrupt"):
            render(vg.View(depth=vg.Depth(data[:at] + bytes(9) + data[at + 9 :])), T.CenterCrop(2))


@pytest.mark.slow
def test_real_renders_equal_pillow_and_openexr():
    paths = sorted(real("gobjaverse").rglob("*_nd.exr"))
    assert paths
    for path in paths:
        data, picture = path.read_bytes(), path.with_name(path.name.replace("_nd.exr", ".png")).read_bytes()
        for name in "AG":
            rows = by_our_exr_reader(data, (512, 512), name)
            assert rows.tobytes() == exr_channel(data, name).tobytes()
        assert_regions_equal(picture, np.asarray(PIL.Image.open(io.BytesIO(picture))), count=2)


@pytest.mark.parametrize("background", [(255, 255, 255), (10, 200, 90)])
@pytest.mark.parametrize("box", [(90, 40, 230, 170), (-40, 120, 100, 260), (200, 20, 206, 25), (400, 0, 500, 9)])
def test_a_sprite_is_resized_as_its_whole_composite_is_in_every_format(box, background):
    rgba = sprite(box)
    whole = decoded(rgba, background=background)
    alpha = rgba[..., 3:] / 255
    assert abs(whole - (rgba[..., :3] * alpha + np.array(background) * (1 - alpha))).max() <= 1
    for seed, size in enumerate([(9, 7), (64, 64), (20, 300), (400, 450), (203, 317)] * 3):
        steps = [T.RandomResizedCrop(size), T.RandomFlip(), T.Pad(2)] if seed > 4 else [T.Resize(size)]
        opaque, *others = (
            render(vg.View(image=vg.Image(data, background=background)), *steps, seed=seed)["image"]
            for data in (whole, rgba, encode(rgba), Zstd.encode(rgba))
        )
        np.testing.assert_array_equal(others, [opaque] * 3)
