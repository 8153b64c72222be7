import contextlib

import numpy as np
import OpenEXR
import pytest

import viewgrain as vg
from support import decoded, exr, exr_channel, real, render
from viewgrain import transforms as T

DEPTH = np.arange(1, 25, dtype=np.float32).reshape(4, 6) / 4
OTHER = DEPTH[::-1] * 2


def depth_of(data, *steps, **options):
    return render(vg.View(depth=vg.Depth(data, origin="d.exr", **options)), *steps)["depth"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(
    "channels",
    [
        *({name: DEPTH} for name in "ZVYA"),
        {"R": DEPTH, "G": DEPTH, "B": DEPTH, "A": OTHER},
        {"R": OTHER, "G": OTHER, "B": OTHER, "Z": DEPTH},
        {"View Layer.Depth.Z": DEPTH, "View Layer.Normal.Z": OTHER},
    ],
)
def test_the_channel_is_chosen_from_the_header(channels, dtype):
    data = exr({name: plane.astype(dtype) for name, plane in channels.items()})
    np.testing.assert_array_equal(depth_of(data), DEPTH, strict=True)


def test_unclear_channels_are_listed():
    data = exr({"R": OTHER, "G": OTHER * 2, "B": OTHER, "A": DEPTH})
    with pytest.raises(vg.DataError, match=r"d\.exr.*unclear.*A, B, G, R.*depth_channel"):
        depth_of(data)
    with pytest.raises(vg.DataError, match="no channel Z; it has A, B, G, R"):
        depth_of(data, channel="Z")
    np.testing.assert_array_equal(depth_of(data, channel="A"), DEPTH)


def test_tiles_and_windows():
    tiles = OpenEXR.TileDescription()
    tiles.xSize = tiles.ySize = 4
    np.testing.assert_array_equal(depth_of(exr({"Z": DEPTH}, type=OpenEXR.tiledimage, tiles=tiles)), DEPTH)

    def window(*corners):
        return tuple(np.array(corner, np.int32) for corner in corners)

    data = exr({"Z": DEPTH}, dataWindow=window((2, -1), (7, 2)), displayWindow=window((0, 0), (6, 4)))
    np.testing.assert_array_equal(depth_of(data), np.pad(DEPTH[1:, :5], ((0, 2), (2, 0))))


@pytest.mark.parametrize("background", [np.float16(np.inf), np.float16(65504), *np.float32([np.nan, -np.inf, 1e10])])
def test_the_background_is_no_depth_and_never_bleeds(background):
    rows, columns = np.mgrid[:512, :512] + 0.5
    disc = np.where(np.hypot(rows - 256, columns - 256) < 150, 1, background).astype(background.dtype)
    assert np.unique(depth_of(exr({"B": disc}), T.Resize(64))).tolist() == [0, 1]


def test_linear_light_becomes_srgb():
    light = np.float32([[0, 0.2140, 1, 7]])
    assert decoded(exr(dict.fromkeys("RGB", light)))[0, :, 1].tolist() == [0, 127, 255, 255]


def test_a_corrupt_exr_is_a_data_error():
    rng = np.random.default_rng(0)
    data, read = exr({"Z": rng.random((40, 50), np.float32)}), 0
    for length in (4, 60, len(data) // 2, len(data) - 1):
        with pytest.raises(vg.DataError, match=r"d\.exr.*corrupt"):
            depth_of(data[:length])
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.integers(400)] = rng.integers(256)
        with contextlib.suppress(vg.DataError):
            read += np.isfinite(depth_of(damaged, T.Resize(8))).all()
    assert 0 < read < 300


@pytest.mark.parametrize(("folder", "count"), [("openexr", 14), ("blender_exr", 6)])
def test_every_real_exr_equals_openexrs_own_reading(folder, count):
    paths = list(real(folder).rglob("*.exr"))
    assert len(paths) == count
    for path in paths:
        file = OpenEXR.File(str(path), separate_channels=True)
        name = "Y" if "Y" in file.channels() else "G"
        stored = file.channels()[name].pixels.astype(np.float32)
        stored = np.where((stored > 0) & (stored < 1e9) & (stored != 65504), stored, 0)
        (left, top), (right, bottom) = np.array(file.header()["displayWindow"]) - file.header()["dataWindow"][0] + 700
        expected = np.pad(stored, 700)[top : bottom + 1, left : right + 1]
        np.testing.assert_array_equal(depth_of(path.read_bytes(), channel=name), expected, path.name)


def test_real_blender_depth_needs_no_option():
    data = real("blender_exr/depth0001.exr").read_bytes()
    stored = exr_channel(data, "R")
    np.testing.assert_array_equal(depth_of(data), np.where(stored == np.float32(1e10), 0, stored))


def test_a_channel_name_that_is_not_utf_8():
    with pytest.raises(vg.DataError, match="not UTF-8"):
        depth_of(exr({"depth": np.ones((2, 3), np.float32)}).replace(b"depth", b"d\xe9pth"))
