"""`recipes.detection`, and the steps that frame its pictures."""

import cv2
import numpy as np
import pytest

import viewgrain as vg
from support import assert_same, difference, encode, render, take, texture
from viewgrain import transforms as T
from viewgrain.grain_sources import Catalog, Source

SIZES = [(90, 120), (130, 70), (64, 200), (100, 101)]
COLOURS = np.array([[255, 0, 0], [0, 255, 0], [0, 0, 255]], np.uint8)


def record(number):
    """Three diamonds side by side, each in its label's colour. The last is a crowd, and picture 3 has none."""
    height, width = SIZES[number]
    picture, (y, x) = texture(height, width, number) // 2 + 64, np.indices((height, width)) + 0.5
    centres = np.array([[width * (2 * n + 1) / 6, height * (n + 1.5) / 5] for n in range(3)])[: 3 * (number < 3)]
    radii = np.array([width / 6.5, height / 4])
    for centre, colour in zip(centres, COLOURS, strict=False):
        picture[abs(x - centre[0]) / radii[0] + abs(y - centre[1]) / radii[1] < 1] = colour
    corners = centres[:, None] + radii * [[-1, 0], [1, 0], [0, -1], [0, 1]]
    objects = vg.Instances(
        np.concatenate([centres - radii, centres + radii], axis=1),
        np.arange(len(centres)),
        masks=[[ring[[0, 2, 1, 3]]] for ring in corners],
        keypoints=np.concatenate([(corners + centres[:, None]) / 2, np.full((len(centres), 4, 1), 2)], axis=2),
        flip_order=[1, 0, 2, 3],
        is_crowd=np.arange(len(centres)) == 2,
    )
    return {"image": encode(picture), "instances": objects}


SOURCE = [record(number) for number in range(4)]


def rows(ds, count):
    (batch,) = take(vg.batches(ds, count), 1)
    return [{key: value[row] for key, value in batch.items()} for row in range(count)]


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("preset", ["lsj", "detr"])
def test_everything_lies_on_its_object(preset, train):
    ds = vg.recipes.detection(SOURCE, (200, 240), preset, 5, masks=True, keypoints=True, train=train)
    seen = 0
    for row in rows(ds, 24 if train else 4):
        real, shown = row["is_instance"], row["pixel_mask"]
        assert (row["labels"][~real] == -1).all()
        assert not any(map(np.any, (row["masks"][~real], row["boxes"][~real], row["masks"] & ~shown)))
        assert row["is_crowd"].tolist() == [False, False, not train and row["index"] < 3, False, False]
        height, width = shown[:, 0].sum(), shown[0].sum()
        assert shown.sum() == height * width
        assert (row["image"][~shown] == (128 if preset == "lsj" else (124, 116, 104))).all()
        for box, label, mask, points in zip(
            *(row[k][real] for k in ("boxes", "labels", "masks", "keypoints")), strict=True
        ):
            painted = row["image"][..., label].astype(int) - np.delete(row["image"], label, 2).max(axis=2) > 127
            if painted.sum() > 400:
                seen += 1
                assert (painted & mask).sum() > 0.88 * (painted | mask).sum()
                left, top, wide, high = cv2.boundingRect(mask.astype(np.uint8))
                slack = box - [left, top, left + wide, top + high]
                assert not slack.any() if train and preset == "lsj" else (slack * [-1, -1, 1, 1] > -0.51).all()
                x, y, _ = points[points[:, 2] > 0].astype(int).T
                assert painted[y.clip(0, height - 1), x.clip(0, width - 1)].all()
                assert not points[:2, 2].all() or points[0, 0] < points[1, 0]  # Mirrored or not.
    assert seen > 7


@pytest.mark.parametrize("preset", ["lsj", "detr"])
def test_the_matrix_maps_back_to_the_original(preset):
    for row in rows(vg.recipes.detection(SOURCE, 300, preset, augment=[T.RandomAffine(20)]), 12):
        original = render(vg.View(image=vg.Image(SOURCE[row["index"]]["image"])))["image"]
        assert row["original_size"].tolist() == list(original.shape[:2])
        y, x = np.nonzero(row["pixel_mask"])
        x0, y0, _ = row["original_from_image"] @ [x + 0.5, y + 0.5, np.ones(len(x))]
        assert min(x0.min(), y0.min(), original.shape[1] - x0.max(), original.shape[0] - y0.max()) > -1e-3
        errors = [
            difference(np.roll(original, shift, (0, 1))[y0.astype(int), x0.astype(int)], row["image"][y, x]).mean()
            for shift in ((0, 0), (0, 1), (0, -1), (1, 0), (-1, 0))
        ]
        assert errors[0] < min(errors[1:])


def test_batches_are_the_samples_on_any_number_of_hosts():
    ds = vg.recipes.detection(SOURCE, 48, masks=True, keypoints=True, mask_stride=4, max_instances=3)
    halves = [take(vg.batches(ds, 6, shard=(host, 2)), 2)[1] for host in (0, 1)]
    for key, value in ds[6].items():
        joined = np.concatenate([half[key] for half in halves])
        np.testing.assert_array_equal(joined, [ds[position][key] for position in range(6, 12)])
        assert joined.shape == (6, *value.shape)
    assert halves[0]["masks"].shape == (3, 3, 12, 12)


def test_evaluation_refuses_to_cut_objects_and_training_chooses_among_them():
    with pytest.raises(ValueError, match="3 objects, and max_instances is 2"):
        take(vg.batches(vg.recipes.detection(SOURCE, 32, max_instances=2, train=False), 4, on_error="replace"))
    ds = vg.recipes.detection(SOURCE[:1], 400, "detr", max_instances=1)
    assert {ds[position]["labels"].item() for position in range(12)} == {0, 1}


def test_evaluation_warns_of_boxes_that_it_cannot_keep(caplog):
    objects = vg.Instances([[5, 5, 5, 20], [1, 2, 80, 70], [130, 0, 140, 9]], [0, 1, 2])
    ds = vg.recipes.detection([SOURCE[1], SOURCE[0] | {"instances": objects}], 32, max_instances=3, train=False)
    assert [sample["labels"].tolist() for sample in ds] == [[0, 1, 2], [1, -1, -1]]
    assert caplog.messages == ["Record 1 has 2 box(es) with no area inside its picture, which are left out."]


def test_a_part_that_the_dataset_lacks_is_named():
    boxes_only = [{"image": SOURCE[0]["image"], "instances": vg.Instances([[1, 2, 80, 70]], [0])}]
    for part in ("masks", "keypoints"):
        with pytest.raises(ValueError, match=f"have no {part}"):
            vg.recipes.detection(boxes_only, 32, **{part: True})[0]
    with pytest.raises(KeyError, match="'instances'"):
        vg.recipes.detection([{"image": SOURCE[0]["image"]}], 32)[0]


@pytest.mark.parametrize("train", [True, False])
def test_a_picture_without_objects_needs_no_masks(train):
    empty = [{"image": SOURCE[0]["image"], "instances": vg.Instances([], [])}]
    found = vg.recipes.detection(empty, 32, max_instances=2, masks=True, train=train)[0]["masks"]
    np.testing.assert_array_equal(found, np.zeros((2, 32, 32), bool), strict=True)


@pytest.mark.parametrize("preset", ["lsj", "detr"])
def test_shapes_stay_fixed_if_an_augmentation_enlarges_the_canvas(preset):
    ds = vg.recipes.detection(SOURCE, (40, 48), preset, 3, masks=True, augment=[T.Rotate(30, expand=True), T.Pad(9)])
    assert {row["masks"].shape for row in rows(ds, 12)} == {(3, 40, 48)}
    with pytest.raises(ValueError, match="augment must be a list"):
        vg.recipes.detection(SOURCE, 32, preset, augment=T.Pad(9))


class Partly(Source):
    """Records 0 and 1 have objects, 1 and 2 a mask of classes, and 3 nothing."""

    HAS = (("instances", (0, 1)), ("mask", (1, 2)))

    def __len__(self):
        return 4

    def read(self, index):
        fields = {"instances": SOURCE[index]["instances"], "mask": vg.Mask(np.ones(SIZES[index], np.uint8), fill=255)}
        return vg.View(image=vg.Image(SOURCE[index]["image"]), **{k: fields[k] for k, own in self.HAS if index in own})

    def describe(self):
        return Catalog(4, columns={f"has_{name}": np.isin(range(4), own) for name, own in self.HAS})


@pytest.mark.parametrize(("options", "used"), [({}, [0, 1]), ({"keep": "mask"}, [1]), ({"masks": True}, [1])])
def test_it_uses_the_records_that_have_all_it_needs(options, used):
    assert [each["index"] for each in vg.recipes.detection(Partly(), 32, train=False, **options)] == used


def test_a_split_without_annotations_can_be_predicted_but_not_trained_on():
    (row,) = rows(vg.recipes.detection(Partly()[3:], 202, masks=True, train=False), 1)
    assert sorted(row) == ["image", "index", "original_from_image", "original_size", "pixel_mask", "valid"]
    assert row["pixel_mask"].sum() == 200 * 202
    with pytest.raises(ValueError, match="None of the source's 1 records has its instances"):
        vg.recipes.detection(Partly()[3:], 32)


def warps(step, size, count=400):
    blank, rng = vg.View(image=vg.Image(np.zeros((*size, 3), np.uint8))), np.random.default_rng(0)
    return [step.random_map(blank, rng)["image"].pending for _ in range(count)]


def test_scale_jitter_is_uniform():
    sizes = np.array([warp.size for warp in warps(T.ScaleJitter(1024), (480, 640), 4000)])
    np.testing.assert_allclose(np.percentile(sizes[:, 1], [0, 25, 50, 100]) / 1024, [0.1, 0.575, 1.05, 2], atol=0.05)
    assert abs(sizes[:, 0] - 0.75 * sizes[:, 1]).max() < 1


def test_detrs_scales():
    found = warps(T.DetrResize(1333), (480, 640))
    assert {min(warp.size) for warp in found} == set(range(480, 801, 32))
    cropped = [warp for warp in found if not warp.only_resizes]
    assert 170 < len(cropped) < 230
    shares = np.array([warp.size[1] / warp.sx / 640 for warp in cropped])
    assert (384 / 800 - 1e-6 < shares.min() < 0.52, 0.97 < shares.max() < 1 + 1e-6) == (True, True)
    for size, canvas, expected in (
        ((480, 640), 1333, (800, 1067)),
        ((300, 1000), 1333, (400, 1333)),
        ((640, 480), (800, 1333), (800, 600)),
        ((480, 640), 400, (240, 320)),
    ):
        assert warps(T.DetrResize(canvas, random=False), size, 1)[0].size == expected


@pytest.mark.parametrize(
    ("step", "size"),
    [
        (T.ResizeToFit((40, 100)), (40, 22)),
        (T.ResizeToFit((40, 100), either_way=True), (74, 40)),
        (T.RandomCropAtMost((100, 100)), (100, 70)),
        (T.PadTo(multiple=32), (160, 96)),
        (T.PadTo((10, 100), multiple=(1, 8)), (130, 104)),
        (T.Rotate(30, expand=True), (148, 126)),
    ],
)
def test_the_sizes_that_steps_give(step, size):
    assert render(SOURCE[1], step)["image"].shape == (*size, 3)


def test_quarter_turns_and_padding_move_no_pixel_value():
    picture = texture(30, 50)
    given = vg.View(image=vg.Image(picture), mask=vg.Mask(picture[..., 0], fill=255), plain=vg.Mask(picture[..., 1]))
    for quarters in range(4):
        turned, expected = render(given, T.Rotate(90 * quarters, expand=True)), np.rot90(picture, quarters)
        assert_same([turned], [{"image": expected, "mask": expected[..., 0], "plain": expected[..., 1]}])
    padded, margins = render(given, T.PadTo(64, fill=9)), ((0, 34), (0, 14))
    np.testing.assert_array_equal(padded["image"], np.pad(picture, (*margins, (0, 0)), constant_values=9))
    np.testing.assert_array_equal(padded["mask"], np.pad(picture[..., 0], margins, constant_values=255))
    np.testing.assert_array_equal(padded["plain"], np.pad(picture[..., 1], margins))
    assert render(given, T.PadTo(64, mask_fill=0))["mask"][-1, -1] == 0
