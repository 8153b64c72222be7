"""Rotation and shear move every field together, and colour changes reach clips and sets."""

import numpy as np
import PIL.Image
import pytest
import scipy.ndimage

import viewgrain as vg
from support import difference, encode, render, texture
from viewgrain import transforms as T

HEIGHT, WIDTH = 90, 140
PICTURE = texture(HEIGHT, WIDTH)
CENTRES = np.stack(np.meshgrid(np.arange(WIDTH), np.arange(HEIGHT)), axis=-1) + 0.5
POSE = np.array([[0, 0, 1, 2], [1, 0, 0, -1], [0, 1, 0, 3], [0, 0, 0, 1.0]])
K = [[120, 0, 66], [0, 110, 49], [0, 0, 1]]
MOVES = [
    [T.RandomAffine(170)],
    [T.RandomResizedCrop((70, 100), scale=(0.5, 1)), T.RandomAffine(30, shear=20, translate=0.1, scale=(0.8, 1.3))],
    [T.RandomAffine(shear=25), T.Flip(allow_posed=True), T.Pad(5), T.RandomAffine(40), T.Resize((120, 100))],
    [T.RandAugment(2, ops=["Rotate", "ShearX", "ShearY"], op_probability=1)],
]


@pytest.mark.parametrize("degrees", [17, 90, -140])
def test_a_rotation_equals_pillows(degrees):
    view = vg.View(image=vg.Image(encode(PICTURE)), mask=vg.Mask(PICTURE[..., 0]))
    sample = render(view, T.RandomAffine((degrees, degrees), fill=(9, 99, 199), mask_fill=7))
    image = PIL.Image.fromarray(PICTURE).rotate(degrees, PIL.Image.BILINEAR, fillcolor=(9, 99, 199))
    mask = PIL.Image.fromarray(PICTURE[..., 0]).rotate(degrees, fillcolor=7)
    assert difference(sample["image"], np.asarray(image)).max() <= 2
    assert (sample["mask"] != np.asarray(mask)).mean() < 0.002  # Pillow's positions have 16 fractional bits.


def test_a_crop_that_is_turned_shows_nothing_beyond_itself_and_is_antialiased():
    stripes = np.full((400, 600, 3), 255, np.uint8)
    stripes[100:300, 150:450, :] = np.arange(300)[:, None] % 2 * 200
    view = vg.View(image=vg.Image(stripes), depth=vg.Depth(stripes[..., 0] + 1.0))
    sample = render(view, T.CenterCrop((200, 300)), T.RandomAffine((33, 33), fill=100), T.Resize((40, 60)))
    inner = scipy.ndimage.binary_erosion(sample["depth"] > 0, iterations=2)
    assert inner.mean() > 0.5
    assert abs(sample["image"][inner] - 100.0).max() <= 4  # A tent five pixels wide leaves 1/25 of the stripes.
    assert set(np.unique(sample["depth"])) == {0, 1, 201}
    assert (sample["image"][sample["depth"] == 0] == 100).all()


@pytest.mark.parametrize("distortion", [None, {"k1": 0.1, "p1": 0.02, "p2": -0.03}, {"k1": 0.05, "fisheye": 1}])
@pytest.mark.parametrize("steps", MOVES, ids=range(len(MOVES)))
def test_depth_and_the_camera_still_give_each_pixels_point(steps, distortion):
    camera, depth = vg.Camera(K, POSE, distortion=distortion), 2 + CENTRES @ (0.01, 0.004)
    world = camera.unproject(CENTRES, depth)
    for seed in range(3):
        view = vg.View(image=vg.Image(PICTURE), depth=vg.Depth(depth), world=vg.Mask(world), camera=camera)
        sample = render(view, *steps, seed=seed)
        moved = vg.Camera(sample["K"], sample["world_from_camera"], distortion=sample.get("distortion"))
        rows, columns = np.nonzero(sample["depth"])
        points, rotation = sample["world"][rows, columns], moved.world_from_camera[:3, :3]
        assert len(rows) > 2000
        assert abs(moved.project(points) - np.column_stack([columns, rows]) - 0.5).max() < 1.4
        assert abs((moved.project(points) - np.column_stack([columns, rows]) - 0.5).mean(axis=0)).max() < 0.05
        np.testing.assert_allclose((points - POSE[:3, 3]) @ rotation[:, 2], sample["depth"][rows, columns], atol=1e-5)
        np.testing.assert_allclose(rotation @ rotation.T, np.eye(3), atol=1e-6)
        assert (moved.K[1, 0], np.linalg.det(rotation)) == (0, pytest.approx(1))


@pytest.mark.parametrize("steps", MOVES, ids=range(len(MOVES)))
def test_a_box_a_mask_points_and_flow_stay_on_their_pixels(steps):
    mask, corners = np.zeros((HEIGHT, WIDTH), np.uint8), np.array([[60, 38], [82, 38], [82, 52], [60, 52]])
    mask[38:52, 60:82] = 1
    fields = {"mask": vg.Mask(mask), "box": vg.Boxes([[60, 38, 82, 52], [9, 9, 9, 30]]), "corners": vg.Points(corners)}
    flow = vg.Flow(np.tile(np.float32([22, 14]), (HEIGHT, WIDTH, 1)))  # From the first corner to the third.
    for seed in range(3):
        picture = vg.Image(np.repeat(mask[..., None] * 255, 3, axis=2))
        sample = render(vg.View(fields, image=picture, flow=flow), *steps, seed=seed)
        rows, columns = np.nonzero(sample["mask"])
        assert (sample["image"][rows, columns, 0] > 128).mean() > 0.95
        np.testing.assert_allclose([columns.mean() + 0.5, rows.mean() + 0.5], sample["corners"].mean(axis=0), atol=0.6)
        np.testing.assert_allclose(
            sample["flow"][rows[0], columns[0]], sample["corners"][2] - sample["corners"][0], atol=1e-3
        )
        (box, empty), tight = sample["box"], [*sample["corners"].min(axis=0), *sample["corners"].max(axis=0)]
        assert (np.subtract(box, tight) * (1, 1, -1, -1) < 1e-3).all()
        assert np.prod(empty[2:] - empty[:2]) == 0
        if sum(isinstance(step, T.RandomAffine) for step in steps) == 1:
            np.testing.assert_allclose(box, tight, atol=1e-3)


def test_what_cannot_be_turned_is_refused(poses, tmp_path):
    sprites = vg.open(vg.sample_data("sprites", tmp_path / "sprites"))
    plain = vg.View(image=vg.Image(PICTURE), normals=np.ones((HEIGHT, WIDTH, 3)))
    for view, message in (
        (vg.open(poses)[0], "'rotation' and 'translation'"),
        (sprites[0], "no rotation"),
        (plain, "normals"),
    ):
        with pytest.raises(ValueError, match=message):
            render(view, T.RandomAffine((10, 20)))
    with pytest.raises(ValueError, match="shear must"):
        T.RandomAffine(shear=90)


COLOURS = [
    lambda **options: T.ColorJitter(0.5, 0.5, 0.5, 0.1, **options),
    T.GaussianBlur,
    lambda **options: T.RandomErasing(1, **options),
    lambda **options: T.RandAugment(3, op_probability=1, geometric=False, **options),
    T.pose.AugmentColour,
]
IMAGE = vg.Image(PICTURE)
THREE_PICTURES = {
    "a clip": (vg.View(image=vg.Clip([PICTURE] * 3)), lambda result: render(result)["image"]),
    "a rendered clip": ({"image": np.stack([PICTURE] * 3)}, lambda result: result["image"]),
    "a set": (
        {"context": [vg.View(image=IMAGE), None], "target": [vg.View(image=IMAGE)] * 2, "index": 0},
        lambda result: [render(view)["image"] for view in (result["context"][0], *result["target"])],
    ),
    "a stacked set": (
        {"context": {"image": PICTURE[None]}, "target": {"image": np.stack([PICTURE] * 2)}},
        lambda result: [*result["context"]["image"], *result["target"]["image"]],
    ),
}


@pytest.mark.parametrize("name", THREE_PICTURES)
@pytest.mark.parametrize("make", COLOURS, ids=lambda make: type(make()).__name__)
def test_colours_are_shared_or_drawn_in_turn(make, name):
    sample, pictures_of = THREE_PICTURES[name]
    rng = np.random.default_rng(1)
    in_turn = [make().random_map({"image": PICTURE}, rng)["image"] for _ in range(3)]
    assert len({picture.tobytes() for picture in (PICTURE, *in_turn)}) == 4
    for shared, expected in ((True, [in_turn[0]] * 3), (False, in_turn)):
        np.testing.assert_array_equal(
            pictures_of(make(shared=shared).random_map(sample, np.random.default_rng(1))), expected
        )


def test_colours_need_their_field():
    with pytest.raises(KeyError, match="no field 'image'"):
        T.Solarize().random_map({"context": [{"img": PICTURE}]}, np.random.default_rng(0))
