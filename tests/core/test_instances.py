"""`vg.Instances`: drawing its masks, following every geometric step, and being stored."""

import json
import pickle

import matplotlib.path
import numpy as np
import pycocotools.mask
import pytest

import viewgrain as vg
from support import assert_same, encode, real, render, texture
from viewgrain import transforms as T
from viewgrain.core.fields.instances import flip_order_of
from viewgrain.core.serialising import deserialise, serialise

HEIGHT, WIDTH = 60, 80
PLACES = np.indices((HEIGHT, WIDTH))[::-1].transpose(1, 2, 0) + 0.5
OFF_EDGES = np.array([1e-6, 1e-8])
RINGS = [[[5, 6, 38, 9, 30, 31, 18, 20, 7, 33]], [[44, 30, 75, 35, 60, 55], [50, 8, 70, 8, 70, 20, 50, 20]]]
BOXES = [[5, 6, 38, 33], [44, 8, 75, 55]]
PERSON = ["nose", *(f"{side}_{part}" for part in ("eye", "ear", "shoulder") for side in ("left", "right"))]
STEPS = {
    "crop, then pad": [T.Crop((30, 41), top=12, left=20), T.Pad(9)],
    "enlarged and mirrored": [T.Resize((150, 170)), T.Flip()],
    "upside down": [T.Flip(direction="vertical"), T.PadTo(multiple=32)],
    "crop, then turn": [T.CenterCrop((36, 50)), T.Rotate(25, expand=True)],
    "sheared": [T.RandomAffine(20, shear=15, translate=0.1), T.RandomCrop((50, 60))],
    "RandAugment": [T.RandAugment(3, ops=["Rotate", "ShearX", "TranslateY"], op_probability=1)],
}


def view(objects, **more):
    return vg.View(image=vg.Image(texture(HEIGHT, WIDTH)), instances=objects, **more)


def inside(rings, points):
    """matplotlib's even-odd test."""
    paths = (matplotlib.path.Path(np.reshape(ring, (-1, 2))) for ring in rings)
    return np.any([path.contains_points(points.reshape(-1, 2)).reshape(points.shape[:2]) for path in paths], axis=0)


def rle(mask):
    return pycocotools.mask.encode(np.asfortranarray(mask, np.uint8))


MASKS = np.array([inside(rings, PLACES + OFF_EDGES) for rings in RINGS])


def in_form(form):
    segments = vg.Mask(encode((MASKS * np.uint8([7, 200])[:, None, None]).sum(axis=0, dtype=np.uint8)))
    masks = {"polygons": RINGS, "runs": list(map(rle, MASKS)), "arrays": MASKS, "segments": [7, 200]}[form]
    return vg.Instances(BOXES, [4, 1], masks=masks, segments=segments)


@pytest.mark.parametrize("mask", [[[1, 1, 4, 1, 4, 3, 1, 3]], {"size": [4, 5], "counts": "5220003"}])
def test_the_worked_rectangle(mask):
    expected = np.zeros((1, 4, 5), bool)
    expected[0, 1:3, 1:4] = True
    np.testing.assert_array_equal(vg.Instances([[1, 1, 4, 3]], [0], masks=[mask]).drawn_masks((4, 5)), expected)


def test_an_object_is_the_union_of_its_even_odd_polygons():
    rng = np.random.default_rng(0)
    for _ in range(30):
        rings = [rng.uniform(-20, 100, (rng.integers(3, 12), 2)) for _ in range(rng.integers(1, 4))]
        objects = vg.Instances([[0, 0, 1, 1]], [0], masks=[[[1, 2, 30, 40], *rings]])
        np.testing.assert_array_equal(objects.drawn_masks((HEIGHT, WIDTH))[0], inside(rings, PLACES))


def test_real_masks_match_pycocotools():
    whole = json.loads(real("coco/annotations/instances_train2017.json").read_text())
    sizes, overlaps = {each["id"]: (each["height"], each["width"]) for each in whole["images"]}, []
    for each in whole["annotations"]:
        size, given = sizes[each["image_id"]], each["segmentation"]
        ours = vg.Instances([[0, 0, 1, 1]], [0], masks=[given]).drawn_masks(size)[0]
        parts = pycocotools.mask.frPyObjects(given, *size)
        theirs = parts if each["iscrowd"] else pycocotools.mask.merge(parts)
        overlaps.append(pycocotools.mask.iou([rle(ours)], [theirs], [0]).item())
        assert not each["iscrowd"] or overlaps[-1] == 1
    assert (len(overlaps), np.median(overlaps) >= 0.99, min(overlaps) > 0.9) == (470, True, True)


@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("form", ["polygons", "runs", "arrays", "segments"])
def test_masks_and_boxes_go_where_the_pixels_go(form, steps):
    raster = vg.Mask(MASKS.transpose(1, 2, 0))
    sample = render(view(in_form(form), raster=raster), *steps)
    expected = sample["raster"].transpose(2, 0, 1)
    assert sample["labels"].tolist() == [4, 1]
    if form == "polygons":  # They have no steps along their edges.
        assert (sample["masks"] & expected).sum() > 0.92 * (sample["masks"] | expected).sum()
    else:
        np.testing.assert_array_equal(sample["masks"], expected)
    tight = render(view(in_form(form)), *steps, T.TightenBoxes())
    shows = sample["masks"].any(axis=(1, 2))
    for mask, loose, box in zip(sample["masks"][shows], sample["boxes"][shows], tight["boxes"], strict=True):
        rows, columns = np.nonzero(mask)
        assert box.tolist() == [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert (loose[:2] <= box[:2] + 1).all()
        assert (loose[2:] >= box[2:] - 1).all()


def test_polygons_are_drawn_at_the_output_size():
    masks = render(view(in_form("polygons")), T.Resize((420, 560)))["masks"]
    centres = (np.indices((420, 560))[::-1].transpose(1, 2, 0) + 0.5) / 7
    np.testing.assert_array_equal(masks, [inside(rings, centres + OFF_EDGES) for rings in RINGS])


def test_a_flip_and_a_crop_agree_about_an_edge_through_pixel_centres():
    diagonal = view(vg.Instances([[10, 10, 50, 50]], [0], masks=[[[10, 10, 50, 50, 10, 50]]]))
    whole = render(diagonal)["masks"]
    np.testing.assert_array_equal(render(diagonal, T.Flip())["masks"], whole[..., ::-1])
    np.testing.assert_array_equal(render(diagonal, T.Crop(40, top=3, left=7))["masks"], whole[:, 3:43, 7:47])


def test_what_a_crop_cut_off_does_not_come_back_in_the_padding():
    sample = render(view(in_form("polygons")), T.Crop((20, 25), top=0, left=0), T.PadTo((HEIGHT, WIDTH)))
    assert (sample["boxes"].tolist(), sample["labels"].tolist()) == ([[5, 6, 25, 20]], [4])
    assert sample["masks"].sum() == MASKS[0, :20, :25].sum() > 0


def test_tightening_drops_an_object_whose_box_alone_is_in_view():
    steps = T.Crop((6, 30), top=22, left=45), T.TightenBoxes()
    assert [len(render(view(in_form("polygons")), *steps[:count])["boxes"]) for count in (1, 2)] == [1, 0]


def test_undistortion_moves_masks_as_it_does_a_raster():
    camera = vg.Camera([[70, 0, 41], [0, 72, 29], [0, 0, 1]], np.eye(4), distortion=[-0.3, 0.05, 0, 0])
    given = view(in_form("polygons"), camera=camera, raster=vg.Mask(MASKS.transpose(1, 2, 0).astype(np.uint8)))
    sample = render(given, T.Undistort(), T.CenterCrop(50))
    np.testing.assert_array_equal(sample["masks"], sample["raster"].transpose(2, 0, 1))
    assert (sample["masks"] != MASKS[:, 5:55, 15:65]).any()


def person(**options):
    keypoints = [[[20, 10, 2], [25, 8, 2], [15, 8, 1], [70, 9, 2], [0, 0, 0], [30, 40, 2], [10, 40, 2]]]
    return view(vg.Instances([[5, 5, 75, 50]], [0], keypoints=keypoints, **options))


def test_a_flip_swaps_left_and_right_and_a_crop_marks_what_leaves():
    given = person(flip_order=flip_order_of(PERSON))
    flipped = [[60, 10, 2], [65, 8, 1], [55, 8, 2], [0, 0, 0], [10, 9, 2], [70, 40, 2], [50, 40, 2]]
    assert render(given, T.Flip())["keypoints"].tolist() == [flipped]
    cut = [[20, 12, 2], [25, 10, 2], [15, 10, 1], *[[0, 0, 0]] * 4]
    assert render(given, T.Crop((30, 40), top=0, left=0), T.Pad((2, 90, 0, 90)))["keypoints"].tolist() == [cut]
    half_turn = render(given, T.Flip(), T.Flip(direction="vertical"))["keypoints"]
    np.testing.assert_array_equal(half_turn, render(given, T.Rotate(180))["keypoints"])
    assert half_turn[0, 1].tolist() == [55, 52, 2]


def test_keypoints_without_an_order_refuse_a_flip_only_if_they_are_wanted():
    with pytest.raises(ValueError, match="which are left and right"):
        render(person(), T.Flip())
    assert "keypoints" not in render(person(), T.Flip(), T.PadInstances(2, keypoints=False))
    assert_same([render(person(), T.Flip(), T.Flip())], [render(person())])


@pytest.mark.parametrize(
    ("names", "order"),
    [
        (PERSON, [0, 2, 1, 4, 3, 6, 5]),
        (["LShoulder", "Neck", "RShoulder"], [2, 1, 0]),
        (["eye_l", "eye_r", "Front Left Paw", "Front Right Paw"], [1, 0, 3, 2]),
        (["1", "2", "3"], None),
        (["left_eye", "right_eye", "left_ear"], None),
    ],
)
def test_the_order_in_a_mirror_comes_from_the_names(names, order):
    assert flip_order_of(names) == order


def test_padding_and_other_names():
    sample = render(view(vg.Instances([], []), hands=in_form("runs")), T.PadInstances(3, mask_stride=7))
    assert sample["labels"].tolist() == [-1] * 3
    assert not sample["is_instance"].any()
    assert (sample["hands_labels"].tolist(), sample["hands_is_instance"].tolist()) == ([4, 1, -1], [1, 1, 0])
    assert sample["hands_boxes"].tolist() == [*BOXES, [0] * 4]
    rows, columns = (((np.arange(n) + 0.5) * side / n + 1e-6).astype(int) for n, side in ((9, HEIGHT), (12, WIDTH)))
    np.testing.assert_array_equal(sample["hands_masks"], [*MASKS[:, rows][..., columns], np.zeros((9, 12))])


@pytest.mark.parametrize("steps", [[], [T.Flip()], [T.Resize((33, 47))], STEPS["crop, then turn"]])
@pytest.mark.parametrize("form", ["polygons", "segments"])
def test_what_is_stored_renders_alike(form, steps):
    given = view(in_form(form).taken([1, 0]), people=person(flip_order=[0, 2, 1, 4, 3, 6, 5])["instances"])
    for step in steps:
        given = step.map(given)
    stored = serialise(fields := {name: given[name] for name in ("instances", "people")})
    assert serialise(deserialise(stored)) == stored
    for copy in (deserialise(stored), pickle.loads(pickle.dumps(fields))):
        assert_same([render(given.replace(copy), T.Flip())], [render(given, T.Flip())])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"boxes": [[30, 20, 10, 5]]}, "reversed"),
        ({"boxes": [[0, 0, np.nan, 5]]}, "finite boxes"),
        ({"boxes": [0, 0, 5, 5]}, r"\(N, 4\)"),
        ({"labels": ["cat"]}, "class numbers"),
        ({"labels": [1, 2]}, "labels must be"),
        ({"keypoints": [[[1, 2]]]}, "keypoints must"),
        ({"keypoints": np.ones((1, 2, 3)), "flip_order": [1, 1]}, "flip_order must"),
    ],
)
def test_wrong_arguments_are_refused(options, words):
    with pytest.raises(ValueError, match=words):
        vg.Instances(**{"boxes": [[0, 0, 5, 5]], "labels": [0]} | options)


@pytest.mark.parametrize(
    ("masks", "words"),
    [
        ([], "0 masks for 1 boxes"),
        ([[1, 1, 9, 1, 9, 9]], "no list of polygons"),
        ([[[1, 1, 9, 1, 9, 9, 4]]], "no list of polygons"),
        ([[[1, 1, 9, 1, 9, np.inf]]], "not finite"),
        ([{"size": [HEIGHT, WIDTH], "counts": [5, 5]}], "do not fill"),
        ([rle(MASKS[0].T)], "is 60x80, but its view is 80x60"),
        ([3], "the shape"),
        ([None], "a box but no mask"),
    ],
)
def test_a_bad_mask_is_a_bad_record(masks, words):
    with pytest.raises(vg.DataError, match=rf"a\.json.*{words}"):
        render(view(vg.Instances([[0, 0, 9, 9]], [0], masks=masks, origin="a.json")), T.PadInstances(2, masks=True))


@pytest.mark.parametrize("steps", STEPS.values(), ids=STEPS)
def test_run_lengths_are_drawn_as_a_raster_is_wherever_they_lie(steps):
    masks = np.zeros((7, HEIGHT, WIDTH), bool)
    masks[0, :9, :7] = masks[1, -5:, -1] = masks[2, 20:41, 30:50:3] = masks[3, :, 40] = masks[4, 30, 41] = masks[5] = 1
    objects = vg.Instances([[0, 0, WIDTH, HEIGHT]] * 7, range(7), masks=list(map(rle, masks)))
    given = view(objects, raster=vg.Mask(masks.transpose(1, 2, 0)))
    found, tight = render(given, *steps), render(given, *steps, T.TightenBoxes())
    np.testing.assert_array_equal(found["masks"], found["raster"].transpose(2, 0, 1))
    places = [np.argwhere(mask.T) for mask in found["masks"] if mask.any()]
    assert tight["boxes"].tolist() == [[*each.min(axis=0), *each.max(axis=0) + 1] for each in places]


def test_a_list_of_points_is_one_polygon():
    points = np.reshape(RINGS[0], (-1, 2)).tolist()
    np.testing.assert_array_equal(vg.Instances(BOXES[:1], [0], masks=[points]).drawn_masks((HEIGHT, WIDTH)), MASKS[:1])


def test_keypoints_on_the_edge_survive_any_resize():
    corners = view(vg.Instances(BOXES[:1], [0], keypoints=[[[0, 0, 2], [WIDTH, HEIGHT, 1]]], flip_order=[0, 1]))
    for side in range(1, 100):
        found = T.Resize((side, 7 * side)).map(corners)["instances"].keypoints
        np.testing.assert_allclose(found, [[[0, 0, 2], [7 * side, side, 1]]])


def test_objects_in_a_list_keep_their_keys():
    (found,) = render(vg.View(image=vg.Image(texture(HEIGHT, WIDTH)), sets=[in_form("runs")]))["sets"]
    assert sorted(found) == ["boxes", "is_crowd", "labels", "masks"]


def test_a_clip_keeps_one_choice_of_its_objects():
    objects = vg.Instances([[1, 1, 9, 9]] * 20, range(20))
    padded = T.PadInstances(3, drop_excess=True).random_map(view(vg.Clip([objects] * 4)), np.random.default_rng(0))
    assert len({tuple(frame.labels) for _ in range(2) for frame in padded["instances"]}) == 1


def test_batching_unpadded_objects_names_the_step():
    ds = vg.stream([view(in_form("runs")), view(in_form("runs").taken([0]))], [T.Render()], train=False)
    with pytest.raises(ValueError, match="PadInstances"):
        list(vg.batches(ds, 2))
