"""Held-out data that only names mark stays held out, and classes with such names stay classes."""

import io

import numpy as np
import pytest

import viewgrain as vg
from examples import write_zip
from support import encode, texture, warnings_of, write_files
from viewgrain.core.splits import roles

MASK = np.pad(np.full((8, 16), 255, np.uint8), 8)


def files(*patterns, first=1):
    """Five files for each pattern. Those that start with `!` are masks."""
    return {
        pattern.lstrip("!").format(number): encode(
            MASK if pattern[0] == "!" else texture(24, 32, number), "JPEG" if pattern.endswith("jpg") else "PNG"
        )
        for pattern in patterns
        for number in range(first, first + 5)
    }


def trained_on(source):
    is_training = roles(source)
    return {source.name(index) for index in range(len(source)) if is_training is None or is_training[index]}


@pytest.mark.parametrize(
    ("training", "held_out", "classes"),
    [
        (["our485/low/{}.png", "our485/high/{}.png"], ["eval15/low/{}.png", "eval15/high/{}.png"], ("high", "low")),
        (["our/images/{}.jpg", "!our/masks/{}.png"], ["eval15/images/{}.jpg", "!eval15/masks/{}.png"], ()),
        (["DIS-TR/im/{}.jpg", "!DIS-TR/gt/{}.png"], ["DIS-VD/im/{}.jpg", "!DIS-VD/gt/{}.png"], ()),
        (
            ["DUTS-TR/DUTS-TR-Image/{}.jpg", "!DUTS-TR/DUTS-TR-Mask/{}.png"],
            ["DUTS-TE/DUTS-TE-Image/{}.jpg", "!DUTS-TE/DUTS-TE-Mask/{}.png"],
            (),
        ),
        (["trn/a/{}.jpg", "trn/b/{}.jpg"], ["tst/a/{}.jpg", "tst/b/{}.jpg"], ("a", "b")),
        (["images_background/a/{}.png", "images_background/b/{}.png"], ["images_evaluation/c/{}.png"], None),
        (["train_{}.jpg"], ["test_{}.jpg"], ()),
        (["train_{}.png", "!train_{}_anno.png"], ["testA_{}.png", "!testA_{}_anno.png"], ()),
        (
            ["bus/train_{}.jpg", "train/train_{}.jpg", "car/train_{}.jpg"],
            ["train/test_{}.jpg"],
            ("bus", "car", "train"),
        ),
        (["A/train_data/test_{}.jpg", "B/train_data/test_{}.jpg"], ["A/test_data/train_{}.jpg"], None),
        (
            ["TrainDataset/image/{}.png", "!TrainDataset/masks/{}.png"],
            [
                f"{start}TestDataset/{s}/{kind}/{s}{{}}.png"
                for s in "KE"
                for start, kind in (("", "images"), ("!", "masks"))
            ],
            (),
        ),
    ],
)
def test_names_hold_records_out(tmp_path, training, held_out, classes):
    root = write_files(tmp_path / "data", files(*training) | files(*held_out, first=20))
    for source in (vg.open(root), vg.open(root)):  # The second is from the cache.
        photos = [sum(pattern[0] != "!" for pattern in each) for each in (training, held_out)]
        assert (len(source), len(trained_on(source))) == (5 * sum(photos), 5 * photos[0])
        assert all(int("".join(filter(str.isdigit, name.rpartition("/")[2]))) < 20 for name in trained_on(source))
        assert classes in (None, source.class_names)


@pytest.mark.parametrize(
    "patterns",
    [
        ["train/train_{}.jpg", "test_tube/test_tube_{}.jpg", "bus/bus_{}.jpg", "car/car_{}.jpg"],
        ["ta/a{}.jpg", "te/b{}.jpg"],
        ["tr/a{}.jpg", "te/b{}.jpg", "fr/c{}.jpg"],
        ["COCO_train2014_{}.jpg"],
    ],
)
def test_other_names_give_no_splits(tmp_path, patterns):
    source = vg.open(write_files(tmp_path / "data", files(*patterns)))
    assert (len(source), source.splits) == (5 * len(patterns), {})


def test_folders_and_lists_overrule_the_names_of_files(tmp_path):
    mixed = files("train_{}.jpg", "test_{}.jpg")
    root = write_files(
        tmp_path / "data", {f"{split}/{name}": mixed[name] for split in ("train", "val") for name in mixed}
    )
    assert trained_on(vg.open(root)) == {f"train/{name}" for name in mixed}
    assert vg.open(root / "val").splits == vg.open(root, root="val").splits == {}
    assert list(vg.open(write_files(tmp_path / "train_and_test", mixed)).splits) == ["test", "train"]
    names = sorted(mixed)
    lists = {"train.txt": "\n".join(names[:7]).encode(), "val.txt": "\n".join(names[7:]).encode()}
    assert trained_on(vg.open(write_files(tmp_path / "listed", mixed | lists))) == set(names[:7])


def test_nnu_nets_dataset_json_is_not_stylegans(tmp_path):
    tree = files("imagesTr/a_{:03d}_0000.png", "!labelsTr/a_{:03d}.png")
    tree |= files("imagesTs/a_{:03d}_0000.png", "!labelsTs/a_{:03d}.png", first=20)
    source = vg.open(write_files(tmp_path / "data", tree | {"dataset.json": b'{"labels": {"background": 0, "a": 1}}'}))
    assert (source.layout, source.splits) == ("pairs", {"train": [range(5)], "test": [range(5, 10)]})
    assert sorted(source[0]) == ["image", "mask"]


def test_a_class_named_as_a_held_out_split_is_pointed_out(tmp_path, caplog):
    root = write_files(tmp_path / "data", files("cats/a{}.jpg", "dogs/b{}.jpg", "test/c{}.jpg"))
    assert "'test' may be a split" in str(warnings_of(caplog, root))


def test_an_archive_without_records_beside_splits_is_accounted_for(tmp_path):
    (root := tmp_path / "data").mkdir()
    write_zip(root / "train.zip", files("a/a{}.jpg", "b/b{}.jpg"))
    write_zip(root / "test.zip", files("a/c{}.jpg", "b/d{}.jpg"))
    write_zip(root / "meta.zip", {"boxes.json": b"{}"})
    source = vg.open(root)
    assert (len(source), len(trained_on(source)), source.class_names) == (20, 10, ("a", "b"))
    assert [each["example"] for each in source.catalog.account["unexplained"]] == ["boxes.json"]


def test_a_few_sample_files_named_for_splits_are_records(tmp_path):
    def sample(number):
        np.savez(file := io.BytesIO(), image=texture(24, 32, number), label=number)
        return file.getvalue()

    tree = {f"{split}_{number}.npz": sample(number) for split in ("train", "val") for number in range(3)}
    source = vg.open(write_files(tmp_path / "data", tree))
    assert (source.layout, source.splits) == ("record_files", {"train": [range(3)], "val": [range(3, 6)]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lists_of_videos_hold_their_frames_out(tmp_path, encoding):
    videos = "bear", "bus", "train"
    tree = files(*(f"JPEGImages/480p/{v}/{{:05d}}.jpg" for v in videos))
    tree |= files(*(f"!Annotations/480p/{v}/{{:05d}}.png" for v in videos))
    lists = {"train": "bear\r\ntrain\r\n", "val": "bus\r\n"}
    tree |= {f"ImageSets/2017/{split}.txt": text.encode(encoding) for split, text in lists.items()}
    source = vg.open(write_files(tmp_path / "DAVIS", tree))
    assert (source.layout, sorted(source[0])) == ("pairs", ["image", "mask"])
    assert source.splits == {"train": [range(5), range(10, 15)], "val": [range(5, 10)]}


def test_vocs_main_lists_hold_photos_out(tmp_path):
    lists = {"train": "2008_1\n2008_4\n", "val": "2008_2\n", "test": "2008_3\n2008_9\n", "cat_val": "2008_5  1\n"}
    tree = files("JPEGImages/2008_{}.jpg") | {f"ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    source = vg.open(root := write_files(tmp_path / "VOC2012", tree))
    assert (source.layout, len(source), trained_on(source)) == ("voc", 5, {"2008_1.jpg", "2008_4.jpg"})
    assert [each.name(0) for each in (vg.open(root, split="test"), vg.open(root, image_set="cat_val"))] == [
        "2008_3.jpg",
        "2008_5.jpg",
    ]
