import functools
import io

import jax
import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from examples import IN_ANY_STORE, LABELS, MOMENTS, latent_keys, write_hdf5, write_lmdb, write_tar
from support import assert_same, decoded, encode, pillow_resize, real, render, take, texture, write_files
from viewgrain import transforms as T
from viewgrain.pipeline.order.stream import Stream


def by_the_steps(data, *sizes, corner, size=256):
    picture = PIL.Image.open(io.BytesIO(data)).convert("RGB")
    for halved in sizes[:-1]:
        picture = pillow_resize(picture, halved, PIL.Image.BOX)
    left, top = corner
    return np.asarray(pillow_resize(picture, sizes[-1], PIL.Image.BICUBIC))[top : top + size, left : left + size]


def test_the_worked_adm_example():
    grey = (16 * np.arange(14) + 3 * np.arange(9)[:, None]).astype(np.uint8)
    expected = [[42, 74, 106, 138], [49, 81, 113, 145], [57, 89, 121, 153], [63, 95, 127, 159]]
    assert decoded(grey, T.AdmCrop(4))[..., 1].tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize(
    ("stored", "sizes", "corner"),
    [
        ((500, 375), [(341, 256)], (42, 0)),
        ((2049, 1537), [(1024, 768), (512, 384), (341, 256)], (42, 0)),
        ((512, 512), [(256, 256), (256, 256)], (0, 0)),
        ((511, 700), [(256, 351)], (0, 47)),
        ((100, 150), [(256, 384)], (0, 64)),
    ],
)
def test_the_recipe_is_bit_exact_whatever_the_exif_and_alpha(tmp_path, format, stored, sizes, corner):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data = encode(texture(*stored[::-1], channels=3 + (format == "PNG")), format, exif=exif, compress_level=1)
    source = vg.open(write_files(tmp_path, {"a/0.jpg": data}), xflip=True)
    expected = by_the_steps(data, *sizes, corner=corner).astype(np.float32) / 127.5 - 1
    plain, mirrored = vg.recipes.diffusion(source, train=False)
    assert_same([plain], [{"image": expected, "label": np.int32(0), "index": 0}])
    np.testing.assert_array_equal(mirrored["image"], expected[:, ::-1])


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_tall_picture_is_resized_along_y_first_as_in_pillow_13(format):
    data = encode(texture(701, 150), format)
    expected = PIL.Image.open(io.BytesIO(data))
    for size, filter in (((75, 350), PIL.Image.BOX), ((64, 299), PIL.Image.BICUBIC)):
        expected = expected.resize((expected.width, size[1]), filter).resize(size, filter)
    np.testing.assert_array_equal(decoded(data, T.AdmCrop(64)), np.asarray(expected)[117:181])


@pytest.mark.slow
def test_the_recipe_is_bit_exact_on_real_photos():
    source = vg.open(real("photos"))
    for index, sample in enumerate(vg.recipes.diffusion(source, 128, train=False, channels_first=True)):
        data = source[index]["image"].data
        sizes = [np.array(PIL.Image.open(io.BytesIO(data)).size)]
        while sizes[-1].min() >= 256:
            sizes.append(sizes[-1] // 2)
        sizes.append(np.rint(sizes[-1] * (128 / sizes[-1].min())).astype(int))
        expected = by_the_steps(data, *map(tuple, sizes[1:]), corner=(sizes[-1] - 128) // 2, size=128)
        np.testing.assert_array_equal(sample["image"], expected.transpose(2, 0, 1).astype(np.float32) / 127.5 - 1)


@pytest.mark.parametrize("steps", [[], [T.Flip()]])
def test_other_fields_follow_the_adm_crop(steps):
    picture = texture(20, 33)
    out = render(vg.View(image=vg.Image(picture), mask=vg.Mask(picture)), *steps, T.AdmCrop(20))
    np.testing.assert_array_equal(out["mask"], out["image"])


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("container", ["lmdb", "tar", "hdf5", "converted"])
def test_latents_take_the_batched_path_with_the_same_values(tmp_path, monkeypatch, container, channels_first):
    write = {
        "lmdb": lambda path: write_lmdb(path, latent_keys()),
        "tar": lambda path: write_tar(path, IN_ANY_STORE["latent shard"][1]),
        "hdf5": lambda path: write_hdf5(path, {"moments": MOMENTS.transpose(0, 2, 3, 1), "label": LABELS}),
        "converted": lambda path: vg.convert(write_lmdb(tmp_path / "db", latent_keys()), path) and path,
    }[container]
    ds = vg.recipes.latents(vg.open(write(tmp_path / "data")), channels_first=channels_first, seed=5)
    by_row = take(vg.batches(ds.map(dict), 8), 4)
    monkeypatch.delattr(Stream, "read_record")
    assert_same(batched := take(vg.batches(ds, 8), 4), by_row)
    stored = MOMENTS[batched[3]["index"]]
    np.testing.assert_array_equal(batched[3]["moments"], stored if channels_first else stored.transpose(0, 2, 3, 1))
    assert batched[3]["moments"].flags.c_contiguous
    assert batched[3]["label"].tolist() == [LABELS[i] for i in batched[3]["index"]]


def test_the_batched_path_names_or_skips_a_bad_record_and_pads(tmp_path):
    ds = vg.recipes.latents(vg.open(write_lmdb(tmp_path / "db", latent_keys() | {"z-2": "cut"})), train=False)
    with pytest.raises(vg.DataError, match="z-2"):
        take(vg.batches(ds, 8))
    indices = np.concatenate([batch["index"] for batch in take(vg.batches(ds, 8, on_error="replace"))])
    assert indices.tolist() == [0, 1, -1, *range(3, 12), -1, -1, -1, -1]


@pytest.mark.parametrize("sample", [T.sample_moments, jax.jit(T.sample_moments)])
def test_the_worked_moments(sample):
    latent = sample(np.float32([[1, -2], [1, 25], [1, -40]]), np.full((3, 1), 0.5, np.float32))
    np.testing.assert_allclose(latent[:, 0], [0.215655, 2006.2425, 0.182150], rtol=3e-6)


EDM2_MEAN, EDM2_STD = np.array([5.81, 3.25, 0.12, -2.15]), np.array([4.17, 4.62, 3.71, 3.28])
EDM2 = {"scale": 0.5 / EDM2_STD, "bias": -0.5 * EDM2_MEAN / EDM2_STD}


@pytest.mark.parametrize("axis", [-1, -3])
def test_edm2s_scale_and_bias_standardise_each_channel(axis):
    # The width equals the number of channels, so that the wrong axis would broadcast too.
    moments = np.moveaxis(np.tile(np.float32([*EDM2_MEAN, *np.log(EDM2_STD**2)]), (2000, 4, 1)), -1, axis)
    step, key = T.SampleMoments(**EDM2, channel_axis=axis), jax.random.key(0)
    sample, lists = functools.partial(T.sample_moments, channel_axis=axis), {k: v.tolist() for k, v in EDM2.items()}
    for latent in (
        sample(moments[None], np.random.default_rng(0), **lists)[0],
        jax.jit(functools.partial(sample, **EDM2))(moments, key),
        jax.jit(sample)(moments, key, **lists),
        step.random_map({"moments": moments}, np.random.default_rng(0))["latent"],
    ):
        channels = np.moveaxis(np.asarray(latent), axis, 0).reshape(4, -1)
        assert latent.dtype == np.float32
        np.testing.assert_allclose([channels.mean(axis=1), channels.std(axis=1)], [[0] * 4, [0.5] * 4], atol=0.02)
    assert sample(jnp.asarray(moments, "bfloat16"), key, **EDM2).dtype == jnp.bfloat16


def test_a_scale_for_other_channels_is_refused():
    with pytest.raises(ValueError, match=r"scale has 4 values.*channel_axis=-3"):
        T.sample_moments(np.zeros((2, 8, 6, 6), np.float32), np.random.default_rng(0), **EDM2)


def test_a_null_label_never_wraps_around_to_a_class():
    with pytest.raises(ValueError, match="null_label=256 does not fit"):
        T.drop_labels(np.arange(9, dtype=np.uint8), np.random.default_rng(0), 1, null_label=256)


@pytest.mark.slow
def test_sampling_has_the_posteriors_mean_and_spread():
    moments = np.broadcast_to(np.float32([3, np.log(4)])[:, None, None], (2, 200, 100))
    last = {"moments": moments.transpose(1, 2, 0)}
    for latent in (
        T.sample_moments(moments, np.random.default_rng(0), channel_axis=-3),
        jax.jit(lambda m, key: T.sample_moments(m, key, channel_axis=-3))(moments, jax.random.key(0)),
        T.sample_moments(jnp.asarray(last["moments"]), jax.random.PRNGKey(0)),
        T.SampleMoments().random_map(last, np.random.default_rng(0))["latent"],
    ):
        assert (latent.size, latent.dtype) == (20_000, np.float32)
        np.testing.assert_allclose([latent.mean(), latent.std()], [3 * 0.18215, 2 * 0.18215], rtol=0.02)


@pytest.mark.slow
def test_labels_are_dropped_whole():
    numbers = np.arange(4000, dtype=np.int32) % 5
    one_hot = np.eye(5, dtype=np.float32)[numbers]
    rng, key = np.random.default_rng(0), jax.random.key(0)
    rows = [T.DropLabel().random_map({"label": row}, rng)["label"] for row in one_hot]
    for dropped in (T.drop_labels(one_hot, rng), jax.jit(T.drop_labels)(one_hot, key), np.array(rows)):
        kept = np.asarray(dropped).any(axis=1)
        np.testing.assert_array_equal(dropped, one_hot * kept[:, None], strict=True)
        assert kept.mean() == pytest.approx(0.9, abs=0.015)
    for dropped in (T.drop_labels(numbers, rng, 0.5, null_label=5), T.drop_labels(numbers, key, 0.5, null_label=5)):
        assert np.mean(dropped == 5) == pytest.approx(0.5, abs=0.03)
        assert ((dropped == 5) | (dropped == numbers)).all()
    with pytest.raises(ValueError, match="null_label"):
        T.drop_labels(numbers, rng)
