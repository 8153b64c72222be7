"""Every option of `vg.open`, with every layout, with the others, and with conversion."""

import itertools
import pickle
import random

import numpy as np
import object_data
import pytest

import viewgrain as vg
from examples import IN_ANY_STORE, IN_ONE_CONTAINER, PIXELS, PNGS, write_zip
from support import assert_same, render, write_files
from viewgrain import transforms as T

OPTIONS = {
    "root": "",
    "split": "train",
    "ttv": (2, 1, 1),
    "poses": "camera_from_world",
    "axes": "opengl",
    "depth_kind": "ray",
    "depth_scale": 2,
    "min_depth": 0.5,
    "max_depth": 1.2,
    "scenes": 1,
    "view_step": 5,
    "spaced_views": 2,
    "first": 3,
    "max_size": 3,
    "xflip": True,
    "cache": "decoded",
    "columns": {"image": "images"},
    "objects": [1],
}
STEM = "tetrominoes_train"


def dataset(name, request, path):
    if name in IN_ANY_STORE:
        return write_files(path, IN_ANY_STORE[name][1]), IN_ANY_STORE[name][3]
    if name in IN_ONE_CONTAINER:
        return IN_ONE_CONTAINER[name][1](path), {}
    if name == "object records":
        return object_data.write_records(path / f"{STEM}.tfrecords", STEM, object_data.scenes(STEM, 4), "plain"), {}
    if name == "object port":
        return object_data.write_port_file(path / f"{STEM}.hdf5", object_data.scenes(STEM, 4)), {}
    if name.startswith("converted"):
        vg.convert(request.getfixturevalue(name.split()[1]), path, first=6, workers=0)
        return path, {}
    return request.getfixturevalue(name), {}


def some(source):
    views = (source[index] for index in sorted({0, len(source) // 2, len(source) - 1}))
    return [render(view, T.Select([name for name in view if name not in ("mesh", "inst_id")])) for view in views]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("splits", "StyleGAN vectors", "numbered", "WebDataset", "latent LMDB", "key families", "SURF raw HDF5"),
        *("ArrayRecord of pictures", "object records", "object port", "scenes", "poses"),
        *("converted pictures", "converted scenes", "converted poses"),
    ],
)
def test_an_option_works_and_converts_or_is_refused_by_name(request, tmp_path, name):
    path, own = dataset(name, request, tmp_path / "data")
    worked = []
    for option, value in OPTIONS.items():
        options = own | {option: value} | ({"split": "train"} if option == "ttv" and "object" in name else {})
        try:
            source = vg.open(path, **options)
        except (ValueError, vg.DataError) as error:
            refusal = str(error)
        else:
            refusal = option
            worked.append(option)
            limit = min(len(source), 3) if option != "xflip" else None
            converted = vg.convert(path, tmp_path / option, workers=0, limit=limit, **options)
            assert_same(some(converted), some(list(itertools.islice(pickle.loads(pickle.dumps(source)), limit))))
        assert option in refusal
    assert {"first", "max_size", "cache"} <= set(worked)


def test_any_chain_of_selections_equals_the_same_on_a_list(tmp_path):
    """Two parts number their classes differently, so labels move too."""
    classes = {"train": "ac", "val": "bc"}
    for part, (split, names) in enumerate(classes.items()):
        files = {f"{names[i // 3]}/{i}.png": PNGS[6 * part + i] for i in range(6)}
        write_zip(tmp_path / f"{split}.zip", files)
    labels = [0] * 3 + [2] * 3 + [1] * 3 + [2] * 3
    everything = [(PIXELS[i], labels[i], "train" if i < 6 else "val") for i in range(12)]
    rng = random.Random(0)
    for number in range(40):
        split = rng.choice([None, ["val"], ["val", "train"]])
        first, most, xflip = rng.choice([None, 1, 5, 9]), rng.choice([None, 2, 4]), rng.random() < 0.5
        expected = [row for name in split or classes for row in everything if row[2] == name][:first]
        if most and most < len(expected):
            expected = [expected[i] for i in sorted(np.random.RandomState(0).permutation(len(expected))[:most])]
        expected += [(pixels[:, ::-1], *rest) for pixels, *rest in expected] * xflip
        source = vg.open(tmp_path / "*.zip", split=split, first=first, max_size=most, xflip=xflip)
        if number % 4 == 0:
            expected = expected[: max(1, len(expected) - 1)]
            source = vg.convert(source, tmp_path / str(number), limit=len(expected), workers=0)
        assert_same([render(view) for view in source], [{"image": p, "label": np.int32(n)} for p, n, _ in expected])
        assert source.labels.tolist() == [row[1] for row in expected]
        where = {index: name for name, spans in source.splits.items() for span in spans for index in span}
        assert where == dict(enumerate(row[2] for row in expected))


def test_a_mirrored_source_gives_fields_that_are_no_pictures(tmp_path):
    records = object_data.scenes(STEM, 2)
    source = vg.open(object_data.write_port_file(tmp_path / f"{STEM}.hdf5", records), xflip=True)
    np.testing.assert_array_equal(vg.stream(source, [T.Select("x")], train=False)[3]["x"], records[1]["x"])


def test_a_number_of_scenes_may_be_a_numpy_integer(scenes):
    assert vg.open(scenes, scenes=np.int64(2)).groups.tolist() == [0] * 12 + [1] * 12


def test_a_mistyped_option_gets_a_suggestion(pictures):
    with pytest.raises(ValueError, match=r"\['x_flip'\] do not fit class_folders.* Did you mean xflip=\?$"):
        vg.open(pictures, x_flip=True)
    with pytest.raises(ValueError, match=r"Its own are: none\.$"):
        vg.open(pictures, colour=True)
