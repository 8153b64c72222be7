"""`vg.write_coco_results`, scored by pycocotools."""

import copy
import json
import shutil

import jax
import numpy as np
import PIL.Image
import pycocotools.mask
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import viewgrain as vg
from support import encode, real, take, texture, write_files

NAMES = ["nose", *(f"{side}_{n}" for n in range(8) for side in ("left", "right"))]
# Each picture's upright size, and its EXIF orientation. Three share a size.
PICTURES = [((90, 140), 1), ((150, 100), 1), ((130, 80), 6), ((90, 140), 3), ((90, 140), 1)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    rng, files, images, annotations = np.random.default_rng(0), {}, [], []
    for number, ((height, width), orientation) in enumerate(PICTURES):
        (exif := PIL.Image.Exif())[0x0112] = orientation
        stored = np.rot90(texture(height, width, number), {1: 0, 6: 1, 3: 2}[orientation])
        files[f"val/{number}.jpg"] = encode(stored, "JPEG", exif=exif)
        images.append({"id": 2**35 + number, "file_name": f"{number}.jpg", "height": height, "width": width})
        for category in [90, 3, 7][: 3 - number % 4]:
            corner = rng.uniform(0, 1, 2) * (width - 50, height - 50)
            ring = (corner + [[0, 9], [38, 0], [50, 44], [8, 50]] * rng.uniform(0.7, 1, 2)).round(2)
            points = np.column_stack([rng.integers(8, 30, (17, 2)) + corner.astype(int), np.full(17, 2)])
            points[number] = 0
            shape = {
                "bbox": [*ring.min(0), *np.ptp(ring, axis=0)],
                "segmentation": [ring.ravel().tolist()],
                "area": 1200,
            }
            ids = {"id": len(annotations) + 1, "image_id": images[-1]["id"], "category_id": category, "iscrowd": 0}
            annotations.append(ids | shape | {"keypoints": points.ravel().tolist(), "num_keypoints": 16})
    categories = [{"id": number, "name": f"kind {number}", "keypoints": NAMES} for number in (3, 7, 90)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    write_files(root := tmp_path_factory.mktemp("coco"), files | {"annotations/val.json": json.dumps(content)})
    return root


@pytest.fixture(scope="module")
def source(folder):
    return vg.open(folder)


def truth(source, size=192, batch_size=2, microbatches=None, **options):
    """The ground truth as predictions, with a score for padding too."""
    ds = vg.recipes.detection(source, size, train=False, **({"max_instances": 4} | options))
    batches = take(vg.batches(ds, batch_size, workers=0, microbatches=microbatches))
    return [batch | {"scores": np.ones(batch["labels"].shape, np.float32)} for batch in batches]


def written(source, batches):
    count = vg.write_coco_results("results.json", source, batches)
    with open("results.json") as file:
        rows = json.load(file)
    assert len(rows) == count
    return rows


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scores(annotations, source, rows, kinds):
    content = json.loads(annotations.read_text())
    for each in content["annotations"]:
        each["id"] += 1  # COCOeval takes a match with the id 0 for none.
    (coco := COCO()).dataset = {"info": {}} | content
    coco.createIndex()
    for kind in kinds:
        evaluation = COCOeval(coco, coco.loadRes(copy.deepcopy(rows)), kind)
        evaluation.params.imgIds = [view["image_id"] for view in source]
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        yield evaluation.stats[0]


@pytest.mark.parametrize(
    ("preset", "size", "max_side"), [("lsj", 256, None), ("detr", (300, 400), None), ("lsj", 256, 64)]
)
def test_the_ground_truth_scores_full_marks(folder, source, preset, size, max_side):
    if max_side:
        source = vg.convert(source, "small", max_side=max_side, workers=0, progress=False)
    rows = written(source, truth(source, size, preset=preset, masks=True, keypoints=True))
    boxes, masks, points = scores(folder / "annotations/val.json", source, rows, ["bbox", "segm", "keypoints"])
    assert (boxes, points) == pytest.approx((1, 1))
    assert masks > 0.95
    annotations = json.loads((folder / "annotations/val.json").read_text())["annotations"]
    for key in ("image_id", "category_id", "bbox", "keypoints"):
        np.testing.assert_allclose([row[key] for row in rows], [each[key] for each in annotations], 0, 0.002)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["lsj", "detr"])
def test_real_ground_truth_scores_full_marks(preset):
    source = vg.open(real("coco"))
    rows = written(source, truth(source, 896, 1, preset=preset, masks=True, max_instances=40))
    boxes, masks = scores(real("coco/annotations/instances_train2017.json"), source, rows, ["bbox", "segm"])
    assert boxes == pytest.approx(1)
    assert masks > 0.9

    source = vg.open(real("roboflow_coco"))
    rows = written(source, truth(source, preset=preset))
    assert list(scores(real("roboflow_coco/test/_annotations.coco.json"), source, rows, ["bbox"])) == pytest.approx([1])


def test_real_keypoints_score_well():
    source = vg.open(real("coco"), annotations="annotations/person_keypoints_train2017.json")
    batches = truth(source, keypoints=True, max_instances=20)
    rows = written(source, [batch | {"scores": batch["keypoints"].any(axis=(2, 3))} for batch in batches])
    file = real("coco/annotations/person_keypoints_train2017.json")
    assert list(scores(file, source, rows, ["keypoints"])) == pytest.approx([1])


def test_a_subset_keeps_its_ids_and_any_form_of_batch_gives_the_same_file(source):
    expected = [row for row in written(source, truth(source, masks=True)) if row["image_id"] % 2**35 in (2, 4)]
    subset = source[[2, 4]]
    on_devices = [jax.tree.map(jax.numpy.asarray, batch) for batch in truth(subset, batch_size=4, masks=True)]
    for batches in (
        on_devices,
        truth(subset, batch_size=4, microbatches=2, masks=True),
        truth(subset, batch_size=1, masks=True)[::-1],
        truth(subset, masks=True, channels_first=True, normalize="imagenet", dtype="bfloat16"),
        [batch | {"pixel_mask": None, "masks": batch["masks"].astype(np.uint8)} for batch in on_devices],
    ):
        assert written(subset, batches) == expected
    rounded = [batch | {key: batch[key].astype("bfloat16") for key in ("boxes", "scores")} for batch in on_devices]
    np.testing.assert_allclose([r["bbox"] for r in written(subset, rounded)], [r["bbox"] for r in expected], atol=0.7)


def one_picture(**predicted):
    """A 60x40 picture, which is twice as large in an image of 120x120."""
    source = [{"image": texture(40, 60), "instances": vg.Instances([[1, 2, 9, 8]], [0])}]
    (batch,) = truth(source, 120, 1)
    return written(source, [batch | {key: np.asarray(value)[None] for key, value in predicted.items()}])


def test_a_worked_example():
    boxes = [[10, 20, 30, 50], [-8, 70, 200, 110], [np.nan] * 4, [1, 1, 5, 5], [0, 90, 10, 100]]
    points = np.tile([[11.0, 21.0]], (5, 1, 1))
    rows = one_picture(boxes=boxes, labels=[4, 0, 99, -1, 1], scores=[0.25, -2, 0, 1, 1], keypoints=points)
    assert rows == [
        {"image_id": 0, "category_id": category, "bbox": box, "score": score, "keypoints": [5, 10, 1]}
        for category, box, score in [(4, [5, 10, 10, 15], 0.25), (0, [0, 35, 60, 5], -2), (1, [0, 40, 5, 0], 1)]
    ]


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # From pycocotools.
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_coarse_logits_are_interpolated_before_they_are_cut(dtype):
    def logits(x, y):  # In the picture's pixels. It is linear, so interpolation restores it.
        return np.stack([x + y / 2 - 31.1, 0 * x + 0 * y - 1, 0 * x + 0 * y + 3, 20.2 - y + 0 * x])

    coarse = logits(np.arange(2, 60, 4), np.arange(2.5, 60, 5)[:, None]).astype(dtype)
    rows = one_picture(boxes=[[0, 0, 9, 9]] * 4, labels=[0] * 4, scores=[1] * 4, masks=coarse)
    masks = np.stack([pycocotools.mask.decode(row["segmentation"]) for row in rows])
    np.testing.assert_array_equal(masks[:, 2:], logits(np.arange(60) + 0.5, np.arange(2, 40)[:, None] + 0.5) > 0)


def test_sources_without_ids_use_stems_and_labels(tmp_path):
    files = {f"images/{name}.png": encode(texture(30, 50)) for name in ("val/0012", "val/a.rf.b", "train/12")}
    files |= {name.replace("images", "labels")[:-3] + "txt": "5 0.5 0.5 0.2 0.2" for name in files}
    write_files(tmp_path / "yolo", files)
    source = vg.open("yolo", split="val")
    same = {"category_id": 5, "bbox": [20, 12, 10, 6], "score": 1}
    assert written(source, truth(source)) == [{"image_id": 12} | same, {"image_id": "a.rf.b"} | same]
    shrunk = vg.convert(source, "shrunk", max_side=25, workers=0)
    assert written(shrunk, truth(shrunk)) == written(source, truth(source))
    with pytest.raises(ValueError, match="both have the picture id 12"):
        written(both := vg.open("yolo", split=["train", "val"]), truth(both))


def test_parts_that_disagree_about_ids_are_refused(folder, source, tmp_path):
    content = json.loads((folder / "annotations/val.json").read_text())
    content["categories"][0]["name"], content["categories"][1]["name"] = "kind 7", "kind 3"
    shutil.copytree(folder / "val", tmp_path / "other/val")
    write_files(tmp_path / "other", {"annotations/val.json": json.dumps(content)})
    with pytest.raises(ValueError, match="different category ids"):
        vg.write_coco_results("results.json", vg.open([folder, tmp_path / "other"]), [])


def test_records_without_their_source_warn_that_labels_are_not_ids(source, caplog):
    written(records := list(source), truth(records))
    assert sum("no category ids" in message for message in caplog.messages) == 1


@pytest.mark.parametrize("part", ["masks", "keypoints"])
def test_ground_truth_is_not_written_as_predictions(source, part):
    def predicted(count, **more):
        boxes = np.tile(np.float32([5, 5, 50, 50]), (2, count, 1))
        own = {"boxes": boxes, "labels": np.zeros((2, count), int), "scores": np.ones((2, count))}
        return [batch | own | more for batch in truth(source, mask_stride=4, **{part: True})]

    with pytest.raises(ValueError, match=f"The {part} are still the ground truth's"):
        written(source, predicted(4))
    for count, rows in ((6, written(source, predicted(6))), (4, written(source, predicted(4, **{part: None})))):
        assert [list(row) for row in rows] == [["image_id", "category_id", "bbox", "score"]] * count * len(source)
    own = {"masks": np.ones((2, 4, 48, 48), bool), "keypoints": np.ones((2, 4, 17, 3))}[part]
    for batches in (predicted(4, **{part: own}), predicted(4, is_instance=None)):
        assert [len(row) for row in written(source, batches)] == [5] * 4 * len(source)


def test_exact_masks_beside_inexact_boxes_are_predictions(source):
    exact = truth(source, masks=True)
    rows = written(source, [batch | {"boxes": batch["boxes"] + 1} for batch in exact])
    assert [row["segmentation"] for row in rows] == [row["segmentation"] for row in written(source, exact)]


@pytest.mark.parametrize(("shape", "size"), [((25, 37), 64), ((32, 32), 32), ((10, 300), 256), ((100, 150), 8)])
def test_fine_patterns_are_not_taken_for_another_source(shape, size):
    noise, stripes = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), np.zeros((*shape, 3), np.uint8)
    stripes[:, ::2] = 255
    objects = vg.Instances([[0, 0, *shape[::-1]]], [0])
    source = [{"image": image, "instances": objects} for image in (noise, stripes)]
    assert len(written(source, truth(source, size))) == 2


def test_one_box_with_crossed_corners_is_written_empty():
    rows = one_picture(boxes=[[30, 20, 28, 50]] + [[2, 2, 8, 8]] * 4, labels=[0] * 5, scores=[1] * 5)
    assert rows[0]["bbox"] == [15, 10, 0, 15]


def test_the_index_and_the_mapping_are_all_that_boxes_need(source):
    keys = "index", "original_size", "original_from_image", "boxes", "labels", "scores"
    assert written(source, [{key: each[key] for key in keys} for each in truth(source)]) == written(
        source, truth(source)
    )


def centres(boxes):
    return np.concatenate([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], axis=-1)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        ("boxes", lambda boxes: boxes / 192, "fractions"),
        ("boxes", centres, "corners reversed"),
        ("boxes", lambda boxes: boxes * np.nan, "boxes of record 0 are not finite"),
        ("boxes", lambda boxes: boxes[:, :3], r"boxes must be \(2, 4, 4\)"),
        ("scores", lambda scores: None, r"lacks \['scores'\]"),
        ("scores", lambda scores: scores[..., None], r"scores must be \(B, Q\)"),
        ("labels", lambda labels: labels + 1, "label 3 is predicted for record 0, and the source has 3 classes"),
        ("labels", lambda labels: labels - 3, "label -3"),
        ("labels", lambda labels: labels * 1.0, "labels must be integers"),
        ("masks", lambda masks: masks * 0.8 + 0.1, "For probabilities"),
        ("masks", lambda masks: masks * np.nan, "hold NaN"),
        ("masks", lambda masks: masks[:, :3], r"masks must be \(2, 4, h, w\)"),
        ("original_from_image", lambda matrix: matrix.astype(np.float16), "rounded to 16 bits"),
        ("original_from_image", lambda matrix: matrix * (-1, 1, 1), "swaps its keypoints"),
    ],
)
def test_mistakes_are_refused_and_leave_the_old_file(source, tmp_path, key, spoil, message):
    (tmp_path / "results.json").write_text("old")
    with pytest.raises(ValueError, match=message):
        written(source, [batch | {key: spoil(batch[key])} for batch in truth(source, masks=True, keypoints=True)])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_batches_of_another_source_are_refused(source):
    for other, batches, message in [
        (source[:2], truth(source), "has record 2, and the source has 2"),
        (source, truth(source[1:]), "140x90 in the source and 100x150 in the batch"),
        (source[[0, 3]], truth(source[[0, 4]], normalize="clip"), "is not the source's 'val/3.jpg'"),
        (source, truth(source) * 2, "comes twice"),
    ]:
        with pytest.raises(ValueError, match=message):
            written(other, batches)
    with pytest.raises(FileNotFoundError, match="folder"):
        vg.write_coco_results("absent/results.json", source, iter(pytest.fail, None))
