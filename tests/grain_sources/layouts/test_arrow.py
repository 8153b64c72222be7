"""The files in stored/huggingface were written by the library `datasets`."""

import json
import pickle
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import servers
import viewgrain as vg
from support import (
    ROOT,
    assert_same,
    encode,
    pillow_rgb,
    real,
    render,
    samples,
    take,
    texture,
    warnings_of,
    write_files,
)
from viewgrain.grain_sources.records import arrow_files, row_groups
from viewgrain.pipeline.loading import parallel, progress

STORED = ROOT / "tests/stored/huggingface"
PNGS = [encode(texture(20, 30, seed)) for seed in range(6)]


def write(path, columns, rows_a_group=2, features=None):
    table = pa.table(columns, metadata=features and {"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, rows_a_group)
    return path


@pytest.mark.parametrize("form", ["hub", "saved"])
def test_what_datasets_writes(form):
    source = vg.open(STORED / form, split=["train", "extra", "test"])
    assert (source.layout, source.class_names) == ("arrow", ("owl", "ant", "bee"))
    assert source.splits == {"train": [range(10)], "extra": [range(10, 13)], "test": [range(13, 15)]}
    assert source.labels.tolist() == [number % 3 for number in range(13)] + [-1, -1]
    for number, view in enumerate(pickle.loads(pickle.dumps(source))):
        pixels = np.random.default_rng(number).integers(0, 256, (6, 9, 3), np.uint8)
        assert view["image"].data.startswith(b"\x89PNG")
        expected = {
            "image": pixels,
            "annotation": pixels[..., 0] % 4,
            "caption": f"größe {number}",
            "grid": np.arange(6, dtype=np.float32).reshape(2, 3) + number,
            "objects/bbox": np.tile(np.float32([number, 1, 2, 3]), (number % 3, 1)),
        }
        assert_same([render(view)], [expected | ({"label": np.int32(number % 3)} if number < 13 else {})])


def test_both_forms_and_a_conversion_give_one_stream(tmp_path):
    sources = [vg.open(STORED / form, split="train") for form in ("hub", "saved")]
    sources.append(vg.convert(STORED / "hub", tmp_path / "converted", split="train", workers=0))
    first, *others = (vg.batches(vg.recipes.classification(source, 8), 4) for source in sources)
    for other in others:
        assert_same(take(other, 4), take(first, 4))
        assert iter(other).get_state() == iter(first).get_state()


def test_real_files():
    cats, frames = vg.open(real("hf_images/few_shot_cat")), vg.open(real("hf_images/pusht"), split="train")
    table = pq.read_table(next(real("hf_images/few_shot_cat").iterdir()))
    assert [view["image"].data for view in cats] == [cell["bytes"] for cell in table["image"].to_pylist()]
    rows = pa.ipc.open_stream(next(real("hf_images/pusht/train").glob("*.arrow"))).read_all().to_pylist()
    for sample, row in zip(samples(frames), rows, strict=True):
        np.testing.assert_array_equal(sample["image"], pillow_rgb(row["observation.image"]["bytes"]))
        assert (sample["action"].tolist(), sample["next.done"]) == (row["action"], row["next.done"])


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        (["x/default/0.0.0/ab/imagenet-1k-train.arrow", "x/default/0.0.0/ab/imagenet-1k-spare.arrow"], "spare train"),
        (
            ["train_clean-00000-of-00001-0a1b.parquet", "train_noisy-00000-of-00001-ff.parquet"],
            "train_clean train_noisy",
        ),
        (["default/partial-train/0000.parquet", "default/partial-test/0000.parquet"], "test train"),
        (["train/train-00000-of-00001.parquet", "test/test-00000-of-00001.parquet"], "test train"),
        (["data/train/a/0.parquet", "data/test/a/0.parquet"], "test train"),
        (["split=train/0a.parquet", "split=holdout/0a.parquet"], "holdout train"),
        (["data/art-00000-of-00001.parquet", "data/photo-00000-of-00001.parquet"], "art photo"),
        (["train_part1.parquet", "train0.parquet"], "train"),
        (["coco-train-test.arrow", "coco-train-train.arrow"], "test train"),
        (["train.parquet", "validation.parquet"], "train validation"),
        (["coco-00000-of-00002.parquet", "coco-00001-of-00002.parquet"], ""),
        (["a/part-0.snappy.parquet", "b/part-1.snappy.parquet"], ""),
    ],
)
def test_splits_come_from_names(tmp_path, caplog, names, splits):
    for name in names:
        write(tmp_path / name, {"jpg": PNGS})
    write_files(tmp_path, {"README.md": "A card", f"{names[0].rpartition('/')[0] or '.'}/cache-01.arrow": b"x"})
    assert not warnings_of(caplog, tmp_path)
    for source in (vg.open(tmp_path), vg.open([tmp_path / name for name in names])):
        assert (len(source), sorted(source.splits)) == (12, splits.split())


def test_configurations_missing_shards_and_unlike_tables(tmp_path, caplog):
    write(tmp_path / "hub/full/train-00000-of-00003.parquet", {"image": PNGS})
    write(tmp_path / "hub/cropped/train-00000-of-00001.parquet", {"image": PNGS[:2]})
    with pytest.raises(vg.DataError, match=r"several configurations: \['cropped', 'full'\]"):
        vg.open(tmp_path / "hub")
    assert len(vg.open(tmp_path / "hub", root="cropped")) == 2
    assert "Only 1 of the 3 files of 'train'" in warnings_of(caplog, tmp_path / "hub/full")[0]
    write(tmp_path / "hub/full/train-00001-of-00003.parquet", {"text": ["a"]})
    with pytest.raises(vg.DataError, match="different columns"):
        vg.open(tmp_path / "hub/full")


def test_a_table_beside_pictures_is_not_the_dataset(tmp_path):
    write(write_files(tmp_path, {"a.png": PNGS[0], "b.png": PNGS[1]}) / "train.parquet", {"id": [1, 2, 3]})
    assert (vg.open(tmp_path).layout, len(vg.open(tmp_path))) == ("pictures", 2)


def test_labels(tmp_path, caplog):
    write(tmp_path / "names/train.parquet", {"image": PNGS[:3], "class": ["owl", None, "bee"]})
    write(tmp_path / "names/val.parquet", {"image": PNGS[:2], "class": pa.array(["owl", "ant"]).dictionary_encode()})
    source = vg.open(tmp_path / "names")
    assert (source.class_names, source.labels.tolist()) == (("ant", "bee", "owl"), [2, -1, 1, 2, 0])
    assert [view.get("label", -1) for view in source] == [2, -1, 1, 2, 0]

    features = {name: {"_type": "ClassLabel", "names": ["a", "b"]} for name in ("fine_label", "coarse_label")}
    two = write(tmp_path / "two.parquet", {"img": PNGS[:2], "fine_label": [1, 2], "coarse_label": [1, 0]}, 2, features)
    assert "any of fine_label, coarse_label could be the label" in warnings_of(caplog, two)[0]
    assert vg.open(two, columns={"image": "img", "label": "coarse_label"}).labels.tolist() == [1, 0]
    with pytest.raises(vg.DataError, match="label 2 is not the number of a class"):
        vg.open(two, columns={"label": "fine_label"})[1]
    with pytest.raises(vg.DataError, match="no column 'fine'"):
        vg.open(two, columns={"label": "fine"})


@pytest.mark.parametrize("compression", ["uncompressed", "lz4"])
def test_arrows_file_format_with_categories(tmp_path, compression):
    table = pa.table({"image": PNGS, "label": pa.array(list("xyyxzx")).dictionary_encode(), "tags": [["a"], []] * 3})
    pyarrow.feather.write_feather(table, tmp_path / "all.feather", compression, chunksize=4)
    source = vg.open(tmp_path / "all.feather")
    assert [(v["image"].data, v["label"], v["tags"]) for v in source] == list(
        zip(PNGS, [0, 1, 1, 0, 2, 0], [["a"], []] * 3, strict=True)
    )
    assert (row_groups.cost(source) is None) == (compression == "uncompressed")


def test_raw_pixels_and_numbers_keep_their_types(tmp_path):
    pixels = texture(5, 7)
    image = pa.array([pixels.tolist()], pa.list_(pa.list_(pa.list_(pa.uint8()))))
    numbers = {name: np.ones(1, name) for name in ("float16", "float32", "float64", "uint8", "int64", "bool")}
    (view,) = vg.open(write(tmp_path / "a.parquet", {"image": image, **numbers}))
    assert isinstance(view["image"], vg.Image)
    assert_same([render(view)], [{"image": pixels} | {name: array[0] for name, array in numbers.items()}])


def test_a_row_without_its_picture_is_a_bad_record(tmp_path):
    cells = [{"bytes": PNGS[0], "path": "a.png"}, {"bytes": None, "path": "b.png"}, None]
    source = vg.open(write(tmp_path / "a.parquet", {"image": cells}))
    with pytest.raises(vg.DataError, match=r"a.parquet: image, row 1: it holds no picture, .*b.png"):
        source[1]
    (batch,) = vg.batches(vg.recipes.classification(source, 8, train=False), 3, on_error="replace")
    assert batch["valid"].tolist() == [True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hub/data/extra-00000-of-00001.parquet", "saved/extra/data-00000-of-00001.arrow"])
def test_damage_is_named(tmp_path, name):
    data, rng, refused = (STORED / name).read_bytes(), np.random.default_rng(0), 0
    for cut in (3, len(data) // 2, len(data) - 8):
        with pytest.raises(vg.DataError, match=r"truncated or damaged|it is n"):
            vg.open(write_files(tmp_path, {"cut": data[:cut]}) / "cut")
    for number, place in enumerate(rng.integers(0, len(data), 150).tolist()):
        write_files(tmp_path, {f"{number}": data[:place] + bytes([data[place] ^ 0x55]) + data[place + 1 :]})
        try:
            [view.verify() for view in vg.open(tmp_path / f"{number}")]
        except vg.DataError:
            refused += 1
    assert refused > 10


def test_a_pointer_and_a_missing_extra(tmp_path, monkeypatch):
    write_files(tmp_path, {"data/train-00000-of-00001.parquet": "version https://git-lfs.github.com/spec/v1\n"})
    with pytest.raises(vg.DataError, match="git lfs pull"):
        vg.open(tmp_path)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ImportError, match="extra `arrow`"):
        vg.open(STORED / "hub")


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "form"), [("http", "hub"), ("gs", "hub"), ("s3", "saved")])
def test_remote_files(root, web, cache, offline, scheme, form):
    shutil.copytree(STORED / form, root / "data")
    remote, local = servers.opened(web, scheme, "data", split="train"), vg.open(STORED / form, split="train")
    assert (remote.fingerprint, remote.labels.tolist()) == (local.fingerprint, local.labels.tolist())
    assert_same(*(take(vg.batches(vg.recipes.classification(each, 8), 4, workers=0), 3) for each in (remote, local)))


@pytest.fixture
def many_groups(tmp_path, monkeypatch):
    """64 row groups of 20 rows, with memory for about 12. It gives the source, and the groups as they are read."""
    values = np.random.default_rng(0).random((1280, 100))
    source = vg.open(write(tmp_path / "a.parquet", {"values": list(values), "unused": [b"x" * 99] * 1280}, 20))
    monkeypatch.setenv(row_groups.VARIABLE, str(12 * row_groups.cost(source).group_bytes))
    monkeypatch.setattr(progress, "_warned", set())
    reads, read = [], arrow_files.GroupedFile.read
    monkeypatch.setattr(arrow_files.GroupedFile, "read", lambda *given: reads.append(given[1:]) or read(*given))
    row_groups.cache.clear()
    return vg.stream(source, [vg.transforms.Select(["values", "index"]), vg.transforms.Render()]), reads


def test_a_global_shuffle_says_what_it_costs(many_groups, caplog):
    ds, reads = many_groups
    batches = vg.batches(ds, 16, epochs=1, threads=0)
    (message,) = caplog.messages
    assert all(words in message for words in ("about 16 times", "vg.shard_local", "vg.convert"))
    take(batches)
    assert len(reads) / 64 == pytest.approx(16, abs=1)


def test_row_groups_are_the_shards_of_the_shard_local_order(many_groups, caplog):
    ds, reads = many_groups
    seen = np.concatenate([batch["index"] for batch in vg.batches(vg.shard_local(ds, 16), 16, epochs=1, threads=0)])
    assert sorted(seen) == list(range(1280))
    assert (sorted(reads), caplog.messages) == ([(group, ("values",)) for group in range(64)], [])
    vg.batches(vg.shard_local(ds, 16, lanes=16), 16)
    assert "fewer lanes" in caplog.messages[0]


def test_few_workers_share_row_groups():
    assert parallel.choose(None, None, cores=64, rereads=True)[:2] == (8, 8)
    assert parallel.choose(None, None, cores=4, remote_rows=64, rereads=True).workers == 0
