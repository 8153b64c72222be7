"""Values that were measured on COCO's and LVIS's own files, independently of this package."""

import json

import numpy as np
import pycocotools.coco
import pytest

import viewgrain as vg
from support import encode, real, write_files


def by_id(source):
    return {view["image_id"]: view for view in source}


def masks_of(view):
    return view["instances"].drawn_masks(view.size)


def completed(folder, tmp_path):
    """Opens an excerpt's annotations with a blank for each picture, so that the absent ones' are read too."""
    files = {path.name: path.read_bytes() for path in real(folder).rglob("*.json")}
    images = json.loads(next(iter(files.values())))["images"]
    blanks = {size: encode(np.zeros(size, bool)) for size in {(each["height"], each["width"]) for each in images}}
    files |= {f"images/{each['file_name']}": blanks[each["height"], each["width"]] for each in images}
    return vg.open(write_files(tmp_path, files))


@pytest.mark.parametrize(
    ("folder", "splits", "records", "objects", "classes"),
    [
        ("coco", ["train2017"], 15, 162, 80),
        ("coco_panoptic", ["train2017"], 3, None, 133),
        ("panopticapi", [], 2, 50, 133),
        ("lvis", ["val"], 2, 6, 1230),
        ("roboflow_coco", ["test"], 2, 2, 14),
    ],
)
def test_each_excerpt_opens_with_no_options(folder, splits, records, objects, classes):
    source = vg.open(real(folder))
    assert (source.layout, list(source.splits), len(source), len(source.class_names)) == (
        "coco",
        splits,
        records,
        classes,
    )
    assert objects in (None, sum(len(view["instances"]) for view in source))
    assert not source.catalog.account["unexplained"]
    for view in source:
        view.verify()


@pytest.mark.slow
def test_instances_are_those_of_pycocotools(tmp_path):
    source, oracle = (
        completed("coco", tmp_path),
        pycocotools.coco.COCO(real("coco/annotations/instances_train2017.json")),
    )
    ids, polygons, crowds = source.catalog.about["category_ids"], {}, {}
    assert ids == sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
    assert len(by_id(source)[262284]["instances"]) == 0
    for view in source:
        own = view["instances"]
        rows = zip(oracle.imgToAnns[view["image_id"]], own.boxes, own.labels, own.is_crowd, masks_of(view), strict=True)
        for expected, box, label, is_crowd, mask in rows:
            assert (ids[label], is_crowd) == (expected["category_id"], expected["iscrowd"])
            np.testing.assert_allclose([*box[:2], *box[2:] - box[:2]], expected["bbox"], atol=1e-9)
            theirs = oracle.annToMask(expected).astype(bool)
            (crowds if is_crowd else polygons)[expected["id"]] = (mask & theirs).sum() / (mask | theirs).sum(), mask
    assert (len(polygons), max(crowds), {iou for iou, _ in crowds.values()}) == (465, 908400223648, {1})
    assert np.median([iou for iou, _ in polygons.values()]) > 0.993
    assert polygons[3488][1].sum() == pytest.approx(32055, rel=0.002)
    rows, columns = np.nonzero(crowds[905000223648][1])
    assert (len(rows), columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1) == (7511, 96, 146, 270, 178)


def test_keypoints_and_captions(tmp_path):
    source = completed("coco", tmp_path)
    oracle = pycocotools.coco.COCO(real("coco/annotations/instances_train2017.json"))
    people = np.concatenate([view["instances"].keypoints[view["instances"].labels == 0] for view in source])
    assert (people.shape, (~people.any(axis=(1, 2))).sum()) == ((99, 17, 3), 42)
    assert not any(view["instances"].keypoints[view["instances"].labels > 0].any() for view in source)
    picture = oracle.anns[202758]["image_id"]
    objects, row = by_id(source)[picture]["instances"], oracle.getAnnIds(picture).index(202758)
    assert objects.keypoints[row, 5].tolist() == [368.5, 84.5, 2]
    assert objects.flip_order[row].tolist() == [0, *(k + step for k in range(1, 17, 2) for step in (1, 0))]
    listed = json.loads(real("coco/annotations/captions_train2017.json").read_text())["annotations"]
    written = {picture: [each for each in listed if each["image_id"] == picture] for picture in oracle.imgs}
    pairs = [pair for view in source for pair in zip(view["captions"], written[view["image_id"]], strict=True)]
    assert (len(pairs), sum(own != each["caption"] for own, each in pairs)) == (250, 29)
    assert all(own == each["caption"].strip() for own, each in pairs)


@pytest.mark.parametrize(
    "file", ["coco_panoptic/annotations/panoptic_train2017.json", "panopticapi/panoptic_examples.json"]
)
def test_panoptic_segments_have_their_stated_areas_and_boxes(file):
    source = vg.open(real(file.partition("/")[0]), annotations="panoptic")
    stated = {each["image_id"]: each["segments_info"] for each in json.loads(real(file).read_text())["annotations"]}
    about = source.catalog.about
    assert (sum(about["is_thing"]), max(about["category_ids"])) == (80, 200)
    for view in source:
        own, classes = view["instances"], view["mask"].whole()
        assert masks_of(view).sum(axis=(1, 2)).tolist() == [each["area"] for each in stated[view["image_id"]]]
        np.testing.assert_array_equal(own.tightened(view.size).boxes, own.boxes)
        for each, mask in zip(stated[view["image_id"]], masks_of(view), strict=True):
            assert [about["category_ids"][k] for k in np.unique(classes[mask])] == [each["category_id"]]
    if view := by_id(source).get(9):
        assert (len(view["instances"]), (view["mask"].whole() == 255).sum(), masks_of(view)[0].sum()) == (
            10,
            17255,
            24315,
        )


def test_run_lengths_as_text_are_the_panoptic_segments():
    detections, segments = (vg.open(real("panopticapi"), annotations=task) for task in ("instances", "panoptic"))
    assert sum((~view["instances"].is_crowd).sum() for view in detections) == 47
    for one, other in zip(detections, segments, strict=True):
        assert sorted(mask.tobytes() for mask in masks_of(one)) == sorted(mask.tobytes() for mask in masks_of(other))


def test_lvis(tmp_path):
    source = vg.open(real("lvis"))
    listed = {each["id"]: each for each in json.loads(real("lvis/lvis_val_100.json").read_text())["images"]}
    assert source.name(0) == "val2017/000000006460.jpg"
    for view, field in ((view, field) for view in source for field in source.catalog.about["class_fields"]):
        assert [source.catalog.about["category_ids"][k] for k in view[field]] == listed[view["image_id"]][field]
    counts = [len(view["instances"]) for view in completed("lvis", tmp_path)]
    assert (len(counts), sum(counts), max(counts)) == (100, 977, 100)


def test_roboflow_counts_from_an_unused_parent():
    source = vg.open(real("roboflow_coco"))
    assert (source.catalog.about["category_ids"], source.class_names[0]) == (list(range(14)), "pieces")
    assert not any(view["instances"].has_masks or 0 in view["instances"].labels for view in source)
