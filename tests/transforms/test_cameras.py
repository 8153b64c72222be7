"""Lenses against OpenCV, and packing and rays against worked values."""

import cv2
import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import viewgrain as vg
from support import difference, encode, render, texture
from viewgrain import transforms as T

K = np.array([[130.0, 0, 61.5], [0, 126.0, 38.25], [0, 0, 1]])
POSE = np.eye(4)
POSE[:3] = np.c_[Rotation.from_rotvec([0.3, -0.8, 0.2]).as_matrix(), [0.5, -1, 2]]
LENSES = {
    "none": None,
    "radial": [-0.25, 0.07, 0.002, -0.001],
    "rational": [0.1, -0.05, 0.001, 0.002, 0.01, 0.05, 0.01, 0.002],
    "fisheye": {"k1": 0.05, "k2": -0.01, "k3": 0.004, "k4": -0.001, "fisheye": 1},
}


def opencv_project(points, lens):
    local = np.ascontiguousarray((points.reshape(-1, 1, 3) - POSE[:3, 3]) @ POSE[:3, :3], np.float64)
    if isinstance(lens, dict):
        return cv2.fisheye.projectPoints(local, np.zeros(3), np.zeros(3), K, np.array(list(lens.values())[:4]))[0][:, 0]
    return cv2.projectPoints(local, np.zeros(3), np.zeros(3), K, lens and np.array(lens))[0][:, 0]


@pytest.mark.slow
@pytest.mark.parametrize("name", LENSES)
def test_projection_rays_and_points_honour_the_lens(name):
    camera = vg.Camera(K, POSE, distortion=LENSES[name])
    centres = np.stack(np.meshgrid(np.arange(120), np.arange(80)), axis=-1).reshape(-1, 2) + 0.5
    depth = np.random.default_rng(0).uniform(1, 3, (80, 120)).astype(np.float32)
    points = camera.unproject(centres, depth.ravel())
    np.testing.assert_allclose(opencv_project(points, LENSES[name]), centres, atol=1e-6)
    np.testing.assert_allclose(camera.project(points), centres, atol=1e-6)

    out = render(vg.View(depth=vg.Depth(depth), camera=camera))
    arguments = out["K"], out["world_from_camera"]

    def everything(K, pose, depth, lens):
        return (
            T.depth_to_points(depth, K, pose, lens),
            *T.rays(K, pose, (80, 120), lens),
            T.plucker(K, pose, (80, 120), lens),
        )

    batched = jax.tree.map(lambda x: np.stack([x, x]), (*arguments, depth, out.get("distortion")))
    for results in (
        everything(*arguments, depth, out.get("distortion")),
        [x[1] for x in jax.jit(everything)(*batched)],
    ):
        assert {result.dtype for result in results} == {np.dtype("float32")}
        cloud, origins, directions, plucker = (np.asarray(x).reshape(9600, -1) for x in results)
        np.testing.assert_allclose(cloud, points, atol=1e-4)
        np.testing.assert_allclose(opencv_project(origins + directions, LENSES[name]), centres, atol=1e-2)
        np.testing.assert_allclose(np.linalg.norm(directions, axis=1), 1, atol=1e-5)
        # Any point on a ray gives its moment.
        np.testing.assert_allclose(plucker, np.c_[np.cross(points, directions), directions], atol=1e-4)


def test_the_worked_rays_and_vector():
    pose = np.float32([[0, 0, -1, 1.2], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
    vector = T.pack_camera(np.float32([[525, 0, 256], [0, 525, 256], [0, 0, 1]]), pose, 512)
    assert vector.tolist() == [*pose.ravel(), 1.025390625, 0, 0.5, 0, 1.025390625, 0.5, 0, 0, 1]
    origins, directions = jax.jit(lambda c: T.rays(*T.unpack_camera(c, 2), 2))(vector)
    a, b = -0.945381, 0.230493
    np.testing.assert_allclose(directions, [[[a, -b, b], [a, b, b]], [[a, -b, -b], [a, b, -b]]], atol=1e-6)
    np.testing.assert_allclose(origins, np.tile([1.2, 0, 0], (2, 2, 1)))


def test_packing_after_a_crop_and_in_other_conventions():
    view = vg.View(image=vg.Image(texture(80, 120)), camera=vg.Camera(K, POSE))
    out = render(view, T.CenterCrop((40, 60)))
    normalised = [[130 / 60, 0, 31.5 / 60], [0, 126 / 40, 18.25 / 40], [0, 0, 1]]
    vector = T.PackCamera().map(out)["c"]
    np.testing.assert_allclose(vector, [*POSE.ravel(), *np.ravel(normalised)], rtol=1e-6)
    np.testing.assert_allclose(T.unpack_camera(vector, (40, 60))[0], out["K"], rtol=1e-6)

    opengl = T.CameraMatrices(axes="opengl", normalized=True, inverse=True).map(out)
    np.testing.assert_allclose(opengl["K"], normalised, rtol=1e-6)
    ahead_and_above = POSE @ [0, -1, 2, 1]
    np.testing.assert_allclose(opengl["camera_from_world"] @ ahead_and_above, [0, 1, -2, 1], atol=1e-5)
    with pytest.raises(ValueError, match="Undistort"):
        T.PackCamera().map(render(view.replace(camera=vg.Camera(K, distortion=[0.1]))))


@pytest.mark.parametrize("name", ["radial", "rational", "fisheye"])
def test_undistort_equals_opencv_and_takes_every_field_along(name):
    picture, lens = texture(80, 120), LENSES[name]
    mask = np.zeros((80, 120), np.uint8)
    mask[8:30, 85:110] = 5
    camera, point = vg.Camera(K, POSE, distortion=lens), POSE[:3] @ [0.7, -0.4, 2, 1]
    fields = {"mask": vg.Mask(mask), "depth": vg.Depth(mask, scale=0.5), "box": vg.Boxes([85, 8, 110, 30])}
    out = render(
        vg.View(fields, image=vg.Image(picture), camera=camera, point=vg.Points(camera.project(point))), T.Undistort()
    )

    shifted, zoomed = (each - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]] for each in (K, out["K"]))
    if name == "fisheye":
        expected = cv2.fisheye.undistortImage(picture, shifted, np.array(list(lens.values())[:4]), Knew=zoomed)
    else:
        expected = cv2.undistort(picture, shifted, np.array(lens), None, zoomed)
    assert difference(out["image"], expected)[4:-4, 4:-4].mean() < 0.5
    assert "distortion" not in out
    np.testing.assert_allclose(out["point"], (out["K"] @ [0.35, -0.2, 1])[:2], atol=1e-3)
    rows, columns = np.nonzero(out["mask"])
    assert abs(out["box"] - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() < 0.8
    np.testing.assert_array_equal(out["depth"], out["mask"] / 2)


@pytest.mark.parametrize("first", [[], [T.Resize((40, 60))]])
def test_undistort_after_nearest_image_moves_the_picture_as_a_mask(first):
    picture, camera = texture(80, 120), vg.Camera(K, POSE, distortion=[-0.2, 0.05])
    out = render(
        vg.View(image=vg.Image(picture), mask=vg.Mask(picture), camera=camera), T.NearestImage(), *first, T.Undistort()
    )
    np.testing.assert_array_equal(out["image"], out["mask"])
    assert difference(out["image"], render(vg.View(mask=vg.Mask(picture)), *first)["mask"]).mean() > 5


def cutout():
    rgba = texture(40, 60, channels=4)
    rgba[..., 3] = 0
    rgba[2:6, 3:10, 3] = 255
    return vg.View(image=vg.Image(encode(rgba)), depth=vg.Depth(np.where(rgba[..., 3], 2, np.inf)))


@pytest.mark.parametrize("source", ["alpha", "depth"])
def test_masks_and_boxes_from_alpha_or_depth_before_or_after_geometry(source):
    for steps in ([T.MaskFrom(source), T.Flip()], [T.Flip(), T.MaskFrom(source)]):
        out = render(cutout(), *steps, T.BoxFromMask())
        assert (out["mask"].dtype, out["mask"].sum(), out["box"].tolist()) == (bool, 28, [50, 2, 57, 6])
    assert render(cutout(), T.CenterCrop(8), T.MaskFrom(source), T.BoxFromMask())["box"].tolist() == [0] * 4


def test_a_picture_without_alpha_gives_no_mask():
    with pytest.raises(vg.DataError, match=r"x\.jpg.*no alpha"):
        render(vg.View(image=vg.Image(texture(9, 9), origin="x.jpg")), T.MaskFrom("alpha"))


def test_compositing():
    assert render(cutout(), T.Composite((1, 2, 3)))["image"][20, 20].tolist() == [1, 2, 3]
    outs = [render(cutout(), T.RandomComposite(), seed=seed) for seed in range(5)]
    assert len({tuple(out["background"]) for out in outs}) == 5
    assert all((out["image"][20, 20] == out["background"]).all() for out in outs)


def test_patches_hold_the_foreground():
    outs = [render(cutout(), T.MaskFrom("depth"), T.ForegroundCrop((4, 9)), seed=seed) for seed in range(40)]
    assert all(out["mask"].shape == (4, 9) and out["mask"].any() for out in outs)
    assert len({out["mask"].tobytes() for out in outs}) > 8
    assert not render(cutout(), T.CenterCrop(20), T.MaskFrom("depth"), T.ForegroundCrop(8))["mask"].any()
