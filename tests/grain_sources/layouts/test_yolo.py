import pickle
import re
import time

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from examples import write_zip
from support import assert_same, encode, real, render, samples, texture, warnings_of, write_files
from viewgrain.grain_sources.stores.store import FolderStore

PHOTO = encode(texture(40, 80), "JPEG")
ROW, BOX = "1 0.5 0.25 0.5 0.25", [20, 5, 60, 15]
NAMES = "names: [cat, dog]\n"


def tree(pattern="{kind}/{split}/{stem}", splits=("train", "val"), row=ROW):
    places = [{"split": split, "stem": f"{split[0]}{i}"} for split in splits for i in range(2)]
    kinds = {"images": (".jpg", PHOTO), "labels": (".txt", row)}
    return {pattern.format(kind=k, **place) + end: data for place in places for k, (end, data) in kinds.items()}


def alone(tmp_path, text, config=NAMES):
    return vg.open(write_files(tmp_path, {"images/a.jpg": PHOTO, "labels/a.txt": text, "data.yaml": config}))


def stems(source):
    return {
        name: " ".join(source.name(i).rpartition("/")[2][:2] for span in spans for i in span)
        for name, spans in source.splits.items()
    }


def darknet(name):
    return "".join(f"data/obj_train_data/{name}{i}.jpg\n" for i in range(2))


TREES = {
    "Ultralytics": tree() | {"a.yaml": NAMES + "path: /home/test/pets\ntrain: images/train\nval: [images/val]"},
    "Roboflow": tree("{split}/{kind}/{stem}.rf.0", ["train", "valid"])
    | {"data.yaml": NAMES + "train: ../train/images\nval: ../valid/images\ntest:\ndownload: !!python/name:os.abort"},
    "Windows": tree("{kind}/{split}/{stem}", "tv")
    | {"data.yml": (NAMES + "train: C:\\pets\\images\\t\r\nval: C:\\pets\\images\\v").encode("utf-16")},
    "lists": tree("{kind}/{stem}")
    | {"data.yaml": NAMES + "train: [a.txt, b.txt]\nval: c.txt", "a.txt": "./images/t0.jpg", "b.txt": "t1.jpg"}
    | {"c.txt": "/x/images/v0.jpg\n\nimages\\v1.jpg\n"},
    "Darknet": tree("obj_train_data/{stem}")
    | {"obj.data": "train = data/a.txt\nvalid = data/b.txt\nnames = data/obj.names", "obj.names": "cat\r\ndog\r\n\r\n"}
    | {"a.txt": darknet("t"), "b.txt": darknet("v")},
    "CVAT": tree("obj_{split}_data/{stem}")
    | {"obj.data": "Train = data/a.txt\nValidation = data/b.txt\nnames = data/obj.names", "obj.names": "cat\ndog"}
    | {"a.txt": darknet("t"), "b.txt": darknet("v").replace("train", "val")},
    "labels apart": {re.sub("labels/.*/", "yolo/", name): data for name, data in tree().items()}
    | {"classes.txt": "cat\ndog", "notes.json": "{}"},
    "labelImg": tree("{split}/{stem}") | {"train/classes.txt": "cat\ndog\n", "val/classes.txt": "cat\n"},
    "a YAML above": tree("pets/{kind}/{split}/{stem}")
    | {"data.yaml": NAMES + "path: ../pets\ntrain: images/train\nval: images/val", "hyp.yaml": "lr0: 0.01"},
}


@pytest.mark.parametrize("files", TREES.values(), ids=TREES)
@pytest.mark.parametrize("write", [write_files, write_zip])
def test_every_arrangement_opens_without_options(tmp_path, caplog, files, write):
    source = pickle.loads(pickle.dumps(vg.open(write(tmp_path / "data", files))))
    assert (source.layout, source.class_names, caplog.messages) == ("yolo", ("cat", "dog"), [])
    assert stems(source) == {"train": "t0 t1", "val": "v0 v1"}
    assert [(s["boxes"].tolist(), s["labels"].tolist(), "masks" in s) for s in samples(source)] == [
        ([BOX], [1], False)
    ] * 4


def test_a_yaml_opens_what_it_names(tmp_path):
    files = tree("pets/{kind}/{split}/{stem}") | {"cfg/a.yaml": NAMES + "path: ../pets\ntest: images/val"}
    files |= {"pets/b.yaml": "names: [a, b]\npath: /absent\ntrain: images/train", "pets/c.yaml": NAMES + "train: x"}
    write_files(tmp_path, files)
    one, other = vg.open(tmp_path / "cfg/a.yaml"), vg.open(tmp_path / "pets/b.yaml")
    assert (stems(one), len(one), one.class_names) == ({"test": "v0 v1"}, 2, ("cat", "dog"))
    assert (stems(other), other.class_names) == ({"train": "t0 t1"}, ("a", "b"))
    with pytest.raises(vg.DataError, match="no pictures of the YAML's"):
        vg.open(tmp_path / "pets/c.yaml")
    with pytest.raises(vg.DataError, match="the YAML that you mean"):
        vg.open(tmp_path / "pets")


def test_one_splits_folder_has_the_names_of_the_whole(tmp_path):
    assert vg.open(write_files(tmp_path, TREES["Roboflow"]), root="valid").class_names == ("cat", "dog")


def test_a_yaml_does_not_name_the_classes_of_the_dataset_beside_it(tmp_path, caplog):
    files = tree("a/{kind}/{stem}") | tree("b/{kind}/{stem}") | {"a/data.yaml": NAMES}
    assert (len(vg.open(write_files(tmp_path, files))), "b/images" in caplog.text) == (4, True)


def test_archives_without_names_share_their_numbers(tmp_path):
    for split, number in (("train", 11), ("val", 2)):
        write_zip(tmp_path / f"{split}.zip", tree("{kind}/{stem}", [split], f"{number} .5 .5 1 1"))
    source = vg.open(tmp_path)
    assert ([view["instances"].labels.item() for view in source], source.class_names[2]) == ([11, 11, 2, 2], "2")


def test_a_picture_in_two_splits_is_held_out_or_refused(tmp_path):
    files = tree() | {"data.yaml": NAMES + "train: images/train\nval: more.txt", "more.txt": "t1.jpg\nv0.jpg"}
    assert stems(vg.open(write_files(tmp_path, files))) == {"train": "t0", "val": "t1 v0"}
    write_files(tmp_path, {"data.yaml": NAMES + "train: images/train\nval: images/train"})
    with pytest.raises(vg.DataError, match="not held out"):
        vg.open(tmp_path, split="val")


def test_no_file_means_no_objects_unless_the_split_has_none(tmp_path, caplog):
    files = tree(splits=["train"], row="1 0 0 1 0 1 1") | {"labels/train/t1.txt": "", "runs/train/plot.png": PHOTO}
    source = vg.open(write_files(tmp_path, files | {"images/train/x/y.jpg": PHOTO, "images/test/a.jpg": PHOTO}))
    assert "instances" not in source[0]
    assert [sample["masks"].shape for sample in samples(source[1:])] == [(1, 40, 80), (0, 40, 80), (0, 40, 80)]
    assert source.catalog.column("has_instances").tolist() == [False, True, True, True]
    assert all(name in caplog.text for name in ("images/test/a.jpg", "runs/train/plot.png"))


def test_labels_that_all_miss_their_pictures_are_an_error(tmp_path):
    with pytest.raises(vg.DataError, match=r"no label file matches.*labels/a_gt\.txt"):
        vg.open(write_files(tmp_path, {"images/a.jpg": PHOTO, "labels/a_gt.txt": ROW}))


def test_names_stay_text_and_gaps_close(tmp_path):
    source = alone(tmp_path, "7 .5 .5 1 1\n1 .5 .5 1 1", "names:\n  7: 010\n  1: no\n  3: 1.0")
    assert (source.class_names, source.catalog.about["category_ids"]) == (("no", "1.0", "010"), [1, 3, 7])
    assert source[0]["instances"].labels.tolist() == [2, 0]


def test_only_the_lack_of_names_reads_every_file_and_only_once(tmp_path, monkeypatch):
    files = {f"{kind}/train/{i}.{end}": ROW for i in range(600) for kind, end in [("images", "jpg"), ("labels", "txt")]}
    write_files(
        tmp_path, files | {"labels/train/301.txt": "4 .5 .5 1 1", "images/val/a.jpg": "", "labels/val/a.txt": ROW}
    )
    time.sleep(0.05)  # A file that has only just changed is not trusted to stay so.
    read, read_at = set(), FolderStore.read_at
    monkeypatch.setattr(FolderStore, "read_at", lambda store, at: read.add(at) or read_at(store, at))
    assert vg.open(tmp_path, split="val").class_names == tuple("01234")
    read.clear()
    assert (len(vg.open(tmp_path).class_names), len(read) < 20) == (5, True)
    assert len(vg.open(write_files(tmp_path, {"data.yaml": NAMES})).class_names) == 2
    assert len(read) < 250


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}]\n" for i in range(40))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("names: [a", "not valid YAML"),
        (BOMB + "names: *a40", "names must hold a few"),
        (f"a: &a {'x' * 9999}\nnames: [{'*a, ' * 300}]", "names must hold a few"),
        (NAMES + "kpt_shape: [2, 4]", "kpt_shape must be"),
        (NAMES + "kpt_shape: [2, 2]\nflip_idx: [1, 1]", "flip_idx must"),
    ],
    ids=range(5),
)
def test_a_bad_yaml_is_refused(tmp_path, config, cause):
    with pytest.raises(vg.DataError, match=rf"data\.yaml: .*{cause}"):
        alone(tmp_path, ROW, config)


@pytest.mark.parametrize(
    "text", ["\ufeff" + ROW, f"{ROW}\r\n\r\n{ROW} ", ROW.replace(".", ","), "1.0\t.5 25e-2 .5 .25"]
)
def test_rows_as_tools_write_them(tmp_path, text):
    assert alone(tmp_path, text)[0]["instances"].boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 40 10 40 10", "40, and coordinates are fractions.*pixels"),
        ("2 .5 .5 .5 .5", "class 2"),
        ("1.5 .5 .5 .5 .5", "no class number"),
        (ROW + " 0.93", "confidence"),
        ("1 .1 .1 .5 .1 .5 .5 0.93", "confidence"),
        ("1,0.5,0.5,0.5,0.5", "not numbers with spaces"),
        ("dog 0.5 0.5 0.5 0.5", "not numbers with spaces"),
        ("1 .5 .5 .5 nan", "not finite"),
    ],
)
def test_a_bad_row_is_a_bad_record(tmp_path, text, cause):
    source = vg.open(write_files(tmp_path, tree() | {"data.yaml": NAMES, "labels/val/v1.txt": f"{ROW}\n{text}"}))
    assert len(samples(source[:3])) == 3
    with pytest.raises(vg.DataError, match=rf"v1\.txt, line 2: .*{cause}"):
        source[3]


def test_polygons_and_oriented_boxes(tmp_path):
    sample = render(alone(tmp_path, "0 .25 .25 .75 .25 .75 .5 .25 .5\n1 .5 0 1 .5 .5 1 0 .5")[0])
    assert sample["boxes"].tolist() == [[20, 10, 60, 20], [0, 0, 80, 40]]
    assert sample["masks"].sum(axis=(1, 2)).tolist() == [400, 1600]
    assert sample["masks"][0, 10:20, 20:60].all()


@pytest.mark.parametrize(
    ("points", "config", "seen"),
    [
        (".375 .25 2 .625 .25 1 .5 .5 0", "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]", 1),
        (".375 .25 .625 .25 -1 -1", "kpt_shape: [3, 2]\nflip_idx: [1, 0, 2]", 2),
        (".375 .25 2 .625 .25 1 0 0 0", "", 1),
    ],
)
def test_poses(tmp_path, points, config, seen):
    view = alone(tmp_path, f"{ROW} {points}", NAMES + config)[0]
    assert (render(view)["boxes"].tolist(), view["instances"].has_masks) == ([BOX], False)
    assert render(view)["keypoints"].tolist() == [[[30, 10, 2], [50, 10, seen], [0, 0, 0]]]
    if config:
        flipped = render(view, vg.transforms.RandomFlip(1))["keypoints"]
        assert flipped.tolist() == [[[30, 10, seen], [50, 10, 2], [0, 0, 0]]]


def test_poses_of_two_numbers_are_not_taken_for_polygons(tmp_path):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0.3, 0.7, (9, 2)), rng.uniform(0.1, 0.3, (9, 2))])
    points = boxes[:, None, :2] + boxes[:, None, 2:] * rng.uniform(-0.5, 0.5, (9, 5, 2))
    rows = "\n".join(" ".join(map(str, [0, *row])) for row in np.hstack([boxes, points.reshape(9, -1)]))
    with pytest.raises(vg.DataError, match=r"kpt_shape: \[5, 2\]"):
        alone(tmp_path, rows)


def test_labels_describe_the_upright_picture(tmp_path):
    (exif := PIL.Image.Exif())[0x0112] = 6
    files = {"a.jpg": encode(texture(80, 40), "JPEG", exif=exif), "a.txt": ROW}
    sample = render(vg.open(write_files(tmp_path, files))[0])
    assert (sample["image"].shape, sample["boxes"].tolist()) == ((40, 80, 3), [BOX])


@pytest.mark.parametrize("form", ["%g", "%.18e"])
def test_rows_beside_pictures_need_no_names(tmp_path, form):
    np.savetxt(write_files(tmp_path, {"a.jpg": PHOTO}) / "a.txt", [[12, 0.5, 0.25, 0.5, 0.25]], form)
    sample = render(vg.open(tmp_path)[0])
    assert (sample["boxes"].tolist(), sample["labels"].tolist()) == ([BOX], [12])


@pytest.mark.parametrize("text", ["2 dogs and 1 cat", "0 1 0 1 1", "525.0 0 320 0 525.0 240 0 0 1", "1 2 3"])
def test_other_text_is_still_a_caption(tmp_path, text):
    assert vg.open(write_files(tmp_path, tree("{stem}", row=text)))[0]["txt"] == text


def test_a_table_of_labels_stays_one(tmp_path):
    files = tree("{stem}") | {"data.yaml": NAMES, "labels.csv": "file,label\nt0.jpg,a\nt1.jpg,b\nv0.jpg,a\nv1.jpg,b"}
    assert vg.open(write_files(tmp_path, files)).class_names == ("a", "b")


def test_a_folder_of_annotations_needs_no_names_but_fractions(tmp_path):
    files = {"images/a.jpg": PHOTO, "annotations/a.txt": ROW}
    assert vg.open(write_files(tmp_path, files))[0]["instances"].boxes.tolist() == [BOX]
    assert vg.open(write_files(tmp_path, {"annotations/a.txt": "1 20 5 60 15"})).layout == "pictures"


def test_predictions_are_no_labels(tmp_path):
    files = tree() | {"images/test/a.jpg": PHOTO, "runs/predict/labels/a.txt": ROW}
    assert "instances" not in vg.open(write_files(tmp_path, files), split="test")[0]


def test_masks_stay_and_class_folders_are_pointed_out(tmp_path, caplog):
    mask = encode(np.tri(40, 80, dtype=np.uint8))
    files = tree("{kind}/{stem}", "t") | {"masks/t0.png": mask, "masks/t1.png": mask}
    assert "mask" in vg.open(write_files(tmp_path / "a", files))[0]
    assert "labels/t0.txt" in caplog.text
    assert vg.open(write_files(tmp_path / "b", tree("{split}/{stem}", ["cat", "dog"]))).layout == "yolo"
    assert "layout='class_folders'" in caplog.text


def test_conversion_keeps_the_objects(tmp_path):
    files = tree(row="1 .25 .25 .75 .25 .75 .5") | {"data.yaml": NAMES, "labels/val/v1.txt": ""}
    source = vg.open(write_files(tmp_path / "data", files))
    vg.convert(source, tmp_path / "out", workers=0)
    stored = vg.open(tmp_path / "out")
    assert_same(samples(stored), samples(source))
    assert (stored.class_names, stored.splits) == (source.class_names, source.splits)
    assert vg.open(write_zip(tmp_path / "a.zip", files)).fingerprint == source.fingerprint


def test_real_coco8():
    source = vg.open(real("yolo_coco8"))
    assert (source.splits, sum(len(view["instances"]) for view in source)) == (
        {"train": [range(4)], "val": [range(4, 6)]},
        19,
    )
    sample = render(source[3])
    assert (sample["image"].shape, source.class_names[sample["labels"].item()]) == ((425, 640, 3), "22")
    np.testing.assert_allclose(sample["boxes"], [[0.96, 20.06, 442.19, 399.21]], atol=0.01)


def test_real_roboflow(caplog):
    assert not warnings_of(caplog, real("yolo_roboflow"))
    source = vg.open(real("yolo_roboflow"))
    assert {name: sum(map(len, spans)) for name, spans in source.splits.items()} == {"train": 6, "val": 1, "test": 1}
    assert (source.class_names[3], sum(len(view["instances"]) for view in source)) == ("kuru kayisi", 26)


def test_real_darknet():
    source = vg.open(real("yolo_darknet"))
    widest = (objects := source[0]["instances"]).boxes[:, 2].argmax()
    assert (source.splits, len(objects) + len(source[1]["instances"])) == ({"train": [range(2)]}, 7)
    assert source.class_names[objects.labels[widest]] == "aeroplane"
    np.testing.assert_allclose(objects.boxes[widest], [104, 78, 375, 183], atol=0.01)


def test_real_polygons():
    source = vg.open(real("yolo_polygons"))
    assert (len(source.class_names), sum(len(sample["masks"]) for sample in samples(source))) == (80, 12)
    assert {source.class_names[label] for label in source[1]["instances"].labels} == {"giraffe"}
