"""The coco layout on generated files, with pycocotools as the oracle."""

import json
import pickle
import time
import zipfile

import numpy as np
import PIL.Image
import PIL.ImageOps
import pycocotools.coco
import pycocotools.mask
import pytest

import viewgrain as vg
from examples import write_tar, write_zip
from support import encode, texture, write_files
from viewgrain.core.splits import roles
from viewgrain.grain_sources.files import index_cache
from viewgrain.grain_sources.layouts.instances import coco_index, coco_json

H, W = 30, 44
PIXELS = [texture(H, W, seed) for seed in range(4)]
PNGS = list(map(encode, PIXELS))
PETS = {1: "person", 3: "dog", 90: "cat"}
SIDES = ["nose", "left_eye", "right_eye"]
BLOB = np.zeros((H, W), np.uint8, order="F")
BLOB[4:20, 9:31], BLOB[8:12, 15:22] = 1, 0


def box(picture=0, category=1, **more):
    return {"image_id": picture, "category_id": category, "bbox": [2, 3, 10, 20], "area": 1} | more


def coco(names=("a.png",), annotations=None, categories=PETS, size=(H, W), **entries):
    """Pictures have the ids 0, 1 and so on, and by default one box each."""
    images = [{"id": i, "file_name": name, "height": size[0], "width": size[1]} for i, name in enumerate(names)]
    annotations = [box(i) for i in range(len(names))] if annotations is None else annotations
    listed = [{"id": number, "name": name, "keypoints": SIDES} for number, name in categories.items()]
    content = {
        "images": images,
        "annotations": [{"id": i} | x for i, x in enumerate(annotations)],
        "categories": listed,
    }
    return json.dumps({key: value for key, value in (content | entries).items() if value is not None})


def bare(names):
    return json.dumps({key: value for key, value in json.loads(coco(names)).items() if key != "annotations"})


def download():
    text = pycocotools.mask.encode(BLOB)
    runs = {"size": [H, W], "counts": [65, 10, H * W - 75]}
    people = [box(1, id=2**40, segmentation=[[2, 3, 12, 3, 12, 23, 2, 23], [20, 5, 40, 5, 40, 25, 20, 25]])]
    others = [
        box(1, 90, id=7, bbox=[9, 4, 22.5, 16], segmentation=text | {"counts": text["counts"].decode()}),
        box(0, 3, id=8, segmentation=runs, iscrowd=1),
    ]
    captions = [{"image_id": 1, "caption": text} for text in (" A cat. \n", "Two")]
    files = {"train2017/b.png": PNGS[0], "train2017/a.png": PNGS[1], "train2017/c.png": PNGS[2]}
    names, posed = ["b.png", "a.png", "c.png"], [people[0] | {"keypoints": [5, 6, 2, 7, 4, 1, 9, 9, 0]}]
    return files | {
        "annotations/instances_train2017.json": coco(names, others + people),
        "annotations/person_keypoints_train2017.json": coco(names, posed, {1: "person"}),
        "annotations/captions_train2017.json": coco(names, captions),
        "val2017/a.png": PNGS[3],
        "annotations/instances_val2017.json": coco(["a.png"], [people[0] | {"image_id": 0}]),
        "annotations/person_keypoints_val2017.json": coco(["a.png"], [posed[0] | {"image_id": 0}], {1: "person"}),
        "annotations/captions_val2017.json": coco(["a.png"], [{"image_id": 0, "caption": "x"}]),
    }


def panoptic():
    ids = np.zeros((H, W), np.int32)
    ids[2:9, 3:40], ids[12:, :7], ids[20:, 30:] = 70000, 5, 9
    colours = np.stack([ids % 256, ids // 256 % 256, ids // 65536], -1).astype(np.uint8)
    segments = [box(0, 90, id=70000, bbox=[3, 2, 37, 7]), box(0, 3, id=5, bbox=[0, 12, 7, 18])]
    categories = [{"id": 90, "name": "sky", "isthing": 0}, {"id": 3, "name": "dog", "isthing": 1}]
    content = json.loads(coco(annotations=[{"image_id": 0, "file_name": "a.png", "segments_info": segments}]))
    files = {"annotations/panoptic_val.json": json.dumps(content | {"categories": categories})}
    return ids, files | {"annotations/panoptic_val/a.png": encode(colours), "val/a.png": PNGS[0]}


def opened(tmp_path, files, **options):
    return vg.open(write_files(tmp_path / "data", files), **options)


def names(source):
    return [source.name(index) for index in range(len(source))]


def classes(source):
    return [[source.class_names[label] for label in view["instances"].labels] for view in source]


def arrays(view):
    return vg.transforms.Render().map(view)


def assert_same(source, other):
    assert (names(source), source.class_names, source.splits) == (names(other), other.class_names, other.splits)
    assert source.catalog.about == other.catalog.about
    for one, two in zip(source, other, strict=True):
        np.testing.assert_equal(dict(arrays(one)), dict(arrays(two)))


def test_records_are_what_pycocotools_reads(tmp_path, caplog):
    source = opened(tmp_path, download(), split="train")
    oracle = pycocotools.coco.COCO(tmp_path / "data/annotations/instances_train2017.json")
    assert (source.layout, source.class_names, caplog.messages) == ("coco", ("person", "dog", "cat"), [])
    assert [view["image_id"] for view in source] == [1, 0, 2]
    for view in source:
        sample, expected = arrays(view), oracle.imgToAnns[view["image_id"]]
        np.testing.assert_array_equal(sample["image"], PIXELS[view["image_id"]])
        assert [[x, y, r - x, b - y] for x, y, r, b in sample["boxes"].tolist()] == [x["bbox"] for x in expected]
        assert [source.catalog.about["category_ids"][k] for k in sample["labels"]] == [
            x["category_id"] for x in expected
        ]
        assert sample["is_crowd"].tolist() == [bool(x.get("iscrowd")) for x in expected]
        np.testing.assert_array_equal(sample["masks"], np.reshape(list(map(oracle.annToMask, expected)), (-1, H, W)))
        assert sample["keypoints"].shape == (len(expected), 3, 3)
        assert (view["annotated_size"].tolist(), view["annotated_size"].dtype) == ([H, W], np.int32)


def test_keypoints_and_captions_join_their_picture(tmp_path):
    view, other, _ = opened(tmp_path, download(), split="train")
    assert view["instances"].keypoints.tolist() == [[[0, 0, 0]] * 3, [[5.5, 6.5, 2], [7.5, 4.5, 1], [0, 0, 0]]]
    flipped = arrays(vg.transforms.Flip().map(view))["keypoints"][1]
    assert flipped.tolist() == [[W - 5.5, 6.5, 2], [0, 0, 0], [W - 7.5, 4.5, 1]]
    assert (view["captions"], view["caption"]) == (["A cat.", "Two"], "A cat.")
    assert (other["captions"], "caption" in other) == ([], False)


def test_keypoints_of_other_objects_with_the_same_ids_are_not_joined(tmp_path, caplog):
    posed = coco(annotations=[box(bbox=[30, 3, 9, 9], keypoints=[31, 4, 2] * 3)])
    source = opened(tmp_path, {"a.png": PNGS[0], "boxes.json": coco(), "poses.json": posed})
    assert source[0]["instances"].keypoints is None
    assert "annotations='keypoints' reads them" in caplog.text


def test_class_folders_that_give_no_label_are_pointed_out(tmp_path, caplog):
    images = [{"id": number, "file_name": name} for number, name in enumerate(["cat/a.png", "dog/b.png"])]
    files = {"cat/a.png": PNGS[0], "dog/b.png": PNGS[1], "x.json": coco(annotations=[box()], images=images)}
    assert opened(tmp_path, files).layout == "coco"
    assert "layout='class_folders'" in caplog.text


def test_each_category_has_its_own_keypoints(tmp_path):
    content = json.loads(
        coco(annotations=[box(keypoints=[1, 1, 2, 2, 2, 2, 3, 3, 2]), box(0, 3, keypoints=[4, 4, 2, 5, 5, 2])])
    )
    content["categories"][1]["keypoints"] = ["paw_l", "paw_r"]
    view = opened(tmp_path, {"a.png": PNGS[0], "x.json": json.dumps(content)})[0]
    assert arrays(vg.transforms.Flip().map(view))["keypoints"][..., 1].tolist() == [[1.5, 3.5, 2.5], [5.5, 4.5, 0]]


def test_annotations_chooses_a_task_or_files(tmp_path, caplog):
    root = write_files(tmp_path, download())
    assert classes(vg.open(root, annotations="keypoints")) == [["person"], [], [], ["person"]]
    assert "instances" not in vg.open(root, annotations="captions")[0]
    plain = vg.open(root, annotations="instances")
    assert (len(plain), plain[0]["instances"].keypoints, "captions" in plain[0]) == (4, None, False)
    assert_same(vg.open(root, annotations="instances_*"), plain)
    assert_same(vg.open(root / "annotations/instances_*.json"), plain)
    for source in (
        vg.open(root, annotations="instances_val2017.json"),
        vg.open(root / "annotations/instances_val2017.json"),
    ):
        assert (names(source), list(source.splits)) == (["val2017/a.png"], ["val2017"])
    assert not caplog.messages
    for wrong, message in {"panoptic": "no COCO file of panoptic", "instance": "no JSON file 'instance'"}.items():
        with pytest.raises(vg.DataError, match=message):
            vg.open(root, annotations=wrong)


def test_the_file_may_lie_outside_the_pictures_folder(tmp_path, caplog):
    root = write_files(tmp_path, download())
    source = vg.open(root / "train2017", annotations=root / "annotations/instances_train2017.json")
    assert (names(source), list(source.splits)) == (["a.png", "b.png", "c.png"], ["train2017"])
    assert (classes(pickle.loads(pickle.dumps(source))), caplog.messages) == ([["cat", "person"], ["dog"], []], [])


def test_panoptic_is_read_if_it_is_alone_or_chosen(tmp_path, caplog):
    ids, files = panoptic()
    source = opened(tmp_path, files)
    sample = arrays(source[0])
    assert (source.class_names, source.catalog.about["is_thing"]) == (("dog", "sky"), [True, False])
    np.testing.assert_array_equal(sample["image"], PIXELS[0])
    np.testing.assert_array_equal(sample["masks"], [ids == 70000, ids == 5])
    np.testing.assert_array_equal(sample["mask"], np.select([ids == 70000, ids == 5], [1, 0], 255))
    assert (sample["mask"].dtype, source[0]["mask"].fill) == (np.uint8, 255)
    assert "mask" not in opened(tmp_path, {"annotations/instances_val.json": coco()})[0]
    assert_same(opened(tmp_path, {}, annotations="panoptic"), source)
    assert not caplog.messages


def test_lvis_finds_pictures_by_their_address(tmp_path):
    address = "http://images.cocodataset.org/{}/a.png".format
    both = {"height": H, "width": W, "neg_category_ids": [90, 3], "not_exhaustive_category_ids": []}
    images = [both | {"id": i, "coco_url": address(each)} for i, each in enumerate(["train2017", "val2017"])]
    files = {"lvis_v1_val.json": coco(annotations=[box(1)], images=images), "coco/train2017/a.png": PNGS[0]}
    source = opened(tmp_path, files | {"coco/val2017/a.png": PNGS[1]})
    assert (source.splits, [len(view["instances"]) for view in source]) == ({"val": [range(2)]}, [0, 1])
    assert (source[0]["neg_category_ids"].tolist(), source[0]["not_exhaustive_category_ids"].tolist()) == ([2, 1], [])


@pytest.mark.parametrize(
    ("file", "listed", "right", "namesake"),
    [
        ("x.json", "a.png", "a.png", "drawn/a.png"),
        ("result.json", "images\\a.png", "images/a.png", "a.png"),
        ("annotations/instances_default.json", "a.png", "images/default/a.png", "drawn/a.png"),
        ("annotations/instances_day.json", "a.png", "images/day/a.png", "images/night/a.png"),
        ("annotations/val.json", "a.png", "images/val2017/a.png", "images/a.png"),
        ("val/labels.json", "./a.png", "val/data/a.png", "images/a.png"),
        ("x.json", "C:\\Users\\me\\shots\\a.png", "data/shots/a.png", "data/other/a.png"),
        ("one/annotations/x.json", "a.png", "one/photos/a.png", "two/images/a.png"),
        ("x.json", "caf\xe9.png", "images/cafe\u0301.png", "images/cafe.png"),
    ],
)
def test_the_pictures_folder_follows_from_the_evidence(tmp_path, file, listed, right, namesake):
    assert names(opened(tmp_path, {file: coco([listed]), right: PNGS[0], namesake: PNGS[1]}, layout="coco")) == [right]


def test_two_likely_folders_are_refused(tmp_path):
    with pytest.raises(vg.DataError, match=r"\['day/', 'night/'\]. Pass images="):
        opened(tmp_path, {"x.json": coco(), "day/a.png": PNGS[0], "night/a.png": PNGS[1]}, layout="coco")
    assert names(opened(tmp_path, {}, layout="coco", images="night/")) == ["night/a.png"]


def test_a_namesake_does_not_stand_in_for_a_missing_picture(tmp_path, caplog):
    files = dict.fromkeys(["train/a.png", "train/b.png"], PNGS[0])
    files |= dict.fromkeys(["train.json", "val.json"], coco(["a.png", "b.png"]))
    assert opened(tmp_path, files).splits == {"train": [range(2)]}
    assert "val.json: it is not read" in caplog.text
    assert names(opened(tmp_path, {"val/b.png": PNGS[1]}, split="val")) == ["val/b.png"]
    assert "1 picture(s) of val.json are not here, such as 'a.png'" in caplog.text


def test_a_picture_that_no_file_lists_is_left_out(tmp_path, caplog):
    source = opened(tmp_path, {"x.json": coco(), "a.png": PNGS[0], "b.png": PNGS[1]})
    assert names(source) == ["a.png"]
    assert len(caplog.messages) == 1
    assert "left out, such as 'b.png'" in caplog.text
    assert [error.where[-5:] for check in source.catalog.diagnostics.checks for error in check()] == ["b.png"]


def test_held_out_pictures_stay_out_of_training(tmp_path, caplog):
    files = {f"images/{name}.png": PNGS[0] for name in "abc"} | {"all.json": coco(["a.png", "b.png", "c.png"])}
    files |= {"train.json": coco(["a.png", "b.png"]), "val.json": coco(["b.png", "c.png"])}
    source = opened(tmp_path, files | {"trainval.json": files["all.json"]})
    assert (names(source), roles(source).tolist()) == ([f"images/{x}.png" for x in "abc"], [True, False, False])
    assert "1 picture(s) of val.json are left out of train.json" in caplog.text


def test_a_few_shared_pictures_do_not_make_a_split_give_way(tmp_path):
    files = {f"images/{name}.png": PNGS[0] for name in "abcd"} | {"train.json": coco(["a.png", "b.png"])}
    source = opened(tmp_path, files | {"minival.json": coco(["b.png", "c.png", "d.png"])})
    assert source.splits == {"train": [range(1)], "minival": [range(1, 4)]}


@pytest.mark.parametrize(
    ("training", "held_out", "folder"),
    [
        ("train/train.json", "train/val.json", "train"),
        ("train.json", "minival.json", "images"),
        ("trainval.json", "val.json", "images"),
        ("annotations/instances_train.json", "annotations/val.json", "images"),
    ],
)
def test_a_file_holds_out_some_of_anothers_pictures(tmp_path, training, held_out, folder):
    files = {training: coco(["a.png", "b.png"]), held_out: coco(["b.png"])}
    source = opened(tmp_path, files | {f"{folder}/{name}.png": PNGS[0] for name in "ab"})
    assert (names(source), roles(source).tolist()) == ([f"{folder}/a.png", f"{folder}/b.png"], [True, False])


def test_files_are_found_among_one_for_each_picture(tmp_path):
    files = {f"train/{i}a.json": "{}" for i in range(20)} | {"train/a.png": PNGS[0], "val/a.png": PNGS[1]}
    assert classes(opened(tmp_path, files | dict.fromkeys(["train.json", "val.json"], coco()))) == [["person"]] * 2


def test_the_stuff_annotations_do_not_make_the_download_pairs(tmp_path, caplog):
    stuff = {"annotations/stuff_val2017.json": coco(), "annotations/stuff_val2017_pixelmaps/a.png": encode(BLOB)}
    files = {"val2017/a.png": PNGS[0], "annotations/instances_val2017.json": coco(annotations=[box(0, 3)])}
    assert (classes(opened(tmp_path, files | stuff)), caplog.messages) == ([["dog"]], [])


def test_a_validation_folder_without_annotations_has_no_objects(tmp_path, caplog):
    source = opened(tmp_path, {"train/a.png": PNGS[0], "val/b.png": PNGS[1], "train.json": coco()}, split="val")
    assert "instances" not in source[0]
    assert "no COCO file annotates the pictures in 'val'" in caplog.text


def test_extracted_annotations_go_with_the_zips_of_their_pictures(tmp_path, caplog):
    root = write_files(tmp_path / "data", {"annotations/instances_val2017.json": coco()})
    write_zip(root / "val2017.zip", {"val2017/a.png": PNGS[0]})
    time.sleep(0.1)
    assert (classes(vg.open(root)), caplog.messages) == ([["person"]], [])
    write_files(root, {"annotations/instances_val2017.json": coco(annotations=[box(0, 90)])})
    assert classes(vg.open(root)) == classes(vg.open(root / "annotations/instances_val2017.json")) == [["cat"]]


def test_two_files_for_the_same_pictures_are_refused_unless_one_is_cocos_own(tmp_path):
    with pytest.raises(vg.DataError, match=r"both annotate the same pictures\. Pass annotations="):
        opened(tmp_path, {"a.png": PNGS[0], "mine.json": coco(), "yours.json": coco()})
    assert classes(opened(tmp_path, {"instances_all.json": coco(annotations=[box(0, 3)])})) == [["dog"]]


@pytest.mark.parametrize("listed", [{}, {"annotations/image_info_test2017.json": bare(["t.png"])}])
def test_a_test_split_without_annotations_can_be_predicted(tmp_path, listed):
    whole = opened(tmp_path, download() | listed | {"test2017/t.png": PNGS[0], "unlabeled2017/u.png": PNGS[0]})
    assert list(whole.splits) == ["test2017", "train2017", "unlabeled2017", "val2017"]
    assert whole.catalog.column("has_instances").tolist() == [False, True, True, True, False, True]
    assert "instances" not in whole[4]
    vg.convert(whole, tmp_path / "out", workers=0)
    for test in opened(tmp_path, {}, split="test"), vg.open(tmp_path / "out", split="test"):
        assert (test.catalog.about["category_ids"], test[0].get("image_id")) == ([1, 3, 90], 0 if listed else None)
        sample = vg.recipes.detection(test, 32, train=False, masks=True, keypoints=True)[0]
        assert sample["original_size"].tolist() == [H, W]


def roboflow(train, valid):
    return {
        f"{split}/{name}": data
        for split, own in {"train": train, "valid": valid}.items()
        for name, data in {
            "a.png": PNGS[0],
            "_annotations.coco.json": coco(annotations=[box(0, k, segmentation=[]) for k in own], categories=own),
        }.items()
    }


def test_splits_that_list_some_of_the_categories_share_the_labels(tmp_path):
    source = opened(tmp_path, roboflow({2**40: "z", 5: "b", 0: "b"}, {5: "b", "x": "a"}))
    assert (source.class_names, source.catalog.about["category_ids"]) == (("b", "b", "z", "a"), [0, 5, 2**40, "x"])
    assert [view["instances"].labels.tolist() for view in source] == [[2, 1, 0], [1, 3]]
    assert not source[0]["instances"].has_masks


def test_splits_that_number_the_categories_differently_keep_their_own_ids(tmp_path):
    whole = opened(tmp_path, roboflow({1: "dog", 2: "cat"}, {1: "cat"}))
    assert classes(whole) == [["dog", "cat"], ["cat"]]
    assert "category_ids" not in whole.catalog.about
    vg.convert(whole, tmp_path / "out", workers=0)
    for path in tmp_path / "data", tmp_path / "out":
        train, valid = (vg.open(path, split=split) for split in ("train", "valid"))
        assert train.class_names == valid.class_names == ("cat", "dog")
        assert (train.catalog.about["category_ids"], valid.catalog.about["category_ids"]) == ([2, 1], [1, 2])


def test_a_join_renumbers_objects_masks_and_lists_of_classes(tmp_path):
    ids, files = panoptic()
    images = [{"id": 0, "file_name": "a.png", "neg_category_ids": [3]}]
    other = {"a.png": PNGS[0], "x.json": coco(annotations=[box(0, 4)], categories={3: "dog", 4: "ant"}, images=images)}
    source = vg.open([write_files(tmp_path / "one", files), write_files(tmp_path / "two", other)])
    assert (source.class_names, classes(source)) == (("ant", "dog", "sky"), [["sky", "dog"], ["ant"]])
    np.testing.assert_array_equal(arrays(source[0])["mask"], np.select([ids == 70000, ids == 5], [2, 1], 255))
    assert source[1]["neg_category_ids"].tolist() == [1]
    assert source.catalog.about == {
        "category_ids": [4, 3, 90],
        "class_masks": True,
        "class_fields": ["neg_category_ids"],
    }
    assert_same(vg.convert(source, tmp_path / "out", workers=0), source)


def test_a_join_of_over_255_classes_widens_the_masks(tmp_path):
    ids, files = panoptic()
    many = {"a.png": PNGS[0], "x.json": coco(categories={k: f"a{k}" for k in range(300)})}
    source = vg.open([write_files(tmp_path / "one", files), write_files(tmp_path / "two", many)])
    np.testing.assert_array_equal(arrays(source[0])["mask"], np.select([ids == 70000, ids == 5], [301, 300], 65535))
    assert (source[:1].catalog.about["category_ids"][-2:], "category_ids" in source.catalog.about) == ([3, 90], False)


def test_objects_join_pictures_that_a_table_labels(tmp_path):
    table = {"a.png": PNGS[0], "b.png": PNGS[1], "labels.csv": "file,label\na.png,ant\nb.png,dog"}
    paths = write_files(tmp_path / "one", table), write_files(tmp_path / "two", {"a.png": PNGS[0], "x.json": coco()})
    source = vg.open(paths)
    assert ([source.class_names[k] for k in source.labels[:2]], classes(source[2:])) == (["ant", "dog"], [["person"]])


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        ({"bbox": [1, 2, 3]}, "not four numbers"),
        ({"bbox": [9, 2, -3, 4]}, "is no box"),
        ({"bbox": [1, 2, float("nan"), 4]}, "is no box"),
        ({"category_id": 4}, "category that is not listed"),
        ({"category_id": None}, "an id is None"),
        ({"keypoints": [1, 2, 2]}, "1 keypoints, and its category 3"),
        ({"segmentation": "text"}, "neither polygons nor run lengths"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "no list of polygons"),
        ({"segmentation": {"size": [H, W], "counts": [5]}}, "do not fill"),
    ],
)
def test_a_broken_annotation_spoils_only_its_picture(tmp_path, broken, message):
    content = coco(["a.png", "b.png"], [box(1), box(0), box(0) | broken, box(9)])
    source = opened(tmp_path, {"a.png": PNGS[0], "b.png": PNGS[1], "x.json": content})
    assert arrays(source[1])["boxes"].tolist() == [[2, 3, 12, 23]]
    with pytest.raises(vg.DataError, match=f"a.png.*{message}"):
        arrays(source[0])


def test_what_exporters_write_loosely_is_understood(tmp_path):
    loose = [box("0", 1.0, bbox=["2", "3.5", 4, 5], iscrowd="0"), box(bbox=None, segmentation=[1, 2, 9, 2, 5, 7])]
    text = coco(annotations=loose, categories={1: "\xe9t\xe9"}, size=(str(H), float(W)))
    for codec in "utf-8-sig", "utf-16", "cp1252":
        data = json.dumps(json.loads(text), indent="\t", ensure_ascii=False).encode(codec)
        source = opened(tmp_path / codec, {"a.png": PNGS[0], "x.json": data}, encoding=codec if "cp" in codec else None)
        sample = arrays(source[0])
        assert (sample["boxes"].tolist(), sample["is_crowd"].any()) == ([[2, 3.5, 6, 8.5], [1, 2, 9, 7]], False)
        assert source.class_names == ("\xe9t\xe9",)
    with pytest.raises(vg.DataError, match="Pass encoding="):
        vg.open(tmp_path / "cp1252/data")


@pytest.mark.parametrize("damaged", [coco()[:-1], coco()[:-30], coco()[:120], coco() * 2])
def test_a_damaged_file_is_refused(tmp_path, damaged):
    with pytest.raises(vg.DataError, match=r"x\.json: it is not valid JSON"):
        opened(tmp_path, {"a.png": PNGS[0], "x.json": damaged})


@pytest.mark.parametrize("piece", [1, 7])
def test_a_file_is_read_alike_wherever_its_pieces_end(tmp_path, monkeypatch, piece):
    content = {"n": 12345, "a": [1.25e3, "é]", {"b": [None, True]}], "e": [], "info": {"x": [1]}, "z": [700]}
    files = {"x.json": json.dumps(content, indent=3, ensure_ascii=False).encode()}
    for name in "_FIRST_BYTES", "_PIECE_BYTES":
        monkeypatch.setattr(coco_json, name, piece)
    found = []
    vg.register_layout(
        "lists",
        detect=lambda store: True,
        open=lambda store: [{k: list(v) for k, v in coco_json.lists_in(store, "x.json")}],
    )
    for path in write_files(tmp_path / "data", files), write_zip(tmp_path / "data.zip", files):
        found.append(dict(vg.open(path)[0]))
    assert found == [{key: content[key] for key in "aez"}] * 2


@pytest.mark.parametrize(
    ("files", "layout"),
    [
        ({"a.png": PNGS[0], "results.json": json.dumps([box(score=1)])}, "pictures"),
        ({"a.png": PNGS[0], "scene_gt_coco.json": coco()}, "pictures"),
        ({"a.png": PNGS[0], "x.json": coco(["other.png"])}, "pictures"),
        ({"a.png": PNGS[0], "captions/a.txt": "a caption", "x.json": coco()}, "captions"),
        ({"a.png": PNGS[0], "metadata.csv": "file_name,text\na.png,hello", "x.json": coco()}, "label_file"),
        ({"images/a.png": PNGS[0], "masks/a.png": encode(BLOB), "x.json": coco()}, "pairs"),
        (
            {
                "ant/a.png": PNGS[0],
                "bee/b.png": PNGS[0],
                "x.json": coco(["ant/a.png"], [{"image_id": 0, "category_id": 1}]),
            },
            "class_folders",
        ),
    ],
)
def test_other_layouts_keep_their_trees(tmp_path, files, layout):
    assert opened(tmp_path, files).layout == layout


def test_a_file_is_parsed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    parsed, index_of = [], coco_index.index_of
    monkeypatch.setattr(
        coco_index, "index_of", lambda store, file, *more: parsed.append(file) or index_of(store, file, *more)
    )
    files = {"val/a.png": PNGS[0], "train.json": coco(["absent.png"]), "val.json": coco()}
    root = write_zip(tmp_path / "data.zip", files)
    time.sleep(0.1)  # A file that has only just changed is never taken to be the cached one.
    before = [vg.open(root).fingerprint for _ in range(2)]
    assert parsed == ["val.json"]
    write_zip(root, files | {"val.json": coco(annotations=[box(0, 90)])})
    assert classes(vg.open(root)) == [["cat"]]
    assert vg.open(root).fingerprint not in before


def test_the_fingerprint_covers_every_annotation(tmp_path):
    listed = [f"{i:02}.png" for i in range(40)]  # Record 1 is none of those that a fingerprint reads.
    shape = {"segmentation": [[1, 1, 9, 1, 9, 9]], "keypoints": [1, 1, 2] * 3}
    changes = {}, {"bbox": [2, 3, 10, 21]}, {"segmentation": [[1, 1, 9, 1, 9, 8]]}, {"keypoints": [1, 2, 2] * 3}
    files = [{"x.json": coco(listed, [box(1) | shape | change])} for change in changes]
    files += [files[0] | {"y.json": coco(listed, [{"image_id": 1, "caption": text}])} for text in "ab"]
    paths = [write_zip(tmp_path / f"{i}.zip", dict.fromkeys(listed, PNGS[0]) | each) for i, each in enumerate(files)]
    assert len({vg.open(path).fingerprint for path in paths}) == len(files)


def test_workers_map_a_large_index_and_get_no_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(index_cache, "_SHARED_BYTES", 2**16)
    source = opened(tmp_path, {"a.png": PNGS[0], "x.json": coco(annotations=[box(segmentation=[[1.5] * 99_000])])})
    data = pickle.dumps(source)
    assert len(data) < 20_000
    assert_same(pickle.loads(data), source)


def test_every_store_gives_the_same_dataset(tmp_path, root, web, caplog):
    files = download()
    source = vg.open(write_files(root / "coco", files))
    (parts := tmp_path / "parts").mkdir()
    write_zip(parts / "train2017.zip", {name: data for name, data in files.items() if name.startswith("train")})
    write_zip(parts / "val2017.zip", {"a.png": files["val2017/a.png"]}, zipfile.ZIP_STORED)
    write_zip(parts / "annotations_trainval2017.zip", {name: data for name, data in files.items() if "json" in name})
    wrapped = {f"coco/{name}": data for name, data in files.items()}
    for path in parts, write_zip(tmp_path / "x.zip", wrapped), write_tar(tmp_path / "x.tar", files), f"{web.url}/coco/":
        assert_same(other := vg.open(path), source)
        assert other.fingerprint == source.fingerprint
    assert names(vg.open(f"{web.url}/coco/annotations/instances_val2017.json")) == ["val2017/a.png"]
    assert not caplog.messages


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encode(PIXELS[0], "JPEG", exif=exif)


@pytest.mark.parametrize(
    ("orientation", "size", "bbox", "is_upright"),
    [
        (6, (W, H), [1, 1, 5, 5], True),
        (6, (H, W), [1, 1, 5, 5], False),
        (6, (H, W), [1, 1, 5, W - 2], True),
        (6, (H, W), [1, 1, 5, H - 0.5], False),
        (8, (W, H), [1, 1, W - 2, 5], False),
        (6, (0, 0), [1, 1, 5, 5], True),
        (3, (H, W), [1, 1, 5, 5], True),
    ],
)
def test_a_picture_is_the_way_up_that_it_was_annotated(tmp_path, orientation, size, bbox, is_upright):
    source = opened(tmp_path, {"a.jpg": turned(orientation), "x.json": coco(["a.jpg"], [box(bbox=bbox)], size=size)})
    with PIL.Image.open(tmp_path / "data/a.jpg") as picture:
        expected = np.asarray(PIL.ImageOps.exif_transpose(picture) if is_upright else picture).astype(int)
    options = {}, {"format": "tfds"}, {"quality": 100}
    for each in source, *(vg.convert(source, tmp_path / str(i), workers=0, **own) for i, own in enumerate(options)):
        assert each[0]["annotated_size"].tolist() == each.sizes[0].tolist() == list(expected.shape[:2])
        assert abs(arrays(each[0])["image"] - expected).mean() < 1.5


def test_a_size_that_fits_neither_way_up_is_a_bad_record(tmp_path):
    source = opened(tmp_path, {"a.jpg": turned(1), "x.json": coco(["a.jpg"], size=(W, H))})
    with pytest.raises(vg.DataError, match=f"a.jpg.*it is {W}x{H}, but its annotations are for {H}x{W}"):
        arrays(source[0])


@pytest.mark.parametrize("format", ["arrayrecord", "lmdb", "hdf5", "tfds"])
@pytest.mark.parametrize("files", [download() | {"test/t.png": PNGS[0]}, panoptic()[1]], ids=["instances", "panoptic"])
def test_conversion_keeps_everything(tmp_path, format, files):
    source = opened(tmp_path, files, xflip=True)
    converted = vg.convert(source, tmp_path / "out", format, workers=0)
    assert_same(converted, source)
    assert converted.fingerprint == source.fingerprint
    np.testing.assert_equal(converted.catalog.column("has_mask"), source.catalog.column("has_mask"))
    small = vg.convert(source, tmp_path / "small", format, workers=0, max_side=W // 2)
    assert small.catalog.about == source.catalog.about
    for view, original in zip(small, source, strict=True):
        sample, expected = arrays(view), arrays(vg.transforms.Resize((H // 2, W // 2)).map(original))
        assert sample["annotated_size"].tolist() == [H, W]
        np.testing.assert_equal({**sample, "image": 0}, {**expected, "image": 0})


@pytest.mark.slow
def test_tfds_reads_the_boxes(tmp_path):
    tfds = pytest.importorskip("tensorflow_datasets")
    vg.convert(opened(tmp_path, download(), annotations="keypoints"), tmp_path / "out", "tfds", workers=0)
    rows = tfds.builder_from_directory(tmp_path / "out").as_data_source(split="train2017")
    assert (rows[0]["boxes"].tolist(), rows[0]["labels"].tolist(), rows[0]["image_id"]) == ([[2, 3, 12, 23]], [0], 1)
    assert (rows[0]["keypoints"].shape, rows[1]["boxes"].shape) == ((1, 3, 3), (0, 4))
