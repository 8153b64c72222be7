"""A source that is open keeps reading while its dataset grows."""

import json
import pickle

import numpy as np
import pytest

import servers
import viewgrain as vg
from support import FORMATS, assert_same, read_files, samples


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path, monkeypatch):
    """The destination, its options, and the folder that holds its files."""
    if request.param == "disk":
        yield tmp_path / "out", {}, tmp_path / "out"
        return
    for name, value in servers.OFFLINE.items():
        monkeypatch.setenv(name, value)
    with servers.serving(tmp_path) as web:
        yield "s3://bucket/out", {"storage_options": servers.s3_options(web.url)}, tmp_path / "out"


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*-*")}


@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_no_file_is_removed_or_rewritten(pictures, place, format):
    destination, options, folder = place
    expected, before, workers = vg.open(pictures), {}, []
    for limit, shard_size in ((7, 5), (12, 3), (None, 8)):
        source = vg.convert(pictures, destination, format, limit=limit, shard_size=shard_size, workers=0, **options)
        workers.append(pickle.dumps(source))  # As sent to a worker, which has opened no file yet.
        assert before.items() <= (before := stamps(folder)).items()
    for source, length in zip(map(pickle.loads, workers), (7, 12, 23), strict=True):
        assert_same(samples(source), samples(expected[:length]))
        np.testing.assert_array_equal(source.labels, expected.labels[:length])
    shards = json.loads((folder / "manifest.json").read_text())["shards"]
    assert [shard["records"] for shard in shards] == [5, 2, 3, 2, 8, 3]
    assert len(list(folder.glob("shard-*"))) == (0 if format == "tfds" else 6)

    vg.convert(pictures, destination, format, overwrite=True, workers=0, **options)
    vg.convert(pictures, fresh := folder.with_name("fresh"), format, workers=0)
    assert read_files(folder) == read_files(fresh)


def test_tables_stay(poses, place):
    destination, options, folder = place
    source = vg.open(poses, split="train")
    pickled, before = pickle.dumps(vg.convert(source, destination, limit=2, workers=0, **options)), stamps(folder)
    assert len(vg.convert(source, destination, workers=0, **options)) == len(source)
    assert before.items() < stamps(folder).items()
    assert_same(*(list(vg.recipes.pose(each, train=False)) for each in (pickle.loads(pickled), source[:2])))


def test_an_overwrite_reuses_no_shard_of_other_input(tmp_path):
    records = [{"value": np.int32(number)} for number in range(40)]
    with pytest.raises(TypeError, match="cannot be stored"):
        vg.convert([*records[:30], {"value": object()}], tmp_path / "out", shard_size=4, workers=0)
    assert len(list(tmp_path.glob("out/.unfinished/shard-*.json"))) == 7
    records[13] = {"value": np.int32(-1)}
    for name in ("out", "fresh"):
        vg.convert(records, tmp_path / name, shard_size=4, workers=0, overwrite=True)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh")


def test_a_dataset_with_other_classes_or_splits_is_not_taken_as_done(pictures, tmp_path):
    source = vg.open(pictures)
    vg.convert(source, tmp_path, limit=5, split="train", workers=0)
    assert len(vg.convert(source, tmp_path, limit=3, split="train", workers=0)) == 5
    for options in ({"split": "val"}, {"split": "train", "class_names": "xyz"}):
        with pytest.raises(vg.DataError, match="other classes or splits"):
            vg.convert(source, tmp_path, limit=5, workers=0, **options)


def test_tfds_does_not_call_a_record_without_a_split_train(pictures, tmp_path):
    source = vg.open(pictures).amended(splits={"train": [range(10)], "val": [range(10, 15)]})
    vg.convert(source, tmp_path, "tfds", workers=0)
    splits = json.loads((tmp_path / "dataset_info.json").read_text())["splits"]
    assert {each["name"]: each["shardLengths"] for each in splits} == {"train": ["10"], "val": ["5"], "other": ["8"]}
