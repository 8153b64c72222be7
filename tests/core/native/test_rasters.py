"""The kernels for PNG, EXR, sampling, points and varints, in both forms, against other libraries and plain NumPy."""

import functools
import itertools
import struct
import subprocess
import zlib

import cv2
import imagecodecs
import numpy as np
import pytest
import scipy.ndimage
from harness import build

import viewgrain as vg
from support import exr, exr_channel, real, texture
from viewgrain import transforms as T
from viewgrain.core import codecs
from viewgrain.core.codecs import exr_zip, png_lines
from viewgrain.core.native import rasters
from viewgrain.grain_sources.records import tf_example
from viewgrain.grain_sources.records.packed_rows import PackedRows

COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


@pytest.fixture(params=[True, False], ids=["portable", "fastest"], autouse=True)
def form(request, monkeypatch):
    for name in ("unfilter", "exr_channel", "sample", "unproject", "distances"):
        monkeypatch.setattr(rasters, name, functools.partial(getattr(rasters, name), portable=request.param))
    return request.param


def png_of(residuals, filters, channels, bits):
    """A file with these bytes after each row's filter number. Any bytes are a valid picture."""
    header = struct.pack(
        ">IIBB3x", residuals.shape[1] * 8 // channels // bits, len(filters), bits, COLOUR_TYPES[channels]
    )
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(np.column_stack([filters, residuals]).astype(np.uint8)), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("channels", COLOUR_TYPES)
def test_any_region_of_any_filters_equals_libpngs(channels, bits):
    rng = np.random.default_rng(channels * bits)
    for height, width, share in itertools.product((1, 2, 23), (1, 3, 61), (1, 0.003, 0)):
        shape = height, width * channels * bits // 8
        residuals = rng.integers(0, 256, shape) * (rng.random(shape) < share)
        for filters in (*np.full((height, 5), range(5)).T, rng.integers(0, 5, height)):
            whole = imagecodecs.png_decode(data := png_of(residuals, filters, channels, bits))
            (top, bottom), (left, right) = (
                sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in (height, width)
            )
            for region in ((0, 0, width, height), (left, top, right, bottom)):
                samples = png_lines.decode(data, region).covering(region).samples
                np.testing.assert_array_equal(samples, whole[region[1] : region[3], region[0] : region[2]], strict=True)


def test_a_filter_that_does_not_exist_is_refused_for_every_crop():
    data = png_of(texture(9, 12)[..., 0], [0] * 8 + [5], 1, 8)
    with pytest.raises(vg.DataError, match="corrupt"):
        T.Render().map(T.Crop(2, top=0, left=0).map(vg.View(mask=vg.Mask(data))))


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["pngsuite", "tum_rgbd", "nerf_synthetic"])
def test_real_pngs_equal_libpngs(folder):
    paths = [path for path in sorted(real(folder).rglob("*.png")) if not path.name.startswith("x")]
    assert paths
    for data in (path.read_bytes() for path in paths):
        np.testing.assert_array_equal(codecs.parse(data).decode(), imagecodecs.png_decode(data), strict=True)


@pytest.mark.parametrize("size", [(48, 64), (37, 151), (1, 203), (70, 33)])
def test_an_exrs_channels_equal_openexrs(size):
    values = texture(*size, channels=4) // 16 * 3.25
    values[: size[0] // 2], values[:, -5:] = 0, 0
    data = exr({name: values[..., n].astype(dtype) for n, (name, dtype) in enumerate(zip("ABGR", "efIe", strict=True))})
    for name in "ABGR":
        patch = exr_zip.channel(data, exr_zip.lines_of(data), size, 0, name)
        np.testing.assert_array_equal(patch.whole(size), exr_channel(data, name), strict=True)
        assert patch.top >= size[0] // 2
        assert patch.left + patch.samples.shape[1] <= size[1] - 5


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f4", "i8", "c16"])
@pytest.mark.parametrize("channels", [(), (3,), (5,)])
def test_sampling_equals_scipys(dtype, channels):
    rng = np.random.default_rng(0)
    values = rng.integers(0, 100, (23, 37, *channels)).astype(dtype)
    numbers = np.arange(23 * 37.0).reshape(23, 37)
    for shear in (0, 0, 0, 0.4, 0.9, 3):
        linear = np.diag(rng.choice([-1, 1], 2) * rng.uniform(0.3, 3, 2)) + shear * rng.uniform(-1, 1, (2, 2))
        shift = (20, 15) - linear @ (18, 11) + rng.uniform(-3, 3, 2)
        centres = np.stack(np.meshgrid(np.arange(41), np.arange(29)), axis=-1) + 0.5
        x, y = np.moveaxis((centres - shift) @ np.linalg.inv(linear).T - 0.5, -1, 0)
        places = scipy.ndimage.map_coordinates(numbers, [y, x], order=0, mode="nearest").astype(int)
        planes_first = (
            np.moveaxis(np.ones((*channels, 29, 41), dtype), 0, -1) if channels else np.ones((41, 29), dtype).T
        )
        for target in (np.ones((29, 41, *channels), dtype), planes_first):
            rasters.sample(values, (0, 0), (23, 37), np.column_stack([linear, shift]).ravel(), (0, 0, 41, 29), target)
            np.testing.assert_array_equal(target, values.reshape(-1, *channels)[places])


@pytest.mark.parametrize("dtype", ["f2", "u2", "f4", "f8", "i4"])
def test_every_16_bit_pattern_as_depth(dtype):
    patterns = np.arange(2**16, dtype=np.uint16).reshape(128, 512)
    stored = (patterns.view(np.float16) if dtype[0] == "f" else patterns).astype(dtype)
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isfinite(stored) & (stored > 0), stored, 0).astype(np.float32)
    expected[expected == 65504] *= dtype[0] != "f"
    np.testing.assert_array_equal(vg.Depth(stored, scale=0.001).whole(), expected * np.float32(0.001), strict=True)


def test_points_equal_the_cameras_own():
    depth = (texture(37, 59)[..., 0] / np.float32(50) - 1).clip(-0.5)
    pose = np.eye(4)
    pose[:3] = np.column_stack([cv2.Rodrigues(np.array([0.3, -0.5, 0.2]))[0], (1, 2, -3)])
    camera = vg.Camera([[50, 2, 30], [0, 60, 17], [0, 0, 1]], pose)
    pixels = np.stack(np.meshgrid(np.arange(59), np.arange(37)), axis=-1) + 0.5
    expected = camera.unproject(pixels, depth) * (depth > 0)[..., None]
    matrix = np.column_stack([pose[:3, :3] @ np.linalg.inv(camera.K), pose[:3, 3]]).astype(np.float32)
    points, distances, lengths = (
        np.empty((37, 59, 3), np.float32),
        np.empty_like(depth),
        np.linalg.norm(expected, axis=2),
    )
    rasters.unproject(depth, matrix, 0.5, points)
    np.testing.assert_allclose(points, expected / 2, atol=1e-5)
    assert 0 < (depth > 0).sum() < depth.size
    assert rasters.distances(depth, matrix, distances) == pytest.approx(
        [(depth > 0).sum(), lengths.sum(), lengths.max()]
    )
    np.testing.assert_allclose(distances, lengths, atol=1e-5)


def test_varints_equal_what_protobuf_wrote():
    numbers = np.random.default_rng(0).integers(0, 2**16, (5, 9, 31)) >> np.arange(31) % 17
    packed = tf_example.bodies(tf_example.serialise({"a": numbers}), "")["a"].packed()
    np.testing.assert_array_equal([PackedRows(packed, numbers.shape)[row] for row in range(5)], numbers)


def test_the_forms_agree_under_sanitizers(form):
    if form:
        subprocess.run(build("sanitized_rasters"), check=True)
    else:
        with pytest.raises(ValueError, match="do not fit"):
            rasters.unfilter(np.zeros(12, np.uint8), (3, 3), 1, 1, (0, 0, 3, 3))
