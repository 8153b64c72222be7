"""A JPEG is good for every crop or bad for every crop."""

import numpy as np
import pytest

import viewgrain as vg
from support import assert_same, decoded, encode, pillow_rgb, real, take, texture, write_files
from viewgrain import transforms as T

PICTURE = texture(403, 517)
KINDS = {
    "4:2:0": encode(PICTURE, "JPEG", quality=92),
    "4:4:4, optimised": encode(PICTURE, "JPEG", quality=92, subsampling=0, optimize=True),
    "grey": encode(PICTURE[..., 0], "JPEG", quality=92),
    "restart markers": encode(PICTURE, "JPEG", quality=92, restart_marker_blocks=11),
    "progressive": encode(PICTURE, "JPEG", quality=92, progressive=True),
}
# The whole, each end, a reduced decode, and nothing but padding.
CROPS = [
    [],
    [T.Crop(20, top=0, left=0)],
    [T.Flip(direction="vertical"), T.Crop(20, top=0, left=0)],
    [T.Resize(20)],
    [T.Pad(30), T.Crop(20, top=0, left=0)],
]


def verdicts(data):
    found = set()
    for steps in CROPS:
        try:
            decoded(data, *steps)
            found.add("good")
        except vg.DataError as error:
            found.add(error.cause)
    return found


def zeroed(data, start, count):
    return data[:start] + bytes(count) + data[start + count :]


def assert_zeros_are_refused(data):
    half = len(data) // 2
    for damaged in (zeroed(data, half, 4096), zeroed(data, half, len(data) - half), zeroed(data, half, half - 3)):
        (verdict,) = verdicts(damaged)
        assert "truncated or corrupt" in verdict


@pytest.mark.parametrize("kind", KINDS)
def test_a_stretch_of_zeros_is_refused_by_every_crop(kind):
    data, table = KINDS[kind], KINDS[kind].index(b"\xff\xdb")
    assert_zeros_are_refused(data)
    assert_zeros_are_refused(data[:table] + bytes(2) + data[table:])


@pytest.mark.slow
def test_a_stretch_of_zeros_in_a_real_photo_is_refused_by_every_crop():
    files = [data for path in sorted(real("photos").glob("*/*"))[::4] if len(data := path.read_bytes()) > 40_000]
    assert len(files) > 50
    for data in files:
        assert_zeros_are_refused(data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_any_damage_gets_one_verdict(kind):
    data, rng, seen = KINDS[kind], np.random.default_rng(0), set()
    for count in (1, 1, 1, 2, 9, 300) * 5:
        at = rng.integers(700, len(data) - count)
        (verdict,) = verdicts(data[:at] + rng.bytes(count) + data[at + count :])
        seen.add(verdict == "good")
    assert seen == {True, False}


def test_a_flat_picture_whose_scan_is_zeros_is_good():
    picture = np.full((1200, 900, 3), 255, np.uint8)
    picture[500:540, 100:160] = PICTURE[:40, :60]
    for progressive in (False, True):
        data = encode(picture, "JPEG", optimize=True, progressive=progressive)
        assert bytes(1000) in data or progressive
        table = data.index(b"\xff\xdb")
        padded = (data[:-2] + filler + data[-2:] for filler in (bytes(40), b"junk" * 10, bytes(5000)))
        for odd in (data, *padded, data + bytes(5000), data[:table] + bytes(32) + data[table:]):
            np.testing.assert_array_equal(decoded(odd), pillow_rgb(data))


@pytest.mark.parametrize("filler", [bytes(3000), np.random.default_rng(0).integers(1, 255, 900, np.uint8).tobytes()])
def test_filler_after_the_scan_changes_no_pixel_in_any_container(tmp_path, filler):
    data = KINDS["4:2:0"]
    clean = write_files(tmp_path / "clean", {"a/0.jpg": data})
    padded = write_files(tmp_path / "padded", {"a/0.jpg": data[:-2] + filler + data[-2:]})
    sources = [vg.open(padded), vg.open(padded, cache="decoded"), vg.convert(padded, tmp_path / "converted", workers=0)]
    expected, *others = (take(vg.batches(vg.recipes.classification(s, 40), 8), 1) for s in (vg.open(clean), *sources))
    for batches in others:
        assert_same(batches, expected)


def test_the_same_rows_are_replaced_with_any_cache_and_on_any_host(tmp_path):
    files = {f"a/{i}.jpg": data for i, data in enumerate(KINDS.values())}
    files["a/5.jpg"] = zeroed(files["a/0.jpg"], len(files["a/0.jpg"]) - 6000, 4096)
    write_files(tmp_path, files)

    def load(cache=None, shard=(0, 1)):
        ds = vg.recipes.classification(vg.open(tmp_path, cache=cache), 32)
        return take(vg.batches(ds, 12, on_error="replace", shard=shard), 3)

    expected = load()
    assert {index for batch in expected for index in batch["index"].tolist()} == set(range(5))
    assert_same(load("encoded"), expected)
    assert_same(load("decoded"), expected)
    assert_same(load(shard=(5, 12)), [{key: column[5:6] for key, column in batch.items()} for batch in expected])


@pytest.mark.parametrize("place", [0, 2])
@pytest.mark.parametrize("steps", [[], [T.Flip()]], ids=["rows", "columns"])
def test_a_damaged_file_that_claims_another_size_is_just_a_bad_record(place, steps):
    files = [encode(texture(30, 40, i), "JPEG") for i in range(4)]
    files[place] = encode(texture(90, 40), "JPEG")[:900]
    ds = vg.stream([vg.View(image=vg.Image(data)) for data in files], [*steps, T.Render()], train=False)
    (batch,) = take(vg.batches(ds, 4, on_error="replace"))
    assert batch["valid"].tolist() == [row != place for row in range(4)]
