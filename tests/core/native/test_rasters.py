"""The kernels of rasters.h, in both forms, against other libraries and plain NumPy."""

import io
import itertools
import struct
import subprocess
import zlib

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import pytest
import scipy.ndimage
import scipy.spatial
from harness import build

import viewgrain as vg
from support import difference, encode, exr, exr_channel, real, texture
from viewgrain import transforms as T
from viewgrain.core import codecs, native, nearest
from viewgrain.core.codecs import exr_zip
from viewgrain.core.codecs.base import Patch
from viewgrain.core.native import rasters
from viewgrain.core.native.rasters import Change
from viewgrain.core.undrawn import draw
from viewgrain.core.warp import Warp
from viewgrain.grain_sources.records import tf_example
from viewgrain.grain_sources.records.packed_rows import PackedRows

COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}


@pytest.fixture(params=[True, False], ids=["portable", "fastest"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(native, "PORTABLE", request.param)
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
        for filters in (
            *np.full((height, 5), range(5)).T,
            rng.integers(0, 5, height),
            rng.integers(0, 12, height).clip(0, 4),
        ):
            whole = imagecodecs.png_decode(data := png_of(residuals, filters, channels, bits))
            (top, bottom), (left, right) = (
                sorted(rng.choice(n + 1, 2, replace=False).tolist()) for n in (height, width)
            )
            for region in ((0, 0, width, height), (left, top, right, bottom)):
                samples = Patch(*codecs.parse(data).source(region).decoded()).covering(region).samples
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
        patch = Patch(*exr_zip.channel(data, exr_zip.lines_of(data), size, 0, name).decoded())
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
        warp = Warp.of((23, 37), (29, 41), np.column_stack([linear, shift]))
        planes_first = (
            np.moveaxis(np.ones((*channels, 29, 41), dtype), 0, -1) if channels else np.ones((41, 29), dtype).T
        )
        for target in (np.ones((29, 41, *channels), dtype), planes_first):
            draw(nearest.of_array(values).plans([warp], channels, values.dtype)[0], target)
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
    points, scaled, mask = (
        np.empty((2, 37, 59, 3), np.float32),
        np.empty((2, 37, 59), np.float32),
        np.empty((2, 37, 59), bool),
    )
    maps, matrices, lengths = (
        np.stack([0 * depth, depth]),
        np.stack([0 * matrix, matrix]),
        np.linalg.norm(expected, axis=2),
    )
    rasters.unproject(maps, matrices, 0.5, points, scaled, mask)
    np.testing.assert_allclose(points, [0 * expected, expected / 2], atol=1e-5)
    np.testing.assert_array_equal([scaled, mask], [maps / 2, maps > 0])
    assert 0 < (depth > 0).sum() < depth.size
    for step in (1, 7, 61):
        distances, *totals = rasters.distances(maps, matrices, step)
        assert totals == pytest.approx([(depth > 0).sum(), lengths.sum(), lengths.max()])
        np.testing.assert_allclose(distances[1], lengths.ravel()[::step], atol=1e-5)


@pytest.mark.parametrize(
    "lens", [None, [0.1, -0.05, 0.01, 0.02, 0.01, 0.1, 0.02, 0.01, 0], [0.1, -0.05, 0, 0, 0.01, 0.02, 0, 0, 1]]
)
def test_overlaps_follow_opencvs_projection(lens):
    rng, K = np.random.default_rng(0), np.array([[20.0, 0, 9], [0, 25, 7], [0, 0, 1]])
    points, depth, turn = (
        rng.normal(0, 2, (500, 3)),
        rng.uniform(1, 4, (16, 16)).astype(np.float32),
        np.array([0.3, -0.5, 0.2]),
    )
    rotation, shift = cv2.Rodrigues(turn)[0], np.array([0.2, -0.1, 2])
    if lens and lens[8]:
        pixels = cv2.fisheye.projectPoints(points[None], turn, shift, K, np.take(lens, [0, 1, 4, 5]))[0][0]
    else:
        pixels = cv2.projectPoints(points, turn, shift, K, lens and np.array(lens[:8]))[0][:, 0]
    z = points @ rotation[2] + shift[2]
    is_inside = (z > 0) & ((pixels >= 0) & (pixels < 16)).all(axis=1)
    x, y = pixels[is_inside].astype(int).T
    expected = (
        is_inside.sum(),
        (abs(depth[y, x] / z[is_inside] - 1) < 0.3).sum(),
        np.ptp(pixels[is_inside], axis=0).prod(),
    )
    pose = np.column_stack([rotation.T, -shift @ rotation])
    assert 0 < expected[1] < expected[0] < 500
    assert rasters.overlaps(points, pose[None], K, lens and np.array(lens, float), 16, depth, 0.3) == [
        pytest.approx(expected)
    ]


def test_regions_equal_scipys_nearest_neighbours():
    rng = np.random.default_rng(0)
    planes, depth, centres = (
        rng.normal(size=shape).astype(np.float32) for shape in ((2, 3, 9, 31), (2, 9, 31), (2, 13, 3))
    )
    nearest_ones = [
        scipy.spatial.KDTree(own).query(np.moveaxis(xyz, 0, -1))[1] for xyz, own in zip(planes, centres, strict=True)
    ]
    np.testing.assert_array_equal(rasters.regions(planes, depth, centres), (np.array(nearest_ones) + 1) * (depth > 0))


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_unblending_equals_numpys_division(dtype):
    rng = np.random.default_rng(0)
    depth = rng.integers(0x400, 0x7C00, (300, 301)).astype(np.uint16).view(np.float16).astype(dtype)
    rgba = rng.integers(0, 256, (300, 301, 4), np.uint8)
    rgba[:100, :, 3], rgba[100:110, :200, 3] = 0, 255
    with np.errstate(over="ignore"):
        expected = (depth * np.r_[1, np.zeros(127), 255 / np.arange(128, 256)][rgba[..., 3]]).astype(dtype)
    rasters.unblend(depth, rgba)
    np.testing.assert_array_equal(depth, expected)


def test_colours_equal_opencvs():
    pixels = np.random.default_rng(0).integers(0, 256, (301, 203, 3), np.uint8)
    pixels[:20], pixels[20:40, :, 1] = pixels[:20, :, :1], pixels[20:40, :, 2]

    def blended(start, image, factor):
        return cv2.addWeighted(np.broadcast_to(start, image.shape).astype(np.uint8), 1 - factor, image, factor, -0.4999)

    bright = blended(0, pixels, 1.37)
    soft = blended(round(cv2.cvtColor(bright, cv2.COLOR_RGB2GRAY).mean()), bright, 0.63)
    vivid = blended(cv2.cvtColor(soft, cv2.COLOR_RGB2GRAY)[..., None], soft, 1.21)
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL) + np.uint8([236, 0, 0])
    for changes, expected in (
        ([(Change.BRIGHTNESS, 1.37), (Change.CONTRAST, 0.63), (Change.SATURATION, 1.21)], vivid),
        ([(Change.HUE, 236)], cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL)),
    ):
        gaps = abs(rasters.jitter(pixels, changes).astype(int) - expected)
        assert gaps.max() <= 1
        assert gaps.mean() < 0.001  # OpenCV's own rounding differs between processors.


def test_changes_in_hsv_equal_opencvs():
    pixels = np.random.default_rng(0).integers(0, 256, (40000, 1, 3), np.uint8)  # OpenCV rounds only in short rows.
    hsv = cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV).astype(float)
    for change, expected in (
        ((Change.HSV_HUE, 167), (hsv + np.array([167, 0, 0])) % (180, 256, 256)),
        ((Change.HSV_SATURATION, 1.25), (hsv * (1, 1.25, 1)).clip(0, 255)),
    ):
        gaps = difference(rasters.jitter(pixels, [change]), cv2.cvtColor(expected.astype(np.uint8), cv2.COLOR_HSV2RGB))
        assert (gaps.max() <= 1, gaps.mean() < 0.002) == (True, True)
    darker = rasters.jitter(pixels, [(Change.ADDITION, 255 - 31)])
    np.testing.assert_array_equal(darker, (pixels.astype(int) - 31).clip(0))


def test_interleaving_is_a_transpose():
    planes = np.random.default_rng(0).random((3, 16, 40), np.float32)
    rasters.interleave(planes, target := np.empty((3, 40, 16), np.float32))
    np.testing.assert_array_equal(target, planes.swapaxes(1, 2))


def some_bytes(rng):
    """Literals with short and long codes, runs, and repeats from near and far."""
    data = bytearray(b"a")
    for _ in range(rng.integers(1, 200)):
        data += rng.geometric(rng.choice([0.9, 0.5, 0.05, 0.005]), rng.integers(0, 300)).astype(np.uint8).tobytes()
        distance = rng.integers(1, min(len(data), rng.choice([2, 40, 40000])) + 1)
        data += (data[-distance:] * 600)[: rng.choice([3, 20, 40, 600])] if distance < 600 else data[-distance:][:300]
    return bytes(data)


def deflated(data, rng):
    strategy = rng.choice([zlib.Z_DEFAULT_STRATEGY, zlib.Z_FILTERED, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED])
    writer, cut = (
        zlib.compressobj(rng.choice([0, 1, 6, 9]), 8, 15, rng.integers(1, 10), strategy),
        rng.integers(len(data)),
    )
    if rng.random() < 0.2:
        return bytes(imagecodecs.deflate_encode(data, level=12))
    return writer.compress(data[:cut]) + writer.flush(zlib.Z_SYNC_FLUSH) + writer.compress(data[cut:]) + writer.flush()


def test_inflating_equals_zlibs_and_refuses_what_it_does():
    rng, refused = np.random.default_rng(0), 0
    for data in (some_bytes(rng) for _ in range(150)):
        streams = [deflated(data, rng) for _ in range(2)]
        assert rasters.inflate_rows(streams, len(data)).tobytes() == 2 * data
        assert rasters.inflate_rows(streams, len(data) + 1) is rasters.inflate_rows(streams, len(data) - 1) is None
        assert rasters.inflate_rows([streams[0][:-1]], len(data)) is None
        for place in rng.integers(2, [len(streams[0]), min(len(streams[0]), 60)] * 3):
            (damaged := bytearray(streams[0]))[place] ^= 1 << rng.integers(8)
            try:
                is_good = zlib.decompress(damaged) == data
            except zlib.error:
                is_good, refused = False, refused + 1
            assert (rasters.inflate_rows([bytes(damaged)], len(data)) is not None) == is_good
    assert refused > 800


def test_a_large_png_is_inflated_only_as_far_as_a_crop_and_damage_is_still_found():
    rng, crop = np.random.default_rng(0), (5, 10, 200, 60)
    data = png_of(rng.geometric(0.1, (300, 900)), np.full(300, 4), 3, 8)
    expected, checksum = imagecodecs.png_decode(data)[10:60, 5:200], len(data) - 16

    def decoded(file, region=crop):
        found = codecs.parse(bytes(file)).source(region).decoded()
        return found and Patch(*found).covering(region).samples

    np.testing.assert_array_equal(decoded(data), expected)
    for place in rng.integers(41, checksum, 30):
        (damaged := bytearray(data))[place] ^= 16
        assert decoded(damaged) is None
    damaged[checksum : checksum + 4] = zlib.crc32(damaged[37:checksum]).to_bytes(4)
    assert decoded(damaged, (0, 0, 300, 300)) is None

    (unread := bytearray(data))[checksum - 1] ^= 1  # In zlib's checksum, which only a whole decode reaches.
    unread[checksum : checksum + 4] = zlib.crc32(unread[37:checksum]).to_bytes(4)
    np.testing.assert_array_equal(decoded(unread), expected)
    assert decoded(unread, (0, 0, 300, 300)) is None
    np.testing.assert_array_equal(decoded(data[:checksum] + bytes(4) + data[checksum + 4 :]), expected)


def test_jpegs_in_one_call_reuse_only_the_same_tables():
    options = [{}, {}, {"optimize": True}, {"subsampling": 0}, {}, {"quality": 30}, {"optimize": True}]
    files = [encode(texture(40, 56, seed), "JPEG", **own) for seed, own in enumerate(options)]
    ds = vg.stream([vg.View(image=vg.Image(file)) for file in files], [T.Render()], train=False)
    expected = [np.asarray(PIL.Image.open(io.BytesIO(file))) for file in files]
    np.testing.assert_array_equal(next(iter(vg.batches(ds, 7, threads=0)))["image"], expected)


def test_varints_equal_what_protobuf_wrote():
    numbers = np.random.default_rng(0).integers(0, 2**16, (5, 9, 31)) >> np.arange(31) % 17
    packed = tf_example.bodies(tf_example.serialise({"a": numbers}), "")["a"].packed()
    np.testing.assert_array_equal([PackedRows(packed, numbers.shape)[row] for row in range(5)], numbers)


def test_the_forms_agree_under_sanitizers(form):
    if form:
        subprocess.run(build("sanitized_rasters"), check=True)
    else:
        with pytest.raises(ValueError, match="do not fit"):
            rasters.unblend(np.zeros((3, 3), np.float32), np.zeros((3, 2, 4), np.uint8))
