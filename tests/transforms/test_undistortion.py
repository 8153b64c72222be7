"""An undistorted view shows only what its lens saw, through the K that it reports. OpenCV is the oracle."""

import cv2
import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import difference, real, render, texture
from viewgrain import transforms as T

SIZE = 96, 144
K = np.array([[110.0, 0, 66.5], [0, 104, 53.25], [0, 0, 1]])
# name: (the lens, whether a camera with its own K would see past the picture)
LENSES = {
    "barrel": ({"k1": -0.15}, False),
    "pincushion": ({"k1": 0.25}, True),
    "moustache": ({"k1": 0.25, "k2": -0.4}, True),
    "tangential": ({"p1": 0.03, "p2": -0.02}, True),
    "fisheye": ({"k1": 0.05, "fisheye": 1}, False),
    "fisheye that magnifies": ({"k1": 0.8, "fisheye": 1}, True),
}


def centres(size):
    return np.dstack(np.mgrid[: size[0], : size[1]][::-1]).reshape(-1, 2) + 0.5


def rays(K, size):
    return np.c_[centres(size), np.ones(size[0] * size[1])] @ np.linalg.inv(K.astype(float)).T


def seen_at(rays, lens):
    """Where the lens shows these rays."""
    project, names = (cv2.fisheye, "k1 k2 k3 k4") if "fisheye" in lens else (cv2, "k1 k2 p1 p2")
    numbers = np.array([lens.get(name, 0.0) for name in names.split()])
    return project.projectPoints(rays[:, None], np.zeros(3), np.zeros(3), K, numbers)[0][:, 0]


def margin(K, size, lens, box=(0, 0, *SIZE[::-1])):
    """How far inside the box the outermost pixel was seen."""
    places = seen_at(rays(K, size), lens)
    return min((places - box[:2]).min(), (box[2:] - places).min())


def painted(places):
    return rooms.colour_at(np.c_[places / 300, np.zeros(len(places))])


def filmed(lens, shift=0.0):
    pose = np.eye(4)
    pose[0, 3] = shift
    image, depth = painted(centres(SIZE)).reshape(*SIZE, 3), np.full(SIZE, 2, np.float32)
    return vg.View(image=vg.Image(image), depth=vg.Depth(depth), camera=vg.Camera(K, pose, SIZE, lens))


def assert_true(image, K, lens):
    expected = painted(seen_at(rays(K, image.shape[:2]), lens)).reshape(image.shape)
    assert difference(image, expected).mean() < 1
    assert difference(image, expected).max() < 16


class Scene(list):
    groups = np.zeros(2, np.int32)


@pytest.mark.parametrize("name", LENSES)
def test_it_zooms_as_far_as_is_needed_and_no_further(name):
    lens, needs_a_zoom = LENSES[name]
    point = np.array([[0.3, -0.2, 1]])
    out = render(filmed(lens).replace(point=vg.Points(seen_at(point, lens))), T.Undistort())
    assert (margin(K, SIZE, lens) < 0) == needs_a_zoom
    assert_true(out["image"], out["K"], lens)
    assert out["depth"].all()
    np.testing.assert_allclose(out["point"], (point @ out["K"].T)[:, :2], atol=1e-3)
    np.testing.assert_allclose(out["K"][:2, 2], K[:2, 2], atol=1e-4)
    if needs_a_zoom:
        assert abs(margin(out["K"], SIZE, lens)) < 0.05
    else:
        np.testing.assert_array_equal(out["K"], K.astype(np.float32))


@pytest.mark.parametrize("name", LENSES)
@pytest.mark.parametrize(("top", "left"), [(0, 0), (30, 40), (53, 66), (56, 90)])
def test_a_crop_before_it_may_leave_the_principal_point_anywhere(name, top, left):
    lens = LENSES[name][0]
    out = render(filmed(lens), T.Crop((40, 54), top=top, left=left), T.Undistort())
    assert_true(out["image"], out["K"], lens)
    assert margin(out["K"], (40, 54), lens, (left, top, left + 54, top + 40)) > -0.05
    assert out["K"][0, 0] < 1.4 * K[0, 0]


def test_the_background_may_be_set_afterwards():
    view = filmed({"k1": 0.25}).replace(image=vg.Image(texture(*SIZE, channels=4)))
    before, after = (render(view, *[T.Composite((200, 0, 40)), T.Undistort()][::way]) for way in (1, -1))
    np.testing.assert_array_equal(after["image"], before["image"])
    assert difference(after["image"], render(view, T.Undistort())["image"]).mean() > 30
    first, last = (render(view, *[T.MaskFrom("opacity"), T.Undistort()][::way])["mask"] for way in (1, -1))
    assert difference(first, last).mean() < 10  # One is sampled by nearest neighbour.
    steps = [T.Undistort(), T.Composite((200, 0, 40)), T.SampleRays([view], None, near=1, far=2)]
    assert difference(255 * vg.stream([view], steps)[0]["colours"], before["image"]).max() <= 2


def test_a_polynomial_that_folds_back_shows_nothing_twice():
    out = render(filmed({"k1": -0.7}), T.Undistort())
    radius = np.linalg.norm(rays(out["K"], SIZE)[:, :2], axis=1).max()
    assert radius == pytest.approx((3 * 0.7) ** -0.5, rel=0.01)  # Where r - 0.7 r³ peaks.


@pytest.mark.parametrize("name", ["pincushion", "tangential", "fisheye"])
def test_recipes(name):
    lens = LENSES[name][0]
    source = Scene([filmed(lens), filmed(lens, 0.1)])
    for crop in ("independent", "center"):
        views = vg.recipes.view_sets(source, 80, 1, 1, crop=crop)[0]["target"]
        assert_true(views["image"][0], views["K"][0], lens)
    assert name == "fisheye" or abs(margin(views["K"][0], (80, 80), lens, (24, 0, 120, 96))) < 0.1
    maps = vg.recipes.point_maps(source, (70, 90), 2)[0]
    assert_true(maps["image"][1], maps["K"][1], lens)
    assert (maps["point_mask"].all(), maps["K"][1, :2, 2].round(3).tolist()) == (True, [45, 35])
    square = vg.recipes.multiview(source, 96)[0]
    assert_true(np.rint((square["img"] + 1) * 127.5), T.unpack_camera(square["c"], 96)[0], lens)
    np.testing.assert_allclose(vg.recipes.camera_vectors(source)[square["index"]], square["c"], 1e-6)


def test_a_perfect_render_of_the_real_capture_is_not_held_back():
    source = vg.open(real("llff/can"), split="test")
    view, views = source[0], vg.recipes.view_sets(source, (1280, 720), 1, 0, train=False)[0]["context"]
    cameras = rooms.from_zero(view["camera"].K), rooms.from_zero(views["K"][0])
    maps = cv2.initUndistortRectifyMap(cameras[0], view["camera"].distortion[:5], None, cameras[1], (720, 1280), 5)
    perfect = cv2.remap(render(view)["image"], *maps, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    assert cv2.PSNR(perfect, views["image"][0]) > 50
