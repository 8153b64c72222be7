"""Pictures and latents that are stored channels first come out channels last, from every container."""

import io
import pickle

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import tensorflow_datasets as tfds

import viewgrain as vg
from examples import write_array_record, write_hdf5, write_lmdb, write_tar
from support import render, take, texture, write_files

PICTURE = texture(14, 22)


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def parquet(path, name, array):
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(np.stack([array] * 5))
    pyarrow.parquet.write_table(pa.table({name: column}), path / "a.parquet")
    return path / "a.parquet"


def tensors(path, name, array):
    features = tfds.features.FeaturesDict({name: tfds.features.Tensor(shape=array.shape, dtype=array.dtype)})
    (folder := path / "toy/1.0.0").mkdir(parents=True)
    write_array_record(folder / "toy-train.array_record-00000-of-00001", [features.serialize_example({name: array})])
    infos = [tfds.core.SplitInfo(name="train", shard_lengths=[1], num_bytes=0)]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=infos, check_data=False)
    return folder


CONTAINERS = {
    "hdf5": lambda path, name, array: write_hdf5(path / "a.h5", {name: np.stack([array] * 5)}),
    "npz": lambda path, name, array: np.savez(path / "a", **{name: np.stack([array] * 5)}) or path / "a.npz",
    "dict": lambda path, name, array: {name: np.stack([array] * 5)},
    "list": lambda path, name, array: {name: [array] * 5},
    "parquet": parquet,
    "tfds": tensors,
    "webdataset": lambda path, name, array: write_tar(path / "a.tar", {f"0.{name}.npy": npy(array), "0.cls": b"1"}),
    "its pickles": lambda path, name, array: write_tar(
        path / "a.tar", {f"0.{name}.pyd": pickle.dumps(array), "0.cls": b"1"}
    ),
    "lmdb": lambda path, name, array: write_lmdb(path / "a", {"0": pickle.dumps({name: array})}),
    "families": lambda path, name, array: write_lmdb(path / "a", {f"{name}-0": npy(array), "label-0": b"1"}),
    "record files": lambda path, name, array: write_files(path, {"0.pkl": pickle.dumps({name: array})}),
}


def latent(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("name", "array"), [("image", PICTURE), ("moments", latent(16, 24, 8))], ids=["image", "moments"]
)
@pytest.mark.parametrize("is_first", [True, False])
def test_either_order_gives_channels_last(tmp_path, container, name, array, is_first):
    stored = np.ascontiguousarray(array.transpose(2, 0, 1) if is_first else array)
    source = vg.open(CONTAINERS[container](tmp_path, name, stored))
    np.testing.assert_array_equal(render(source[0])[name], array, strict=True)


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_cube_is_refused_until_the_order_is_given(tmp_path, container):
    path = CONTAINERS[container](tmp_path, "moments", cube := latent(16, 16, 16))
    with pytest.raises(vg.DataError, match=r'\(16, 16, 16\).*channels="first"'):
        vg.open(path)[0]
    np.testing.assert_array_equal(vg.open(path, channels="first")[0]["moments"], cube.transpose(1, 2, 0))
    np.testing.assert_array_equal(vg.open(path, channels="last")[0]["moments"], cube)


@pytest.mark.parametrize(
    "shape", [(32, 32, 4), (32, 32, 8), (16, 16, 32), (64, 64, 32), (16, 16, 768), (48, 64, 8), (72, 56, 32)]
)
def test_the_latents_of_known_autoencoders(shape):
    for stored in (array := latent(*shape), array.transpose(2, 0, 1)):
        np.testing.assert_array_equal(vg.open({"latents": stored[None]})[0]["latents"], array)


def test_a_tiny_latent_does_not_show_its_order():
    with pytest.raises(vg.DataError, match="channels="):
        vg.open({"moments": latent(2, 4, 6, 8)})


def test_other_arrays_keep_their_axes():
    others = {"image_features": latent(1, 257, 64), "text_latents": latent(1, 77, 768), "data": latent(3, 30, 25)}
    view = vg.open({name: array[None] for name, array in (others | {"pixel_values": latent(3, 8, 12)}).items()})[0]
    assert {name: value.shape for name, value in view.items()} == {n: a.shape for n, a in others.items()} | {
        "pixel_values": (8, 12, 3)
    }


def test_the_option_settles_only_what_a_pictures_shape_leaves_open():
    view = vg.open({"image": PICTURE[None], "moments": latent(1, 8, 8, 8)}, channels="first")[0]
    np.testing.assert_array_equal(render(view)["image"], PICTURE)
    with pytest.raises(vg.DataError, match="channels="):
        vg.open({"image": np.zeros((5, 3, 8, 3), np.uint8)})
    with pytest.raises(ValueError, match="channels must be"):
        vg.open({"image": PICTURE[None]}, channels="middle")


def test_batches_and_conversions(tmp_path):
    moments = latent(6, 8, 16, 24)
    for source in (vg.open({"moments": moments}), vg.convert({"moments": moments}, tmp_path, workers=0)):
        (batch,) = take(vg.batches(vg.recipes.latents(source, train=False), 6, workers=0))
        np.testing.assert_array_equal(batch["moments"], moments.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("shape", [(32, 32, 32), (16, 32, 32), (8, 16, 24)])
def test_a_conversion_gives_what_was_written(tmp_path, shape):
    written = latent(*shape)
    once = vg.convert([vg.View(moments=written)], tmp_path / "once", workers=0)
    for source in (once, vg.convert(once, tmp_path / "twice", workers=0)):
        np.testing.assert_array_equal(source[0]["moments"], written, strict=True)


@pytest.mark.parametrize("shape", [(8, 32, 32), (8, 16, 24), (32, 64, 64)])
def test_moments_are_never_sampled_along_a_side(shape):
    first, rng = latent(*shape), np.random.default_rng(0)
    last, sample = first.transpose(1, 2, 0), vg.transforms.sample_moments
    with pytest.raises(ValueError, match="Pass channel_axis=-3, or channel_axis=2 "):
        vg.transforms.SampleMoments().random_map({"moments": first}, rng)
    with pytest.raises(ValueError, match="Pass channel_axis=-3, or channel_axis=3 "):
        jax.jit(sample)(first[None], jax.random.key(0))
    with pytest.raises(ValueError, match="Pass channel_axis=-1"):
        sample(last, rng, channel_axis=-3)
    means = first[: shape[0] // 2]
    np.testing.assert_array_equal(sample(first, 0.0, scale=1, channel_axis=-3), means)
    np.testing.assert_array_equal(sample(last, 0.0, scale=1), means.transpose(1, 2, 0))
    insisting = vg.transforms.SampleMoments(channel_axis=2).random_map({"moments": first}, rng)
    assert insisting["latent"].shape == (*shape[:2], shape[2] // 2)
