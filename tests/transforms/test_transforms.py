import math

import jax
import numpy as np
import pytest
from scipy.stats import ks_2samp

import viewgrain as vg
from support import render, texture
from viewgrain import transforms as T
from viewgrain.core import memory


def drawn_boxes(transform, height, width, count):
    """(left, top, width, height) of each draw, recovered from where the corners went."""
    view = vg.View(image=vg.Image(np.zeros((height, width), np.uint8)), corners=vg.Points([[0, 0], [1, 1]]))
    rng, boxes = np.random.default_rng(0), []
    for _ in range(count):
        cropped = transform.random_map(view, rng)
        origin, unit = cropped["corners"].xy
        boxes.append([*-origin / (unit - origin), *cropped.size[::-1] / (unit - origin)])
    return np.rint(boxes)


def test_random_resized_crop_has_the_published_distribution():
    # By rejection, from the definition: uniform area, log-uniform ratio, uniform position.
    rng = np.random.default_rng(1)
    area, ratio = 375 * 500 * rng.uniform(0.08, 1, 40_000), np.exp(rng.uniform(-1, 1, 40_000) * math.log(4 / 3))
    w, h = np.rint(np.sqrt(area * ratio)), np.rint(np.sqrt(area / ratio))
    w, h = w[(w <= 500) & (h <= 375)], h[(w <= 500) & (h <= 375)]
    expected = np.stack([rng.integers(0, 501 - w), rng.integers(0, 376 - h), w, h], axis=1)
    drawn = drawn_boxes(T.RandomResizedCrop(32), 375, 500, 6000)
    for statistic in (*np.eye(4), [0, 0, 1, -1]):
        assert ks_2samp(drawn @ statistic, expected @ statistic).pvalue > 0.005


@pytest.mark.parametrize(("height", "width", "box"), [(30, 3000, [1480, 0, 40, 30]), (3000, 30, [0, 1480, 30, 40])])
def test_random_resized_crop_falls_back_on_the_centre(height, width, box):
    assert drawn_boxes(T.RandomResizedCrop(8), height, width, 3).tolist() == [box] * 3


def test_random_crop_reaches_every_offset():
    offsets = {tuple(box[:2]) for box in drawn_boxes(T.RandomCrop((8, 9)), 10, 12, 300)}
    assert offsets == {(x, y) for x in range(4) for y in range(3)}


def test_random_flip_follows_its_probability():
    assert np.mean(drawn_boxes(T.RandomFlip(0.3), 10, 12, 3000)[:, 2] < 0) == pytest.approx(0.3, abs=0.025)


@pytest.mark.parametrize(("stored", "resized"), [((375, 500), (256, 341)), ((700, 511), (351, 256))])
def test_shortest_edge(stored, resized):
    assert T.ResizeShortestEdge(256).map(vg.View(mask=vg.Mask(np.zeros(stored)))).size == resized


@pytest.mark.parametrize(
    ("statistics", "expected"),
    [
        ("imagenet", [2.248908, 0.205182, -1.804444]),
        ("[-1, 1]", [1, 1 / 255, -1]),
        ("[0,1]", [1, 128 / 255, 0]),
        (((0.5, 0, 1), 0.25), [2, 512 / 255, -4]),
    ],
)
def test_normalize_on_the_host_and_in_jit(statistics, expected):
    pixels = np.tile(np.array([255, 128, 0], np.uint8), (2, 5, 1))
    host = T.Normalize(statistics).map({"image": pixels})["image"]
    jitted = jax.jit(lambda x: T.normalize(x, statistics))(pixels[None])[0]
    first = T.normalize(pixels.transpose(2, 0, 1), statistics, channel_axis=-3).transpose(1, 2, 0)
    planes = T.Normalize(statistics, channel_axis=-3).map(T.ChannelsFirst().map({"image": pixels}))["image"]
    for result in (host, jitted, first, planes.transpose(1, 2, 0)):
        assert result.dtype == np.float32
        np.testing.assert_allclose(result, np.tile(expected, (2, 5, 1)), atol=1e-6)


def test_one_hot_checks_its_range():
    assert T.OneHot(4).map({"label": np.int32(2)})["label"].tolist() == [0, 0, 1, 0]
    for label in (4, -1, 1.0):
        with pytest.raises(vg.DataError, match=r"record 9 .*0 to 3"):
            T.OneHot(4).map({"label": label, "index": 9})


def test_channels_first():
    picture = texture(4, 6)
    result = T.ChannelsFirst().map({"image": picture})["image"]
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, picture.transpose(2, 0, 1))


@pytest.mark.parametrize("kind", [dict, vg.View])
def test_select_and_rename(kind):
    sample = kind(a=1, b=2, c=3)
    assert T.Select("a", optional=["c", "d"]).map(sample) == {"a": 1, "c": 3}
    swapped = T.Rename({"a": "b", "b": "a"}).map(sample)
    assert (type(swapped), dict(swapped)) == (kind, {"b": 1, "a": 2, "c": 3})
    with pytest.raises(KeyError, match=r"'d'.*\['a', 'b', 'c'\]"):
        T.Select("d").map(sample)
    with pytest.raises(ValueError, match="overwrite"):
        T.Rename({"a": "b"}).map(sample)


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: T.Resize(0), "positive"),
        (lambda: T.Resize(2.5), "integer"),
        (lambda: T.Pad((1, 2)), "top, bottom, left, right"),
        (lambda: T.Pad(fill=256), "255"),
        (lambda: T.Normalize("cifar"), "imagenet"),
        (lambda: T.RandomResizedCrop(8, scale=(1, 0.5)), "low <= high"),
        (lambda: T.Resize(8).map({"image": texture(9, 9) / 255}), "before Render"),
        (lambda: T.Resize(8).map(vg.View(pixels=texture(9, 9))), "vg.Image"),
        (lambda: T.Normalize().map(vg.View(image=vg.Image(texture(9, 9)))), "Render"),
        (lambda: render(vg.View(image=vg.Image(texture(9, 20))), T.CenterCrop(10)), "Pad"),
        (lambda: render(vg.View(camera=vg.Camera(np.eye(3)), K=1)), "'K' twice"),
        (lambda: vg.Camera(np.eye(4)), "3, 3"),
        (lambda: vg.Image(7), "bytes"),
    ],
)
def test_mistakes_name_their_remedy(mistake, remedy):
    with pytest.raises((ValueError, TypeError), match=remedy):
        mistake()


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.int16])
@pytest.mark.parametrize(
    "shape", [(150, 90, 3), (2, 3, 70, 50, 2), (3, 150, 90), (9, 8, 33, 20), (4, 3, 1, 9000), (5, 7, 3)]
)
def test_reordering_channels_equals_numpy(shape, dtype):
    array = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    for view in (np.moveaxis(array, -1, -3), np.moveaxis(array, -3, -1), array[..., ::-1, :]):
        result = memory.contiguous(view)
        assert (result.dtype, result.flags.c_contiguous) == (dtype, True)
        np.testing.assert_array_equal(result, view)
