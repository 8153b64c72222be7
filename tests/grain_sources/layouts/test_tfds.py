"""Against tensorflow-datasets itself, in both directions."""

import contextlib
import pickle
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from object_data import frames
from tensorflow_datasets.core.utils import gcs_utils
from tensorflow_datasets.proto import tf_example_pb2

import viewgrain as vg
from examples import LABELLED, LABELS, PIXELS, PNGS, splits, write_array_record
from support import assert_same, every_kind_of_field, real, render, samples, write_files
from viewgrain.grain_sources.records import tf_example

gcs_utils._is_gcs_disabled = True


@pytest.fixture
def prepared(tmp_path):
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(),
            "label": tfds.features.ClassLabel(names=[f"n{i}" for i in range(1000)]),
            "extra": {"grid": tfds.features.Tensor(shape=(2, 2), dtype=np.float32), "name": tfds.features.Text()},
        }
    )
    folder = tmp_path / "toy/1.0.0"
    folder.mkdir(parents=True)
    records = [
        features.serialize_example(
            {"image": PNGS[i], "label": LABELS[i], "extra": {"grid": np.eye(2, dtype="f4") * i, "name": "x"}}
        )
        for i in range(12)
    ]
    for name, rows in (
        ("train-00000-of-00002", slice(5)),
        ("train-00001-of-00002", slice(5, 9)),
        ("val-00000-of-00001", slice(9, 12)),
    ):
        write_array_record(folder / f"toy-{name.replace('-', '.array_record-', 1)}", records[rows])
    infos = [
        tfds.core.SplitInfo(name=n, shard_lengths=lengths, num_bytes=0)
        for n, lengths in (("train", [5, 4]), ("val", [3]))
    ]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=infos, check_data=False)
    return folder


def main_fields(source):
    return [vg.transforms.Render(["image", "label"]).map(view) for view in source]


@pytest.mark.slow
def test_a_prepared_folder(prepared, tmp_path_factory, caplog):
    source = pickle.loads(pickle.dumps(vg.open(prepared.parent.parent)))
    assert "directly" not in caplog.text
    assert_same(main_fields(source), LABELLED)
    assert (source.layout, source.class_names[999], source.labels.tolist()) == ("tfds", "n999", LABELS)
    assert source[3]["image"].data == PNGS[3]
    assert source[3]["extra/grid"].tolist() == [[3, 0], [0, 3]]
    assert_same(main_fields(vg.open(prepared, split="val")), LABELLED[9:])
    assert_same(samples(vg.convert(source, tmp_path_factory.mktemp("out"), "tfds")), samples(source))


def test_one_shard_or_wrong_metadata_is_read_directly_without_tfds(prepared, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(ImportError, match="extra `tfds`"):
        vg.open(prepared)
    assert_same(main_fields(vg.open(prepared / "toy-val.array_record-00000-of-00001")), LABELLED[9:])
    (prepared / "toy-train.array_record-00000-of-00002").unlink()
    assert_same(main_fields(vg.open(prepared)), LABELLED[5:])
    assert "train has 4 records in 1 shards, not 9 in 2" in caplog.text


def test_tfds_reads_our_pictures_labels_and_splits(tmp_path):
    files, expected = splits()
    vg.convert(write_files(tmp_path / "data", files), tmp_path / "out", "tfds", shard_size=4, workers=0)
    builder = tfds.builder_from_directory(tmp_path / "out")
    assert builder.info.features["label"].names == ["a", "b", "c"]
    for split, rows in (("train", expected[:9]), ("val", expected[9:]), ("train[2:6]", expected[2:6])):
        assert_same([row | {"label": np.int32(row["label"])} for row in builder.as_data_source(split=split)], rows)


def test_tfds_reads_every_kind_of_field_and_so_do_we(tmp_path):
    views = every_kind_of_field()
    assert_same(samples(vg.convert(views, tmp_path, "tfds")), samples(views))
    row, view = tfds.builder_from_directory(tmp_path).as_data_source(split="train")[2], views[2]
    expected = {name: view[name] for name in ("label", "halves", "count")} | {
        "pixels": view["pixels"].data,
        "image": render(view)["image"],
        "mask": view["mask"].data,
        "depth": np.rint(render(view)["depth"] * 1000),
        "camera_K": view["camera"].K,
        "boxes": view["boxes"].xyxy,
        "caption": "naïve".encode(),
    }
    for name, value in expected.items():
        np.testing.assert_array_equal(row[name], value, name)


def test_a_field_that_tfds_cannot_hold_is_refused(tmp_path):
    with pytest.raises(vg.DataError, match="several axes"):
        vg.convert([{"x": np.zeros((1, 2))}, {"x": np.zeros((2, 3))}], tmp_path, "tfds")


def test_replacing_a_tfds_dataset_removes_its_metadata(tmp_path, pictures):
    vg.convert(pictures, tmp_path, "tfds")
    vg.convert(pictures, tmp_path, "lmdb", overwrite=True)
    assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".lmdb", ".npy", ".npy", ".npy"]


def imagenet_example():
    example = tf_example_pb2.Example()
    example.features.feature["image/encoded"].bytes_list.value.append(PNGS[0])
    example.features.feature["image/class/label"].int64_list.value.append(999)
    example.features.feature["box"].float_list.value.extend([0.5, 1.0])
    return example.SerializeToString()


def test_examples_with_no_metadata(tmp_path):
    source = vg.open(write_array_record(tmp_path / "x", [imagenet_example()]))
    assert_same(samples(source), [{"image": PIXELS[0], "label": np.int32(999), "box": np.float32([0.5, 1])}])


def test_a_damaged_example_parses_or_is_a_data_error():
    data, rng, parsed = imagenet_example(), np.random.default_rng(0), 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[rng.integers(-60, 60)] = rng.integers(256)
        with contextlib.suppress(vg.DataError):
            parsed += all(isinstance(key, str) for key in tf_example.parse(bytes(damaged), "x"))
    assert 0 < parsed < 1000


def test_the_real_c4_and_digits_equal_the_libraries_own_readers():
    from array_record.python.array_record_module import ArrayRecordReader

    shard = min(real("tfds_c4").rglob("*.array_record-*"))
    example = tf_example_pb2.Example.FromString(ArrayRecordReader(str(shard)).read([7])[0])
    assert dict(vg.open(real("tfds_c4"))[7]) == {k: f.bytes_list.value[0] for k, f in example.features.feature.items()}
    assert [view["data"] for view in vg.open(real("grain_testdata"))] == [b"%d" % i for i in range(10)]


def test_the_real_c4_converts(tmp_path):
    assert list(map(dict, vg.convert(real("tfds_c4"), tmp_path))) == list(map(dict, vg.open(real("tfds_c4"))))


def test_a_tfrecord_folder_of_episodes(tmp_path):
    step = {"action": tfds.features.Tensor(shape=(2,), dtype=np.float32), "seen": {"rgb": tfds.features.Image()}}
    features = tfds.features.FeaturesDict({"image": tfds.features.Image(), "steps": tfds.features.Dataset(step)})
    episodes = [[{"action": np.float32([n, t]), "seen": {"rgb": PNGS[t]}} for t in range(n)] for n in (1, 3)]
    records = [features.serialize_example({"image": PNGS[5], "steps": steps}) for steps in episodes]
    folder = write_files(tmp_path / "toy/1.0.0", {"toy-train.tfrecord-00000-of-00001": frames(records)})
    infos = [tfds.core.SplitInfo(name="train", shard_lengths=[2], num_bytes=0)]
    tfds.folder_dataset.write_metadata(data_dir=folder, features=features, split_infos=infos, check_data=False)
    for source in (vg.open(folder, split="train"), vg.convert(folder, tmp_path / "out")):
        assert [view["steps/action"].tolist() for view in source] == [[[1, 0]], [[3, 0], [3, 1], [3, 2]]]
        assert [view["steps/seen/rgb"] for view in source] == [PNGS[:1], PNGS[:3]]
        assert source[1]["image"].data == PNGS[5]
        with pytest.raises(ValueError, match="steps/seen/rgb"):
            vg.transforms.Flip().map(source[1])
    clips = render(vg.open(folder, clips=True)[1], vg.transforms.Flip())
    np.testing.assert_array_equal(clips["steps/seen/rgb"], np.stack(PIXELS[:3])[:, :, ::-1])
    two = render(vg.open(folder, clips=True)[1], vg.transforms.SampleClip(2, step=2, fields=()))
    assert (len(two["steps/seen/rgb"]), two["steps/action"].tolist()) == (2, [[3, 0], [3, 2]])
