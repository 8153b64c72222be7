"""BalancedCrop and PhotometricDistortion against mmsegmentation's rules, spelled out on whole arrays."""

import colorsys
import itertools

import numpy as np
import pytest

import viewgrain as vg
from support import encode, render, texture
from viewgrain import transforms as T
from viewgrain.core.codecs.png import Png


def regions(height, width, seed):
    """Mostly class 3, with patches of others and of 255."""
    levels = texture(height // 4, width // 4, seed, 1)[..., 0].repeat(4, 0).repeat(4, 1)
    return np.array([9, 3, 0, 255], np.uint8)[np.digitize(levels, [85, 165, 180])]


@pytest.mark.parametrize(
    "before",
    [[], [T.Resize((131, 207))], [T.Resize((47, 71)), T.Flip()], [T.Pad(9)], [T.Rotate(20)]],
    ids=["stored", "enlarged", "shrunk and flipped", "padded", "turned"],
)
@pytest.mark.parametrize("fill", [255, 65535])
def test_the_crop_is_the_first_draw_that_the_published_rule_accepts(before, fill):
    draws = set()
    for seed in range(25):
        classes = regions(80, 120, seed).astype(np.min_scalar_type(fill))
        classes[classes == 255] = fill
        view = vg.View(image=vg.Image(texture(80, 120, seed)), mask=vg.Mask(encode(classes), fill=fill))
        for step in before:
            view = step.map(view)
        whole, rng = render(view), np.random.default_rng(seed)
        for draw in range(11):  # noqa: B007
            top, left = (int(rng.random() * (slack + 1)) for slack in np.subtract(view.size, (20, 28)))
            labels, counts = np.unique(expected := whole["mask"][top : top + 20, left : left + 28], return_counts=True)
            if len(counts := counts[labels != fill]) > 1 and counts.max() / counts.sum() < 0.75:
                break
        draws.add(draw)
        cropped = render(view, T.BalancedCrop((20, 28)), seed=seed)
        np.testing.assert_array_equal(cropped["mask"], expected, strict=True)
        assert abs(cropped["image"] - whole["image"][top : top + 20, left : left + 28].astype(int)).mean() < 1
    assert len(draws) > 2


def test_a_hopeless_mask_takes_the_eleventh_draw_and_is_decoded_once(monkeypatch):
    decodes, source = [], Png.source
    monkeypatch.setattr(Png, "source", lambda *arguments: decodes.append(1) or source(*arguments))
    for value in (4, 255):
        view = vg.View(image=vg.Image(texture(30, 90)), mask=vg.Mask(encode(np.full((30, 90), value, np.uint8))))
        left = int(np.random.default_rng(0).random(22)[-1] * 51)
        np.testing.assert_array_equal(render(view, T.BalancedCrop(40))["image"], texture(30, 90)[:, left : left + 40])
    assert len(decodes) == 2


def by_the_book(pixels, added, contrast, saturation, turn, is_last):
    values = np.floor(np.clip(pixels + added, 0, 255))
    values = np.floor(np.clip(values * (1 if is_last else contrast), 0, 255))
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in values.reshape(-1, 3)]
    values = np.reshape(
        [colorsys.hsv_to_rgb((h + turn) % 1, min(s * saturation, 1), v) for h, s, v in hsv], values.shape
    )
    return np.clip(values * (contrast if is_last else 1), 0, 255)


class Scripted:
    def __init__(self, numbers):
        self.random = iter(numbers).__next__


@pytest.mark.parametrize("quantile", [0.1, 0.95])
def test_each_mix_of_colour_changes_is_the_published_one(quantile):
    pixels = texture(12, 20)
    amounts = -32 + 64 * quantile, 0.5 + quantile, 0.5 + quantile, (-18 + 36 * quantile) / 180
    for *applies, is_last in itertools.product([True, False], repeat=5):
        numbers = [*itertools.chain(*([0.49, quantile] if each else [0.51] for each in applies)), 0.51 - 0.02 * is_last]
        expected = by_the_book(pixels.astype(float), *np.where(applies, amounts, (0, 1, 1, 0)), is_last)
        errors = abs(T.PhotometricDistortion().augmented(pixels, Scripted(numbers)) - expected)
        assert (errors.mean() < 1.5 and errors.max() < 9) if any(applies[2:]) else errors.max() < 1
    np.testing.assert_array_equal(pixels, texture(12, 20))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.BalancedCrop(8, max_share=75), "max_share"),
        (lambda: T.BalancedCrop(8, redraws=-1), "redraws"),
        (lambda: T.PhotometricDistortion(hue=18), "hue must"),
        (lambda: T.PhotometricDistortion(brightness=(0.5, 1.5)), "brightness must"),
        (lambda: T.PhotometricDistortion(contrast=0.5), "contrast must"),
        (lambda: T.SlidingWindow((8, 16), stride=9), "gaps"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
