"""`show`, `check` and `info` on objects and class masks."""

import json
import shutil

import numpy as np
import pytest

import viewgrain as vg
from support import real, take, texture
from viewgrain.commands.info import describe, to_text
from viewgrain.drawing import legend, lettering
from viewgrain.drawing.legend import colour_of
from viewgrain.grain_sources import Catalog, Source

NAMES = "cat", "kayısı", "犬\x1b[2J\n"  # noqa: RUF001
SIZE = 100, 150


class Annotated(Source):
    def __init__(self, records, **catalog):
        self.records, self.facts = records, catalog

    def __len__(self):
        return len(self.records)

    def read(self, index):
        return vg.View(image=vg.Image(texture(*SIZE, index) // 2), **self.records[index])

    def describe(self):
        return Catalog(len(self), class_names=NAMES, **self.facts)


def triangles(boxes):
    return [[[x0, y0, x1, y0, x0, y1]] for x0, y0, x1, y1 in boxes]


BOXES = np.array([[90.0, 30, 140, 70], [30, 50, 70, 95]])


def objects(boxes=BOXES, labels=(1, 2), masks=True, **options):
    return {"instances": vg.Instances(boxes, labels, masks=triangles(BOXES) if masks is True else masks, **options)}


def classes(value=2):
    mask = np.zeros(SIZE, np.uint8)
    mask[30:70, 90:140], mask[80:, :60] = value, 255
    return {"mask": vg.Mask(mask, fill=255)}


@pytest.fixture
def lettered(monkeypatch):
    """The names that were written on pictures or in the legend."""
    names = []
    monkeypatch.setattr(legend, "lettered", lambda text, size: names.append(text) or lettering.lettered(text, size))
    return names


def panel(sheet, top, side):
    """A picture at the sheet's left, with a function that gives the place of one of the source's pixels in it."""
    scale = side / SIZE[1]
    picture = np.asarray(sheet)[top : top + round(SIZE[0] * scale), 6 : 6 + side]
    return picture, lambda x, y: (round(y * scale), round(x * scale))


def sheets(source, ds):
    batches = vg.batches(ds, 1, workers=0)
    yield vg.show(source), 40, 303
    for shown in (ds, batches, batches.map(dict)):
        yield vg.show(shown), 6, 294
    yield vg.show(take(batches, 1)[0], class_names=NAMES), 6, 294


def test_objects_lie_on_the_picture_with_their_names(lettered):
    points = [[[130, 60, 2]], [[0, 0, 0]]]
    source = Annotated([objects(is_crowd=[False, True], keypoints=points)])
    ds = vg.recipes.detection(
        source, (200, 300), max_instances=5, masks=True, keypoints=True, train=False, mask_stride=2
    )
    for sheet, top, side in sheets(source, ds):
        picture, at = panel(sheet, top, side)
        is_own, is_crowds = ((picture == colour_of(label)).all(axis=-1) for label in (1, 2))
        y, x = np.nonzero(is_own[at(0, 31)[0] :])  # Below its name.
        np.testing.assert_allclose([x.min(), y.max() + at(0, 31)[0], x.max()], [at(90, 0)[1], *at(140, 70)], atol=1)
        for edge, share in ((is_own[:, at(140, 0)[1] - 1], 1), (is_crowds[:, at(70, 0)[1] - 1], 0.5)):
            assert edge[at(0, 55)[0] : at(0, 69)[0]].mean() == pytest.approx(share, abs=0.1)
        assert picture[at(100, 40)][2] > picture[at(100, 40)][0] // 2 + 70  # The mask is tinted blue.
        assert picture[at(135, 45)].max() < 128  # The rest of its box is not.
        assert picture[at(125, 55)[0] : at(135, 65)[0], at(125, 55)[1] : at(135, 65)[1]].min(axis=-1).max() > 200
        assert picture[1:5, 1:5].max() < 128  # Padding and unlabelled keypoints lie at the corner.
        crowds = f"{NAMES[2]} (crowd)", "crowd, or ignored by scores"
        assert set(lettered) == {NAMES[1], f"1 {NAMES[1]}", f"2 {NAMES[2]}", *crowds}
        lettered.clear()


def test_predictions_are_drawn_by_their_scores(lettered):
    ds = vg.recipes.detection(Annotated([objects()]), 150, max_instances=3, masks=True, train=False)
    (batch,) = take(vg.batches(ds, 1, workers=0))
    for count in (3, 4):
        boxes, scores = np.float32([[[10, 20, 50, 60]] * count]), np.float32([[0] * (count - 1) + [0.75]])
        vg.show(batch | {"boxes": boxes, "labels": np.arange(count)[None], "scores": scores})
        assert lettered == [f"class {count - 1} 0.75", f"class {count - 1}"]
        lettered.clear()


def test_classes_are_tinted_and_ignored_pixels_striped(lettered):
    source = Annotated([classes()], about={"class_masks": True})
    for sheet, top, side in sheets(source, vg.recipes.segmentation(source, SIZE, train=False, base_size=None)):
        below = top + round(side / 1.5) + 24
        (plain, at), (tinted, _) = panel(sheet, top, side), panel(sheet, below, side)
        for label, place in ((2, at(93, 33)), (2, at(137, 67)), (0, at(87, 33)), (0, at(63, 95))):
            np.testing.assert_allclose(tinted[place], 0.4 * plain[place] + 0.6 * np.array(colour_of(label)), atol=1)
        assert np.unique(tinted[at(0, 82)[0] : -1, 1 : at(58, 0)[1]]).tolist() == [40, 235]
        assert set(lettered) == {NAMES[0], NAMES[2], f"0 {NAMES[0]}", f"2 {NAMES[2]}", "ignored pixels"}
        lettered.clear()


@pytest.mark.parametrize("names", [("ı", "ş"), ("犬", "猫"), ("ж", "ю"), ("\x1b", "\n")])  # noqa: RUF001
def test_names_in_any_script_can_be_told_apart(names):
    one, other = (bytes(font.getmask(text)) for text, font in (lettering.lettered(name, 12) for name in names))
    assert one != other
    assert all(lettering.lettered(name, 12)[0].isprintable() for name in names)


def checked(capsys, records, **catalog):
    return vg.check(Annotated(records, **catalog)), capsys.readouterr().out


def test_good_annotations_pass_and_harmless_ones_are_mentioned(capsys):
    flat = objects([[5, 5, 5, 20], [-1, -2, 152, 101]], masks=None)
    partly = objects(masks=[triangles(BOXES)[0], None])
    thin = objects([[10, 20.1, 90, 20.6]], [0], [[[10, 20.1, 90, 20.1, 90, 20.6]]])
    passed, said = checked(capsys, [objects(), objects(BOXES + 1.5), flat, partly, objects([], [], []), thin])
    assert passed
    assert "9 in all, and at most 2" in said
    assert "1 box(es) have no area, and every recipe drops them, as in '2'" in said
    assert "1 have no mask, which masks=True refuses, as in '3'" in said


SIDES = BOXES[:, 2:] - BOXES[:, :2]


@pytest.mark.parametrize(
    ("wrong", "fault", "cause"),
    [
        (objects(BOXES / (150, 100, 150, 100)), "within the first pixel", "fractions"),
        (objects(BOXES + np.pad(BOXES[:, :2], ((0, 0), (2, 0))), masks=None), "outside the picture", "xyxy, and were"),
        (objects([[20, 10, 30, 40]], [0], triangles([[20, 10, 50, 50]])), "apart from its mask", "xywh, and were"),
        (objects(BOXES[:, [1, 0, 3, 2]], masks=None), "outside the picture, which is 150x100", "turned"),
        (objects(BOXES[:, [1, 2, 3, 0]] * (1, -1, 1, -1) + (0, 150, 0, 150)), "outside the picture", "turned"),
        (objects(BOXES + np.tile(SIDES, 2) / 2), "outside the picture", "centres were read as their corners"),
        (
            objects(BOXES[::-1]),
            "(30, 50, 70, 95) (and 1 more) is apart from its mask, which lies at (90, 30",
            "shifted",
        ),
        (objects(masks=triangles(BOXES / 150)), "has no pixel in the picture", "no usual mistake"),
        (objects(labels=[1, 3]), "label 3, and the classes are 0 to 2", "count from 1"),
        (objects(keypoints=[[[0.7, 0.4, 2]] * 2] * 2), "keypoints of the box (90, 30, 140, 70) are all far", "Correct"),
        (objects(masks=[[[1, 2, 3]]] * 2), "no list of polygons", "Give each mask"),
    ],
)
def test_wrong_objects_fail_with_their_record_and_cause(capsys, wrong, fault, cause):
    passed, said = checked(capsys, [objects(), wrong, objects()])
    assert not passed
    assert said.startswith("record 1")
    assert fault in said.splitlines()[0]
    assert cause in said
    assert "1 of 3 records are bad" in said


def test_a_small_shift_of_all_boxes_fails(capsys):
    passed, said = checked(capsys, [objects(BOXES - 6)] * 3)
    assert not passed
    assert "boxes do not fit their masks" in said
    assert "good" not in said


def test_mask_values_must_be_classes_or_ignored(capsys):
    has_mask = np.array([True] * 4 + [False])
    assert checked(capsys, [classes()] * 4 + [{}], columns={"has_mask": has_mask})[0]
    assert "lacks 'mask'" in checked(capsys, [classes()] * 4 + [{}])[1]
    passed, said = checked(capsys, [classes(), classes(3)])
    assert not passed
    assert said.startswith("record 1")
    assert "holds 3, which is none of the 3 classes, nor 255" in said


def test_info_counts_objects_and_masks():
    facts = describe(Annotated([objects() | classes(), objects(BOXES[:1], [0], None, is_crowd=[True]) | classes()]))
    text = to_text(json.loads(json.dumps(facts)))
    assert "3 in 2 sampled records, at most 2 in one, with boxes, masks, crowds" in text
    assert "class numbers for 2 records; 255 is ignored" in text


@pytest.mark.slow
def test_real_folders_pass():
    coco, others = "coco coco_panoptic panopticapi lvis roboflow_coco", "voc voc_bccd yolo_coco8 yolo_polygons"
    others += " yolo_darknet yolo_roboflow ade20k/ADEChallengeData2016 colour_masks/corridor"
    assert [name for name in f"{coco} {others}".split() if not vg.check(real(name))] == []


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda x, y, w, h: [x + 8, y, w, h], "do not fit their masks"),
        (lambda x, y, w, h: [y, x, h, w], "x and y are swapped"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "xyxy, and were read as xywh"),
    ],
)
def test_spoilt_copies_of_real_files_fail(tmp_path, capsys, spoil, said):
    shutil.copytree(real("coco/train2017"), tmp_path / "train2017")
    content = json.loads(real("coco/annotations/instances_train2017.json").read_text())
    for each in content["annotations"]:
        each["bbox"] = spoil(*each["bbox"])
    (tmp_path / "instances_train2017.json").write_text(json.dumps(content))
    assert not vg.check(tmp_path)
    assert said in capsys.readouterr().out
