"""The kernels against their oracles: libjpeg-turbo for decoding, and Pillow for resampling."""

import io
import platform

import cases
import cv2
import harness
import numpy as np
import PIL.Image
import pytest
import simplejpeg
from cases import DAMAGES, SAMPLINGS, pick
from harness import Output, crop, draw_jpeg, draw_patch

from support import real
from viewgrain.core.native import BLANKED, DONE, IRREGULAR, Filter, Job

FACTORS = [1, 2, 4, 8]
END_OF_IMAGE = b"\xff\xd9"
PILLOWS_FILTERS = [filter for filter in Filter if filter != Filter.POINT]

each_filter = pytest.mark.parametrize("filter", PILLOWS_FILTERS, ids=lambda filter: filter.name)


@pytest.fixture(autouse=True, scope="module")
def _no_leaks():
    yield
    assert harness.driver().close() == ""


def generators(count, *names):
    """One for each case, so that a failure repeats alone. Pytest shows the last seed that was printed."""
    for number in range(count):
        seed = [number, *repr(names).encode()]
        print("case", number)
        yield np.random.default_rng(seed)


def assert_equal(actual, expected):
    assert actual.shape == expected.shape
    wrong = np.argwhere(actual != expected)
    assert not len(wrong), f"{len(wrong)} of {actual.shape} differ, from {wrong[0]} to {wrong[-1]}"


def decoded_by_libjpeg(data, factor):
    image = PIL.Image.open(io.BytesIO(data))
    width, height = image.width / factor, image.height / factor
    image.draft(None, (width, height))
    assert image.size == (np.ceil(width), np.ceil(height))
    return np.asarray(image.convert("RGB"))


def whole(pixels):
    return crop(0, 0, pixels.shape[1], pixels.shape[0])


def random_layout(rng):
    levels = pick(rng, None, None, rng.standard_normal((3, 256), np.float32))
    if rng.random() < 0.4:
        return {"levels": levels}
    order = pick(rng, (0, 1, 2), (2, 0, 1), tuple(rng.permutation(3)))
    flipped = pick(rng, (), (), (2,), tuple(np.flatnonzero(rng.integers(2, size=3))))
    return {"order": order, "flipped": flipped, "gaps": tuple(rng.integers(3, size=3) // 2), "levels": levels}


def random_crop(rng, pixels):
    """An output, and the values that it must get."""
    height, width = cases.side(rng, pixels.shape[0]), cases.side(rng, pixels.shape[1])
    top, left = (
        int(pick(rng, 0, spare, *rng.integers(spare + 1, size=2)))
        for spare in (pixels.shape[0] - height, pixels.shape[1] - width)
    )
    output = Output((left, 1, 0, width, False), (top, 1, 0, height, False), **random_layout(rng))
    return output, output.values(pixels[top : top + height, left : left + width])


def random_axis(rng, length):
    """An axis, and the start, end and count of the resize that it is a window of."""
    grid = pick(rng, 1, 16)  # Pillow rounds its box to float32, which holds sixteenths exactly.
    start, end = pick(rng, (0, length), *(np.sort(rng.choice(length * grid + 1, 2, replace=False)) / grid,) * 3)
    count = pick(rng, max(int(end - start) // pick(rng, 1, 1, 2, 3), 1), *(cases.side(rng, 150),) * 3)
    first, last = pick(rng, (0, count), sorted(map(int, rng.choice(count + 1, 2, replace=False))))
    return (start, (end - start) / count, first, last - first, pick(rng, False, True)), (start, end, count)


def random_resize(rng, pixels, filter):
    """An output, and the values that Pillow gives it."""
    x, (left, right, width) = random_axis(rng, pixels.shape[1])
    y, (top, bottom, height) = random_axis(rng, pixels.shape[0])
    image, resampling = PIL.Image.fromarray(pixels), PIL.Image.Resampling[filter.name]
    # One axis at a time, because since version 13 Pillow sometimes takes y first.
    narrow = image.resize((width, image.height), resampling, (left, 0, right, image.height))
    resized = np.asarray(narrow.resize((width, height), resampling, (0, top, width, bottom)))
    window = resized[y[2] : y[2] + y[3], x[2] : x[2] + x[3]][:: -1 if y[4] else 1, :: -1 if x[4] else 1]
    output = Output(x, y, **random_layout(rng))
    return output, output.values(window)


def check_jpeg(data, wanted, filter=Filter.BILINEAR, **options):
    status, drawn = draw_jpeg(data, [output for output, _ in wanted], filter, **options)
    assert status == DONE
    for actual, (_, expected) in zip(drawn, wanted, strict=True):
        assert_equal(actual, expected)


def check_resizes(rng, pixels, samples, filter, **options):
    wanted = [random_resize(rng, pixels, filter) for _ in range(rng.integers(1, 4))]
    drawn = draw_patch(samples, [output for output, _ in wanted], filter, gap=pick(rng, 0, 1, 13), **options)
    for actual, (_, expected) in zip(drawn, wanted, strict=True):
        assert_equal(actual, expected)


def as_rgb(samples):
    return samples[..., [0, 1, 2] if samples.shape[2] > 2 else [0, 0, 0]]


@pytest.mark.parametrize("factor", FACTORS)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_sound_jpeg_and_its_crops_have_libjpegs_pixels(sampling, factor):
    for rng in generators(30, sampling, factor):
        data, _ = cases.jpeg(rng, sampling, most=pick(rng, 40, 100, 300))
        pixels = decoded_by_libjpeg(data, factor)
        check_jpeg(data, [(whole(pixels), pixels)], factor=factor, trusted=pick(rng, False, True))
        for trusted in (False, True):
            crops = [random_crop(rng, pixels) for _ in range(pick(rng, 1, 1, 2, 3))]
            check_jpeg(data, crops, factor=factor, trusted=trusted)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_tiny_size_has_libjpegs_pixels(sampling):
    rng = np.random.default_rng(0)
    for size in [(1, 1), *((n, 19 - n) for n in range(1, 19)), (2, 33), (33, 2), (3, 41), (4, 4), (5, 5)]:
        data = cases.encode(rng.integers(0, 256, (*size, 3), np.uint8), sampling, quality=95)
        for factor in FACTORS:
            pixels = decoded_by_libjpeg(data, factor)
            check_jpeg(data, [(whole(pixels), pixels)], factor=factor)


@pytest.mark.parametrize("restarts", [{}, {"restart_marker_blocks": 1}, {"restart_marker_rows": 5}], ids=str)
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_long_scan_has_libjpegs_pixels(sampling, restarts):
    """Readers seldom fall into step in noise, whose blocks lack end codes, and flat rows soon fill their trails."""
    rng = np.random.default_rng(0)
    flat, noise = np.full((900, 400, 3), 200, np.uint8), rng.integers(0, 256, (150, 400, 3), np.uint8)
    picture = np.vstack([noise, flat, noise // 32, flat, noise])
    data = cases.encode(picture, sampling, quality=100, optimize=not restarts, **restarts)
    pixels = decoded_by_libjpeg(data, 1)
    check_jpeg(data, [(whole(pixels), pixels)])
    for trusted in (False, True):
        check_jpeg(data, [(crop(300, 2200, 50, 40), pixels[2200:2240, 300:350])], trusted=trusted)


@pytest.mark.parametrize("factor", FACTORS)
def test_quantisation_tables_of_16_bits(factor):
    rng = np.random.default_rng(0)
    blocks = np.kron(rng.integers(0, 2, (10, 14, 3)), np.full((4, 4, 1), 255)).astype(np.uint8)
    data = cases.encode(blocks, "4:2:0", qtables=rng.integers(256, 400, (2, 64)).tolist())
    assert b"\xff\xdb\x00\x83\x10" in data
    pixels = decoded_by_libjpeg(data, factor)
    assert pixels.std() > 20
    check_jpeg(data, [(whole(pixels), pixels)], factor=factor)


@each_filter
def test_a_resized_jpeg_has_pillows_pixels(filter):
    for rng in generators(40, filter.name):
        (data, _), factor = cases.jpeg(rng, pick(rng, *SAMPLINGS), most=100), pick(rng, 1, *FACTORS)
        pixels = decoded_by_libjpeg(data, factor)
        wanted = [random_resize(rng, pixels, filter) for _ in range(rng.integers(1, 4))]
        check_jpeg(data, wanted, filter, factor=factor, trusted=pick(rng, False, True))


@pytest.mark.slow
def test_real_photos_have_libjpegs_and_pillows_pixels():
    paths = sorted(real("photos").rglob("*.JPEG"))[::10]
    assert paths
    for path, rng in zip(paths, generators(len(paths)), strict=True):
        data, factor, filter = path.read_bytes(), pick(rng, 1, *FACTORS), pick(rng, *PILLOWS_FILTERS)
        image = PIL.Image.open(path)
        luma_blocks = image.layer[0][1:3]
        if image.info.get("progressive") or image.mode == "CMYK" or luma_blocks not in [(1, 1), (2, 1), (2, 2)]:
            assert draw_jpeg(data, [crop(0, 0, 1, 1)])[0] == IRREGULAR
            continue
        pixels = decoded_by_libjpeg(data, factor)
        check_jpeg(data, [(whole(pixels), pixels)], factor=factor)
        check_jpeg(data, [random_resize(rng, pixels, filter)], filter, factor=factor, trusted=True)


@pytest.mark.parametrize("trusted", [False, True])
def test_other_kinds_of_file_are_declined(trusted):
    pixels = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
    cmyk = io.BytesIO()
    PIL.Image.fromarray(pixels).convert("CMYK").save(cmyk, "JPEG")
    files = [
        b"",
        b"\xff\xd8",
        b"\x89PNG\r\n\x1a\n",
        cmyk.getvalue(),
        cases.encode(pixels, "4:2:0", progressive=True),
        cases.encode(pixels, "4:4:4", keep_rgb=True),
        simplejpeg.encode_jpeg(pixels, colorsubsampling="440"),
        simplejpeg.encode_jpeg(pixels, colorsubsampling="411"),
    ]
    assert [draw_jpeg(data, [whole(pixels)], trusted=trusted)[0] for data in files] == [IRREGULAR] * len(files)


def decoded_strictly(data):
    """Raises if libjpeg warns, except of what the kernel lets pass: a missing last marker, and JFIF's version."""
    if data[6:11] == b"JFIF\0":
        data = data[:11] + b"\1" + data[12:]
    return simplejpeg.decode_jpeg(data + END_OF_IMAGE, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_jpeg_is_good_for_every_crop_or_for_none(damage):
    statuses = set()
    for rng in generators(80, damage):
        sound, size = cases.jpeg(rng, pick(rng, *SAMPLINGS), most=pick(rng, 40, 100))
        data = cases.damaged(rng, sound, damage)
        status, _ = draw_jpeg(data, [])
        statuses.add(status)
        if status == DONE:
            expected = decoded_strictly(data)
            size = expected.shape[:2]

        for factor in (1, pick(rng, 2, 4, 8)):
            height, width = (-(-length // factor) for length in size)
            whole_status, (pixels,) = draw_jpeg(data, [crop(0, 0, width, height)], factor=factor)
            output, values = random_crop(rng, pixels)
            crop_status, (cropped,) = draw_jpeg(data, [output], factor=factor)
            assert whole_status == crop_status == status
            trusted_status, (trusted,) = draw_jpeg(data, [output], factor=factor, trusted=True)
            if status == DONE:
                assert trusted_status == DONE
                assert_equal(cropped, values)
                assert_equal(trusted, values)
                # Damage can overflow the inverse DCT, and libjpeg's own forms then differ. Ours follow its x86 code.
                if factor == 1 and platform.machine() == "x86_64":
                    assert_equal(pixels, expected)
    assert IRREGULAR in statuses
    assert DONE in statuses or damage not in ("flipped bits", "header")


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_a_zeroed_stretch_is_found_from_any_crop(sampling):
    pixels = np.random.default_rng(0).integers(0, 256, (160, 200, 3), np.uint8)
    sound = cases.encode(pixels, sampling, quality=90)
    half = len(sound) // 2
    for data in (sound[:half] + bytes(4096) + sound[half + 4096 :], sound[:half].ljust(len(sound), b"\0")):
        for output in (crop(0, 0, 8, 8), crop(190, 150, 8, 8), whole(pixels)):
            assert draw_jpeg(data, [output])[0] == BLANKED


def test_a_trusted_jpeg_is_read_only_as_far_as_the_crop():
    data = cases.encode(np.random.default_rng(0).integers(0, 256, (160, 200, 3), np.uint8), "4:2:0")
    first_half, corner = data[: len(data) // 2], crop(0, 0, 20, 20)
    check_jpeg(first_half, [(corner, decoded_by_libjpeg(data, 1)[:20, :20])], trusted=True)
    assert draw_jpeg(first_half, [corner])[0] == IRREGULAR


def test_padding_in_a_trusted_jpeg_never_changes_its_pixels():
    for rng in generators(40):
        sound = cases.encode(cases.picture(rng, 40, 40, 3), "4:2:0", restart_marker_blocks=2)
        marker, pixels = sound.index(b"\xff\xd1", cases.scan_start(sound)), decoded_by_libjpeg(sound, 1)
        padding = pick(rng, bytes(300), rng.bytes(300), b"\xff" * rng.integers(1, 9)).replace(b"\xff", b"\xff\0")
        status, (drawn,) = draw_jpeg(sound[:marker] + padding + sound[marker:], [whole(pixels)], trusted=True)
        assert status == IRREGULAR or (drawn == pixels).all()


@each_filter
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_resized_pixels_are_pillows(filter, channels):
    for rng in generators(25, filter.name, channels):
        most = pick(rng, 40, 100, 300)
        samples = cases.picture(rng, cases.side(rng, most), cases.side(rng, most), channels)
        check_resizes(rng, as_rgb(samples), samples, filter)


@each_filter
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_patch_is_resized_as_the_whole_picture_would_be(filter, channels):
    for rng in generators(20, filter.name, channels):
        size = cases.side(rng, 100), cases.side(rng, 100)
        samples = cases.picture(rng, cases.side(rng, size[0]), cases.side(rng, size[1]), channels)
        top, left = (int(rng.integers(spare + 1)) for spare in np.subtract(size, samples.shape[:2]))
        padded = np.zeros((*size, channels), np.uint8)
        padded[top : top + samples.shape[0], left : left + samples.shape[1]] = samples
        background = pick(rng, None, (255, 255, 255), tuple(rng.bytes(3)))
        composites = background and channels in (2, 4)
        pixels = draw_patch(padded, [whole(padded)], background=background)[0] if composites else as_rgb(padded)
        check_resizes(rng, pixels, samples, filter, left=left, top=top, size=size, background=background)


@each_filter
def test_a_jobs_region_holds_every_pixel_that_it_reads(filter):
    for rng in generators(50, filter.name):
        pixels = rng.integers(128, 256, (cases.side(rng, 100), cases.side(rng, 100), 3), np.uint8)
        wanted, job = [random_resize(rng, pixels, filter) for _ in range(rng.integers(1, 3))], Job(filter)
        targets = [np.zeros_like(expected) for _, expected in wanted]
        for (output, _), target in zip(wanted, targets, strict=True):
            job.add(output.x, output.y, target, output.levels)
        left, top, right, bottom = job.region(pixels.shape[:2])
        job.draw_patch(pixels[top:bottom, left:right], left, top, pixels.shape[:2], None)
        for target, (_, expected) in zip(targets, wanted, strict=True):
            assert_equal(target, expected)


def random_warp(rng, pixels):
    """An output that may leave the picture, and the values that OpenCV gives it."""
    axes = []
    for length in pixels.shape[1::-1]:
        # OpenCV may round positions to 32nds of a pixel, so these are 32nds already.
        step, count = pick(rng, 1, rng.integers(1, 16) / 16, rng.integers(16, 100) / 16), cases.side(rng, 100)
        start = rng.uniform(-count * step - 2, length + 2)
        axes.append((pick(rng, round(start), round(start * 32) / 32), step, pick(rng, 0, 3), count, rng.random() < 0.5))
    x, y = axes
    left, top = (start + (first + 0.5) * step - 0.5 for start, step, first, _, _ in axes)
    matrix, flags = np.array([[x[1], 0, left], [0, y[1], top]]), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(pixels, matrix, (x[3], y[3]), flags=flags, borderMode=cv2.BORDER_CONSTANT, borderValue=0)
    return Output(x, y), warped[:: -1 if y[4] else 1, :: -1 if x[4] else 1].astype(int)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_point_sampling_is_opencvs_within_one_level(channels):
    for rng in generators(100, channels):
        size = cases.side(rng, 100), cases.side(rng, 100)
        samples = cases.picture(rng, *(pick(rng, length, cases.side(rng, length)) for length in size), channels)
        top, left = (int(rng.integers(spare + 1)) for spare in np.subtract(size, samples.shape[:2]))
        place = {"left": left, "top": top, "size": size, "background": pick(rng, None, tuple(rng.bytes(3)))}
        (pixels,) = draw_patch(samples, [crop(0, 0, *size[::-1])], **place)
        output, expected = random_warp(rng, pixels)
        (drawn,) = draw_patch(samples, [output], Filter.POINT, **place)
        assert np.abs(drawn - expected).max() <= 1

        job, target = Job(Filter.POINT), np.empty_like(drawn)
        job.add(output.x, output.y, target)
        left, top, right, bottom = job.region(size)
        job.draw_patch(pixels[top:bottom, left:right], left, top, size, None)
        assert_equal(target, drawn)


def test_a_point_sampled_jpeg_is_opencvs_within_one_level():
    for rng in generators(60):
        data, _ = cases.jpeg(rng, pick(rng, *SAMPLINGS), most=100)
        output, expected = random_warp(rng, decoded_by_libjpeg(data, 1))
        status, (drawn,) = draw_jpeg(data, [output], Filter.POINT, trusted=pick(rng, False, True))
        assert status == DONE
        assert np.abs(drawn - expected).max() <= 1


@pytest.mark.parametrize("start", [-1e300, -10.5, 21.5, 1e9, np.inf, np.nan])
def test_point_sampling_is_black_beyond_the_picture(start):
    clear, inside, outside = np.zeros((21, 21, 4), np.uint8), (0, 1, 0, 10, False), (start, 1, 0, 10, False)
    outputs = [Output(inside, outside), Output(outside, inside)]
    assert not np.any(draw_patch(clear, outputs, Filter.POINT, background=(255, 255, 255)))


@pytest.mark.parametrize("background", [(0, 0, 0), (255, 255, 255), (1, 128, 254)])
@pytest.mark.parametrize("channels", [2, 4])
def test_every_level_and_alpha_is_composited_within_one_level(channels, background):
    level, alpha = np.indices((256, 256), np.uint8)
    samples = np.dstack([*[level, ~level, np.roll(level, 77, axis=0)][: channels - 1], alpha])
    (drawn,) = draw_patch(samples, [whole(samples)], background=background)
    opacity = alpha[..., None] / 255
    assert np.abs(drawn - (as_rgb(samples) * opacity + np.multiply(background, 1 - opacity))).max() <= 1
    assert (drawn[:, 0] == background).all()
    assert_equal(drawn[:, 255], as_rgb(samples)[:, 255])


@each_filter
def test_any_axis_keeps_a_flat_picture_flat(filter):
    """Pillow refuses these boxes, which lie outside the picture or are absurd."""
    samples = np.full((21, 37, 3), (10, 128, 250), np.uint8)
    starts, steps = (-1e300, -50, -0.7, 0, 20.9, 36.6, 1e9, np.nan), (-3, 0, 1e-9, 0.3, 1, 7, 1e12, np.inf, np.nan)
    for rng in generators(60, filter.name):
        x, y = ((pick(rng, *starts), pick(rng, *steps), pick(rng, 0, -5, 9), cases.side(rng, 40), False) for _ in "xy")
        (drawn,) = draw_patch(samples, [Output(x, y)], filter)
        assert (drawn == samples[0, 0]).all()


@pytest.mark.parametrize(
    ("target", "levels"),
    [
        (np.zeros((3, 2, 3), np.uint8), None),
        (np.zeros((2, 3, 3), np.float32), None),
        (np.broadcast_to(np.uint8(0), (2, 3, 3)), None),
        (np.zeros((2, 3, 3), np.uint8), np.zeros((3, 256), np.float32)),
        (np.zeros((2, 3, 3), np.float32), np.zeros((3, 255), np.float32)),
        (np.zeros((2, 3, 3), np.float32), np.zeros((256, 3), np.float32).T),
    ],
)
def test_memory_that_does_not_fit_the_output_is_refused(target, levels):
    with pytest.raises(ValueError, match=r"cannot write|levels must"):
        Job().add((0, 1, 0, 3, False), (0, 1, 0, 2, False), target, levels)
