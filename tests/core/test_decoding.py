"""Pictures as people have them, against Pillow and OpenCV."""

import contextlib
import io
import struct

import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

import viewgrain as vg
from support import decoded, difference, encode, pillow_rgb, real, render, texture
from viewgrain import transforms as T

PICTURE = texture(203, 317)
JPEGS = {
    "4:2:0": encode(PICTURE, "JPEG", subsampling=2),
    "4:2:2": encode(PICTURE, "JPEG", subsampling=1),
    "4:4:4": encode(PICTURE, "JPEG", subsampling=0),
    "grey": encode(PICTURE[..., 0], "JPEG"),
    "progressive": encode(PICTURE, "JPEG", progressive=True),
    "restart rows": encode(PICTURE, "JPEG", restart_marker_rows=1),
    "restart blocks": encode(PICTURE, "JPEG", restart_marker_blocks=7, subsampling=0),
    "grey restart": encode(PICTURE[..., 0], "JPEG", restart_marker_blocks=3),
    "CMYK": encode(PIL.Image.fromarray(PICTURE).convert("CMYK"), "JPEG"),
    "RGB": encode(PICTURE, "JPEG", keep_rgb=True),
}


def with_orientation(orientation, format, picture=PICTURE):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(picture, format, exif=exif, lossless=True)


def upright(data):
    return np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB"))


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_and_any_crop_of_it_equal_a_full_decode(kind):
    expected = pillow_rgb(JPEGS[kind])
    np.testing.assert_array_equal(decoded(JPEGS[kind]), expected)
    for seed in range(25):
        shortened, full = (
            render(vg.View(image=vg.Image(data)), T.RandomResizedCrop(90, scale=(0.01, 0.6)), seed=seed)["image"]
            for data in (JPEGS[kind], expected)
        )
        np.testing.assert_array_equal(shortened, full)


@pytest.mark.parametrize(("size", "factor"), [((260, 390), 1), ((200, 300), 2), ((100, 150), 4), ((50, 75), 8)])
def test_a_large_jpeg_decoded_smaller_equals_pillows_draft(size, factor):
    data = encode(texture(1003, 1501), "JPEG", quality=92)
    picture = PIL.Image.open(io.BytesIO(data))
    _, box = picture.draft("RGB", (1501 // factor, 1003 // factor))
    expected = np.asarray(picture.resize(size[::-1], PIL.Image.BILINEAR, box))
    assert difference(decoded(data, T.Resize(size)), expected).max() <= 2


@pytest.mark.parametrize("format", ["PNG", "BMP", "TIFF", "PPM", "WEBP", "GIF"])
def test_other_formats_decode_by_content(format):
    data = encode(PICTURE, format)
    np.testing.assert_array_equal(decoded(data, origin="x.JPEG"), pillow_rgb(data))


def test_harmless_oddities_in_a_jpeg_load():
    data = JPEGS["4:2:0"]
    table = data.index(b"\xff\xdb")
    for odd in (
        data[:-2],
        data[:-2] + bytes(40) + data[-2:],
        data + b"trailer",
        data[:table] + b"junk" + data[table:],
        data[:2] + b"\xff\xe1\x00\x10Exif\0\0MM\0*\xff\xff\xff\xff" + data[2:],
        data[:2] + b"\xff\xe1\x00\x22http://ns.adobe.com/xap/1.0/\0<x:" + data[2:],
    ):
        np.testing.assert_array_equal(decoded(odd), pillow_rgb(data))
        np.testing.assert_array_equal(decoded(odd, T.CenterCrop((3, 5))), pillow_rgb(data)[100:103, 156:161])


@pytest.mark.parametrize("steps", [[], [T.Pad((0, 170, 0, 0)), T.Flip(direction="vertical"), T.CenterCrop(20)]])
@pytest.mark.parametrize("kind", [*JPEGS, "PNG", "BMP", "WEBP"])
def test_a_truncated_picture_is_an_error_whatever_the_crop(kind, steps):
    data = JPEGS.get(kind) or encode(PICTURE, kind)
    for length in (0, 1, 20, 200, len(data) // 2, len(data) - 300):
        with pytest.raises(vg.DataError, match=r"^cut\.jpg"):
            decoded(data[:length], *steps, origin="cut.jpg")


@pytest.mark.parametrize("kind", JPEGS)
def test_a_truncated_jpeg_that_was_given_an_end_marker_is_never_half_grey(kind):
    with pytest.raises(vg.DataError, match="truncated"):
        decoded(JPEGS[kind][: len(JPEGS[kind]) * 2 // 3] + b"\xff\xd9")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["4:2:0", "progressive", "restart blocks", "PNG", "BMP", "TIFF"])
def test_damage_gives_pixels_or_a_data_error(kind):
    data, rng, outcomes = JPEGS.get(kind) or encode(PICTURE[:30, :40], kind), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(data)
        damaged[rng.integers(700 if rng.random() < 0.7 else len(data))] = rng.integers(256)
        with contextlib.suppress(vg.DataError):
            outcomes += decoded(damaged, T.RandomResizedCrop(16)).shape == (16, 16, 3)
    assert outcomes < 150 or kind in ("BMP", "TIFF")


def test_a_huge_claimed_size_is_refused_before_decoding():
    png = encode(PICTURE)
    frame = JPEGS["grey"].index(b"\xff\xc0") + 5
    for data in (
        png[:16] + struct.pack(">II", 10**5, 10**5) + png[24:],
        JPEGS["grey"][:frame] + b"\xff\x00\xff\x00" + JPEGS["grey"][frame + 4 :],
    ):
        with pytest.raises(vg.DataError, match="limit"):
            decoded(data)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation(orientation, format):
    data = with_orientation(orientation, format)
    np.testing.assert_array_equal(decoded(data), upright(data))
    steps = T.RandomResizedCrop((70, 110), scale=(0.1, 0.4)), T.Flip(), T.Pad((1, 2, 3, 4))
    assert difference(decoded(data, *steps), decoded(upright(data), *steps)).max() <= 1


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [3, 6])
@pytest.mark.parametrize("field", [vg.Camera(np.eye(3)), vg.Boxes([0, 0, 1, 1]), vg.Mask(PICTURE)])
def test_exif_is_ignored_where_geometry_goes_with_the_picture(field, orientation, format):
    view = vg.View(image=vg.Image(with_orientation(orientation, format)), other=field)
    np.testing.assert_array_equal(render(view)["image"], pillow_rgb(with_orientation(1, format)))


@pytest.mark.parametrize("background", [(255, 255, 255), (0, 0, 0), (10, 200, 90)])
def test_alpha_is_composited_before_resizing(background):
    rgba = texture(40, 60, channels=4)
    rgba[:10, :, 3], rgba[30:, :, 3] = 0, 255
    alpha = rgba[..., 3:] / 255
    expected = np.rint(rgba[..., :3] * alpha + np.array(background) * (1 - alpha)).astype(np.uint8)
    assert difference(decoded(encode(rgba), background=background), expected).max() <= 1
    small = decoded(encode(rgba), T.Resize(9), background=background)
    assert difference(small, decoded(expected, T.Resize(9))).max() <= 1
    np.testing.assert_array_equal(decoded(encode(rgba), background=None), rgba[..., :3])


def test_sixteen_bit_colour_is_scaled_not_clipped():
    deep = PICTURE.astype(np.uint16) * 257
    np.testing.assert_array_equal(decoded(cv2.imencode(".png", deep[..., ::-1])[1].tobytes()), PICTURE)
    for format in ("PNG", "TIFF", "PPM"):
        np.testing.assert_array_equal(decoded(encode(deep[..., 0], format)), PICTURE[..., [0, 0, 0]])


def test_a_palette_gives_colours_as_a_picture_and_indices_as_a_mask():
    indices = np.array([[0, 1, 2], [2, 2, 1]], np.uint8)
    picture = PIL.Image.fromarray(indices)
    picture.putpalette([9, 8, 7, 200, 0, 0, 0, 0, 200])
    data = encode(picture, transparency=0)
    out = render(vg.View(image=vg.Image(data), mask=vg.Mask(data), bits=vg.Mask(encode(indices > 1))))
    np.testing.assert_array_equal(out["image"], np.array([[255, 255, 255], [200, 0, 0], [0, 0, 200]])[indices])
    np.testing.assert_array_equal(out["mask"], indices)
    np.testing.assert_array_equal(out["bits"], indices // 2)


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["photos", "photos_5_per_class", "exif_orientation", "jpeg_cmyk"])
def test_real_jpegs_equal_pillow(folder):
    files = [path for path in real(folder).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")]
    assert files
    for path in files:
        np.testing.assert_array_equal(decoded(path.read_bytes()), upright(path.read_bytes()), path.name)


def test_pngsuite_equals_pillow():
    files = list(real("pngsuite").rglob("*.png"))
    assert len(files) == 161
    for path in files:
        with PIL.Image.open(path) as picture:
            deep = picture.mode == "I;16"  # Pillow clips these when it converts them.
            expected = (np.asarray(picture) >> 8)[..., None].repeat(3, 2) if deep else pillow_rgb(path.read_bytes())
            expected = expected if picture.getexif().get(0x0112, 1) == 1 else upright(path.read_bytes())
        np.testing.assert_array_equal(decoded(path.read_bytes(), background=None), expected, path.name)
