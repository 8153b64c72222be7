"""Expected values are timm's, torchvision's and big_vision's, as `benchmarks/references.py` recorded them."""

import functools

import jax
import numpy as np
import PIL.Image
import PIL.ImageFilter
import PIL.ImageOps
import pytest
import scipy.stats
from augment_measures import KEPT, SHARES, of_box, of_changed_box, of_pixels
from jax.sharding import AxisType

import viewgrain as vg
from support import ROOT, assert_same, decoded, difference, encode, render, take, texture
from viewgrain import transforms as T
from viewgrain.core import native

REFERENCES = dict(np.load(ROOT / "tests/stored/references.npz"))
PICTURE = REFERENCES["picture"]
PICTURE.flags.writeable = False
MEAN_COLOUR, DRAWS = (124, 116, 104), 1500
MOVES = ("Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY")


def named(prefix):
    return sorted(name for name in REFERENCES if name.startswith(prefix))


def draws(step, count, pixels=PICTURE):
    rng = np.random.default_rng(0)
    return (step.random_map({"image": pixels}, rng)["image"] for _ in range(count))


def assert_distributed_as(name, measures, slack=0.75):
    """Kolmogorov and Smirnov's test at the recorded quantiles, which allows each value to be `slack` off."""
    expected, measures = REFERENCES[f"spread/{name}"], np.array(list(measures))[:, None]
    too_few = SHARES[:, None] - (measures <= expected + slack).mean(axis=0)
    too_many = (measures < expected - slack).mean(axis=0) - SHARES[:, None]
    assert max(too_few.max(), too_many.max()) < 1.7 * np.sqrt(1 / len(measures) + 1 / 6000)


@pytest.mark.parametrize("name", named("timm/") + named("big_vision/"))
def test_each_operation_of_randaugment(name):
    form, op, magnitude = name.split("/")
    fill = MEAN_COLOUR if form == "timm" else 128
    step = T.RandAugment(1, int(magnitude), form=form, ops=op, magnitude_std=0, op_probability=1, fill=fill)
    ours = np.unique([each[KEPT] for each in draws(step, 12)], axis=0)
    assert len(ours) == len(REFERENCES[name])
    for expected in REFERENCES[name]:
        gaps = min((difference(each, expected) for each in ours), key=np.sum)
        if op not in MOVES or (form == "timm" and op != "Rotate"):
            assert gaps.max() <= (2 if op in ("Color", "Sharpness") else 1)
            assert gaps.mean() < (0.4 if name.startswith("big_vision/Color") else 0.15)  # TensorFlow's grey is darker.
        elif form == "timm":
            assert gaps.mean() < 1
            assert gaps.max() <= 6
        else:  # A position half-way between two pixels may go either way.
            assert (gaps > 0).mean() < 0.05


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_the_other_filters_of_a_rotation(interpolation):
    step = T.RandAugment(1, 7, ops="Rotate", magnitude_std=0, op_probability=1, interpolation=interpolation)
    resample = PIL.Image.Resampling[interpolation.upper()]
    expected = np.asarray(PIL.Image.fromarray(PICTURE).rotate(21, resample, fillcolor=(128, 128, 128)))
    assert min(difference(each, expected).mean() for each in draws(step, 8)) < 0.5


@pytest.mark.parametrize("op", ["AutoContrast", "Equalize"])
@pytest.mark.parametrize("size", [(1, 1), (3, 5), (30, 40)])
def test_flat_channels_and_tiny_pictures_are_as_in_pillow(op, size):
    pixels = texture(*size) // np.array([1, 3, 255], np.uint8)
    expected = getattr(PIL.ImageOps, op.lower())(PIL.Image.fromarray(pixels))
    np.testing.assert_array_equal(next(draws(T.RandAugment(1, ops=op, op_probability=1), 1, pixels)), expected)


@pytest.mark.parametrize("name", named("jitter/"))
def test_each_part_of_colour_jitter(name):
    _, part, amount = name.split("/")
    gaps = difference(next(draws(T.ColorJitter(**{part: (float(amount),) * 2}), 1))[KEPT], REFERENCES[name])
    assert gaps.mean() < (1.2 if part == "hue" else 0.15)
    assert gaps.max() <= (13 if part == "hue" else 2)


@pytest.mark.parametrize("name", named("blur/"))
def test_blur(name):
    sigma = float(name.split("/")[1])
    blurred = next(draws(T.GaussianBlur(sigma), 1))
    assert difference(blurred[KEPT], REFERENCES[name]).max() <= 1
    dinos = np.asarray(PIL.Image.fromarray(PICTURE).filter(PIL.ImageFilter.GaussianBlur(sigma)))
    assert difference(blurred, dinos).mean() < 1


def test_grey_and_solarize():
    picture = PIL.Image.fromarray(PICTURE)
    assert difference(next(draws(T.RandomGrayscale(1), 1)), np.asarray(picture.convert("L").convert("RGB"))).max() <= 1
    np.testing.assert_array_equal(next(draws(T.Solarize(100), 1)), PIL.ImageOps.solarize(picture, 100))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step", "wrong"),
    [
        ("RandAugment", T.RandAugment(fill=MEAN_COLOUR), T.RandAugment(fill=MEAN_COLOUR, op_probability=0.7)),
        ("big_vision", T.RandAugment(form="big_vision"), T.RandAugment(2, 8, form="big_vision")),
        ("ColorJitter", T.ColorJitter(0.4, 0.4, 0.2, 0.1), T.ColorJitter(0.3, 0.1, 0.2, 0.1)),
        ("RandomGrayscale", T.RandomGrayscale(0.2), T.RandomGrayscale(0.4)),
        ("GaussianBlur", T.GaussianBlur(), T.GaussianBlur((0.1, 1))),
        ("Solarize", T.Solarize(probability=0.2), T.Solarize(probability=0.4)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_draws_have_the_references_distribution(name, step, wrong):
    assert_distributed_as(name, (of_pixels(each, PICTURE) for each in draws(step, DRAWS)))
    with pytest.raises(AssertionError):
        assert_distributed_as(name, (of_pixels(each, PICTURE) for each in draws(wrong, DRAWS // 3)))


@pytest.mark.slow
def test_boxes_have_the_references_distribution():
    erased = draws(T.RandomErasing(0.75, mode="const"), DRAWS, np.ones((120, 150, 1), np.float32))
    assert_distributed_as("RandomErasing", (of_changed_box(each[..., 0] == 0) for each in erased), 0.1)
    cut = draws(T.RandAugment(1, form="big_vision", ops="Cutout"), DRAWS)
    assert_distributed_as("Cutout", (of_changed_box((each != PICTURE).any(axis=-1)) for each in cut), 0.1)

    def boxes(step):
        rng = np.random.default_rng(0)
        for warp in (step._warp((120, 150), rng) for _ in range(4 * DRAWS)):
            yield of_box(-warp.ty / warp.sy, -warp.tx / warp.sx, 32 / warp.sy, 32 / warp.sx)

    assert_distributed_as("InceptionCrop", boxes(T.InceptionCrop(32)), 0.1)
    with pytest.raises(AssertionError):
        assert_distributed_as("InceptionCrop", boxes(T.RandomResizedCrop(32, scale=(0.05, 1))), 0.1)


def test_erased_values_are_standard_normal_once_normalised():
    (noise,) = draws(T.RandomErasing(1, scale=(0.3, 0.3)), 1, np.full((120, 150, 3), 9, np.float32))
    assert scipy.stats.kstest(noise[noise != 9], "norm").statistic < 0.015
    (levels,) = draws(T.RandomErasing(1, scale=(0.3, 0.3)), 1)
    inside = (noise != 9) & (abs(noise) < 1.8)
    assert abs(T.normalize(levels) - noise)[inside].max() < 0.5 / 255 / 0.224 + 1e-5
    np.testing.assert_array_equal(levels[noise == 9], PICTURE[noise == 9])
    (colour,) = draws(T.RandomErasing(1, mode="rand"), 1, np.full((20, 30, 3), 9, np.float32))
    assert len(np.unique(colour)) == 4


STEPS = [T.RandAugment(4), T.ColorJitter(1, 1, 1, 0.5), T.RandomGrayscale(1), T.GaussianBlur(), T.Solarize()]
STEPS += [T.RandomErasing(1), T.RandAugment(4, form="big_vision")]


@pytest.mark.slow
@pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)
def test_before_and_after_render_are_alike(step):
    source = [vg.View(image=vg.Image(encode(PICTURE, "JPEG")), label=1)]
    before = vg.stream(source, [T.RandomResizedCrop((40, 56)), step, T.Render()])
    after = vg.stream(source, [T.RandomResizedCrop((40, 56)), T.Render(), step])
    assert_same(take(vg.batches(before, 8), 2), take(vg.batches(after, 8, threads=0), 2))


@pytest.mark.parametrize(
    "field",
    [
        {"mask": vg.Mask(PICTURE[..., 0] > 128)},
        {"camera": vg.Camera(np.eye(3), np.eye(4))},
        {"box": vg.Boxes([1, 2, 30, 40])},
    ],
    ids=lambda field: next(iter(field)),
)
def test_pixels_are_not_moved_under_other_fields(field):
    view, rng = vg.View(image=vg.Image(PICTURE), **field), np.random.default_rng(0)
    with pytest.raises(ValueError, match="geometric=False"):
        T.RandAugment(op_probability=0).random_map(render(view), rng)
    with pytest.raises(ValueError, match="Drop that field"):
        T.MultiCrop({"crops": [[T.Resize(8)]]}).random_map(view, rng)

    crops = T.RandomCrop(100), T.Resize((30, 40))
    plain = render(view, *crops)
    changed = render(view, crops[0], T.RandAugment(1, ops="Invert", op_probability=1, geometric=False), crops[1])
    assert difference(255 - changed.pop("image"), plain.pop("image"))[1:-1, 1:-1].max() <= 1
    assert_same([changed], [plain])
    assert not set(T.RandAugment(geometric=False).ops) & set(MOVES)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandAugment(2, 15), "from 0 to 10"),
        (lambda: T.RandAugment(ops="Cutout"), "ops must be"),
        (lambda: T.RandAugment(form="keras"), "form must be"),
        (lambda: T.ColorJitter(hue=0.7), "hue must be"),
        (lambda: T.ColorJitter(-0.1), "brightness must be"),
        (lambda: T.Solarize(0.5), "whole level"),
        (lambda: T.GaussianBlur(probability=2), "probability"),
        (lambda: T.MultiCrop({"crops": [T.Resize(8)]}), "list of steps"),
        (lambda: T.mixup(np.zeros((2, 4, 4, 3)), np.arange(2), np.random.default_rng(0)), "classes="),
        (lambda: T.mixup(np.zeros((4, 4, 3)), np.arange(4), np.random.default_rng(0)), "batch of images"),
        (lambda: T.cutmix(np.zeros((2, 3, 8, 8)), np.eye(2), np.random.default_rng(0)), "channel_axis=-3"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_normalised_pictures_are_refused():
    with pytest.raises(TypeError, match="before Grayscale, Normalize"):
        next(draws(T.Solarize(), 1, T.normalize(PICTURE)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mixup", "cutmix"])
@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_mixing_has_timms_distribution(name, library):
    images, labels = np.arange(2, dtype=np.uint8).reshape(2, 1, 1, 1).repeat(30, 1).repeat(44, 2), np.array([3, 1])
    mix = functools.partial(getattr(T, name), images, labels, classes=4, smoothing=0.1)
    if library == "jax":
        mixed, targets = jax.device_get(jax.jit(jax.vmap(mix))(jax.random.split(jax.random.key(0), DRAWS)))
    else:
        mixed, targets = map(np.array, zip(*map(mix, [np.random.default_rng(0)] * DRAWS), strict=True))
    assert mixed.dtype == targets.dtype == np.float32
    np.testing.assert_allclose(mixed[:, 0] + mixed[:, 1], 1, atol=1e-6)
    np.testing.assert_allclose(targets[:, 0, 1], 0.025 + 0.9 * mixed[:, 0].mean(axis=(1, 2, 3)), atol=1e-4)
    boxes = [of_changed_box(each[0, ..., 0] == 1)[:3] if name == "cutmix" else () for each in mixed]
    rows = ([100 * m[0].mean(), *(100 * t[0]), *box] for m, t, box in zip(mixed, targets, boxes, strict=True))
    assert_distributed_as(name, rows, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "kind"),
    [(T.mixup, AxisType.Auto), (functools.partial(T.cutmix, channel_axis=-3), AxisType.Explicit)],
    ids=["mixup", "cutmix"],
)
def test_mixing_spans_the_devices_of_a_global_batch(mix, kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    images = np.stack([texture(10, 14, seed).transpose(2, 0, 1) for seed in range(8)]).astype("bfloat16")
    step = jax.jit(lambda images, labels: mix(images, labels, jax.random.key(3), classes=8))
    sharded = jax.device_put((images, np.arange(8)), jax.NamedSharding(mesh, jax.P("data")))
    mixed, targets = step(*sharded)
    assert (mixed.dtype, mixed.sharding.spec[0], targets.sharding.spec[0]) == (images.dtype, "data", "data")
    mixed, images = np.asarray(mixed, np.float32), images.astype(np.float32)
    np.testing.assert_allclose(mixed + mixed[::-1], images + images[::-1], rtol=0.01)
    assert not np.array_equal(mixed, images)
    np.testing.assert_array_equal(np.asarray(targets) > 0, np.eye(8) + np.eye(8)[::-1])


@pytest.mark.parametrize("mix", [T.mixup, T.cutmix])
@pytest.mark.parametrize("library", ["numpy", pytest.param("jax", marks=pytest.mark.slow)])
def test_a_label_out_of_range_spoils_its_row_and_its_partners(mix, library):
    images, mix = (
        np.stack([texture(10, 14, seed) for seed in range(6)]),
        functools.partial(mix, classes=3, smoothing=0.1),
    )
    mix, rng = (jax.jit(mix), jax.random.key(0)) if library == "jax" else (mix, np.random.default_rng(0))
    mixed, targets = map(np.asarray, mix(images, np.array([3, 0, 1, 2, -1, 0]), rng))
    assert np.isfinite(mixed).all()
    assert np.isnan(targets[[0, 1, 4, 5]]).all()
    np.testing.assert_allclose(targets[2:4].sum(axis=1), 1, rtol=1e-6)


@pytest.mark.slow
def test_good_labels_and_padding_rows_make_no_nan(pictures):
    *_, batch = vg.batches(vg.recipes.classification(vg.open(pictures), 8), 8, epochs=1, workers=0)
    assert not batch["valid"].all()
    with jax.debug_nans(True):
        _, targets = T.mixup(batch["image"], batch["label"], jax.random.key(0), classes=3)
    np.testing.assert_allclose(targets.sum(axis=1), 1, rtol=1e-6)


@pytest.mark.slow
def test_dinos_crops_have_torchvisions_distribution():
    ds = vg.recipes.multi_crop([vg.View(image=vg.Image(PICTURE))], local_crops=1)
    samples = [ds[position] for position in range(300)]
    for name, number in (("global_crops", 0), ("global_crops", 1), ("local_crops", 0)):
        assert_distributed_as(f"{name}/{number}", (of_pixels(each[name][number], 128) for each in samples))


def test_all_crops_come_from_one_decode(monkeypatch):
    data, decodes, draw = encode(PICTURE, "JPEG"), [], native.run
    crops = [
        [T.Crop(40, top=9 * n, left=5), T.Resize((20, 30), interpolation="bicubic"), T.Solarize()] for n in range(3)
    ]
    monkeypatch.setattr(native, "run", lambda tasks: decodes.extend(t for t in tasks if t[1] is data) or draw(tasks))
    sample = render(vg.View(image=vg.Image(data), label=2), T.MultiCrop({"first": crops[:2], "last": crops[2:]}))
    assert (len(decodes), list(sample)) == (1, ["label", "first", "last"])
    np.testing.assert_array_equal([*sample["first"], *sample["last"]], [decoded(data, *steps) for steps in crops])
