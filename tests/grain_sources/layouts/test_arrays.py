import pickle

import jax.numpy as jnp
import numpy as np
import PIL.Image
import pytest

import servers
import viewgrain as vg
from support import assert_same, encode, samples, take, texture

IMAGES, LABELS = np.stack([texture(12, 20, seed) for seed in range(7)]), np.array([0, 2, 1, 1, 0, 2, 2])
EXPECTED = [{"image": image, "label": np.int32(label)} for image, label in zip(IMAGES, LABELS, strict=True)]


def saved(folder, **arrays):
    folder.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


FORMS = {
    "npz": lambda path: np.savez(path / "a", images=IMAGES, labels=LABELS[:, None], version=3) or path / "a.npz",
    "compressed": lambda path: np.savez_compressed(path / "a", IMAGES, LABELS.astype(">i2")) or path / "a.npz",
    "folder": lambda path: saved(path, x=np.asfortranarray(IMAGES), y=LABELS),
    "list": lambda path: sorted(saved(path, faces=IMAGES.transpose(0, 3, 1, 2), who=LABELS).iterdir()),
    "dict": lambda path: {"image": IMAGES, "label": LABELS},
    "dict of lists": lambda path: {"img": list(map(encode, IMAGES)), "label": LABELS.tolist()},
    "dict of Pillow": lambda path: {
        "image": list(map(PIL.Image.fromarray, IMAGES)),
        "label": ["abc"[n] for n in LABELS],
    },
    "dict of others": lambda path: {"image": list(IMAGES), "label": jnp.asarray(LABELS)},
}


@pytest.mark.parametrize("form", FORMS)
def test_pictures_and_labels(tmp_path, caplog, form):
    source = vg.open(FORMS[form](tmp_path))
    assert (source.layout, source.labels.tolist(), caplog.messages) == ("arrays", LABELS.tolist(), [])
    assert_same(samples(pickle.loads(pickle.dumps(source))), EXPECTED)


def test_splits_as_keras_has_them_and_as_files(tmp_path):
    grey = IMAGES[..., 0]
    np.savez(tmp_path / "mnist", x_train=grey[:5], y_train=LABELS[:5], x_test=grey[5:], y_test=LABELS[5:])
    (tmp_path / "parts").mkdir()
    np.savez(tmp_path / "parts/train", data=grey[:5], labels=LABELS[:5])
    np.savez(tmp_path / "parts/test", data=grey[5:], labels=LABELS[5:])
    for name in ("mnist.npz", "parts"):
        source = vg.open(tmp_path / name, split="test")
        assert source.labels.tolist() == [2, 2]
        np.testing.assert_array_equal(samples(source)[1]["image"], grey[6, ..., None].repeat(3, -1))


def test_any_name_beside_train_is_a_split_and_a_pickle_can_be_left_out(tmp_path):
    np.savez(tmp_path / "a", x_train=IMAGES[:2], y_train=LABELS[:2], x_extra=IMAGES[2:], y_extra=LABELS[2:])
    named = vg.open({"train_labels": ["owl", "ant"], "test_labels": np.array(["bee"])})
    assert (named.class_names, named.labels.tolist()) == (("ant", "bee", "owl"), [2, 0, 1])
    assert vg.open(tmp_path / "a.npz").splits == {"train": [range(2)], "extra": [range(2, 7)]}
    np.savez(tmp_path / "b", imgs=IMAGES, metadata=np.array({}), notes=np.array([{}] * 7))
    assert len(vg.open(tmp_path / "b.npz", columns={"image": "imgs"})) == 7


def test_the_parts_of_one_column_and_a_remote_file(root, web, cache):
    values = np.arange(24, dtype=np.float16).reshape(6, 4)
    saved(root, latents_2=values[:4], latents_10=values[4:])
    np.testing.assert_array_equal([view["latents"] for view in vg.open(root / "*.npy")], values, strict=True)
    np.savez(root / "all", moments=values, captions=list("abcdef"))
    view = servers.opened(web, "http", "all.npz")[5]
    assert (view["moments"].tolist(), view["captions"], type(view["captions"])) == ([20, 21, 22, 23], "f", str)


def test_a_dict_goes_straight_into_a_recipe_and_a_conversion(tmp_path):
    columns = {"image": IMAGES, "label": LABELS}
    converted = vg.convert(columns, tmp_path / "out", class_names=["a", "b", "c"], split="train", workers=0)
    assert (converted.class_names, converted.splits) == (("a", "b", "c"), {"train": [range(7)]})
    assert_same(*(take(vg.batches(vg.recipes.classification(each, 8), 4), 3) for each in (columns, converted)))
    assert vg.open(columns, split="[-2:]", xflip=True).labels.tolist() == [2] * 4
    assert IMAGES.flags.writeable


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: saved(path, **{f"{n:03d}": IMAGES[n] for n in range(3)}), "layout='webdataset' reads it"),
        (lambda path: saved(path, cat=IMAGES, dog=IMAGES), "no known layout"),
        (lambda path: saved(path, a=IMAGES[0]) / "a.npy", "one picture"),
        (lambda path: saved(path, images=IMAGES, ages=np.ones(6)), "differ in length"),
        (lambda path: saved(path, x_0=IMAGES, x_1=IMAGES, y_0=LABELS, y_1=LABELS) / "*.npy", "each in parts"),
        (lambda path: saved(path, a=np.array([{}], object)) / "a.npy", "pickled objects"),
        (lambda path: np.savez(path / "train-x", IMAGES) or np.savez(path / "train-y", LABELS) or path, "in common"),
        (lambda path: {"image": IMAGES, "age": [1, 2]}, "differ in length"),
    ],
)
def test_what_is_no_table(tmp_path, make, message):
    with pytest.raises(vg.DataError, match=message):
        vg.open(make(tmp_path))


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_cut_file(tmp_path, name):
    (np.save if name == "a.npy" else np.savez)(tmp_path / name, IMAGES)
    data = (tmp_path / name).read_bytes()
    for length in (9, 40, len(data) - 100):
        (tmp_path / name).write_bytes(data[:length])
        with pytest.raises(vg.DataError, match="truncated or damaged"):
            vg.open(tmp_path / name)
