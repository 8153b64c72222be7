"""Geometry stays true under any chain of transforms."""

import pickle

import grain
import numpy as np
import PIL.Image
import pytest
from scipy.spatial.transform import Rotation

import viewgrain as vg
from support import assert_same, decoded, difference, encode, render, texture
from viewgrain import transforms as T

HEIGHT, WIDTH = 150, 230
K = np.array([[260.0, 0, 109.3], [0, 245.0, 80.6], [0, 0, 1]])


def random_pose(rng):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), rng.normal(size=3)
    return pose


def project(K, world_from_camera, point):
    """Written out, so as not to rest on `Camera.project`."""
    x, y, z = world_from_camera[:3, :3].T @ (point - world_from_camera[:3, 3])
    return np.array([K[0, 0] * x / z + K[0, 2], K[1, 1] * y / z + K[1, 2]])


def random_chain(view, rng):
    for _ in range(rng.integers(1, 7)):
        height, width = view.size
        inside = int(height * rng.uniform(0.7, 1)), int(width * rng.uniform(0.7, 1))
        size = tuple(rng.integers(70, 260, 2))
        step = [
            T.Resize(size),
            T.ResizeShortestEdge(size[0]),
            T.CenterCrop(inside),
            T.RandomCrop(inside),
            T.RandomResizedCrop(size, scale=(0.5, 1)),
            T.Pad(tuple(rng.integers(0, 20, 4))),
            T.Pad(to=size),
            T.Flip(allow_posed=True),
            T.Flip(direction="vertical", allow_posed=True),
            T.RandomFlip(allow_posed=True),
        ][rng.integers(10)]
        view = step.random_map(view, rng) if hasattr(step, "random_map") else step.map(view)
    return T.Render().map(view)


@pytest.mark.slow
def test_a_point_projects_onto_where_it_was_painted():
    errors = []
    for seed in range(300):
        rng = np.random.default_rng(seed)
        pose = random_pose(rng)
        point = pose[:3, :3] @ [*rng.uniform(-0.3, 0.3, 2), 3.0] + pose[:3, 3]
        u, v = painted = project(K, pose, point)
        ys, xs = np.mgrid[:HEIGHT, :WIDTH] + 0.5
        picture = texture(HEIGHT, WIDTH, seed)
        picture[..., 0] = np.rint(255 * np.exp(-((xs - u) ** 2 + (ys - v) ** 2) / 18))
        # The spot's outline, to tell whether a crop cut into it.
        outline = vg.Points([painted - 11, painted + 11])
        disc = (np.hypot(xs - u, ys - v) < 11).astype(np.uint8)
        view = vg.View(image=vg.Image(picture), camera=vg.Camera(K, pose), outline=outline, disc=vg.Mask(disc))
        out = random_chain(view.replace(box=vg.Boxes(outline.xy.ravel())), rng)
        if not np.allclose(np.sort(out["outline"], axis=0).ravel(), out["box"], atol=1e-3):
            continue
        ys, xs = np.mgrid[: out["image"].shape[0], : out["image"].shape[1]] + 0.5
        projected = project(out["K"], out["world_from_camera"], point)
        spot, disc = (np.array([(w * xs).sum(), (w * ys).sum()]) / w.sum() for w in (out["image"][..., 0], out["disc"]))
        errors.append(np.abs(spot - projected).max())
        assert np.abs(out["outline"].mean(axis=0) - projected).max() < 1e-2
        assert np.abs(disc - projected).max() < 0.5 * max(1, *np.abs(np.diag(out["K"])[:2] / np.diag(K)[:2]))
    assert len(errors) > 200
    assert max(errors) < 0.1  # The promise is half a pixel.


@pytest.mark.slow
def test_boxes_masks_and_depth_agree():
    visible = 0
    for seed in range(300):
        rng = np.random.default_rng(seed)
        x0, y0 = rng.integers(0, WIDTH - 60), rng.integers(0, HEIGHT - 50)
        x1, y1 = x0 + rng.integers(10, 61), y0 + rng.integers(10, 51)
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[y0:y1, x0:x1] = 7
        view = vg.View(
            image=vg.Image(texture(HEIGHT, WIDTH)),
            mask=vg.Mask(mask),
            depth=vg.Depth(mask * 0.25),
            boxes=vg.Boxes([[x0, y0, x1, y1]]),
        )
        out = random_chain(view, rng)
        box = out["boxes"][0]
        np.testing.assert_array_equal(out["depth"], out["mask"] * 0.25)
        assert set(np.unique(out["mask"])) <= {0, 7}
        rows, columns = np.nonzero(out["mask"])
        if len(rows):
            visible += 1
            assert np.abs(box - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 0.501
        else:
            assert min(box[2] - box[0], box[3] - box[1]) < 1
    assert visible > 200


def test_camera_round_trip_and_worked_projection():
    pose = random_pose(np.random.default_rng(0))
    camera = vg.Camera(K, pose)
    points = camera.unproject([[3.5, 140.0], [200.0, 9.25]], [2.0, 5.0])
    np.testing.assert_allclose([project(K, pose, p) for p in points], [[3.5, 140.0], [200.0, 9.25]])
    np.testing.assert_allclose(camera.project(points), [[3.5, 140.0], [200.0, 9.25]])
    np.testing.assert_allclose(((points - pose[:3, 3]) @ pose[:3, :3])[:, 2], [2.0, 5.0])


@pytest.mark.parametrize("steps", [[], [T.Pad(0)]])
def test_K_given_for_another_size_is_scaled_to_the_picture(steps):
    view = vg.View(image=vg.Image(texture(75, 115)), camera=vg.Camera(K, size=(HEIGHT, WIDTH)))
    np.testing.assert_allclose(render(view, *steps)["K"], K * [[0.5], [0.5], [1]], rtol=1e-6)


@pytest.mark.parametrize("flip", [T.Flip(), T.RandomFlip(0.0)])
def test_flipping_a_posed_view_is_an_error(flip):
    with pytest.raises(ValueError, match="allow_posed=True"):
        render(vg.View(image=vg.Image(texture(20, 30)), camera=vg.Camera(K)), flip)


def test_whole_pixel_steps_equal_numpy():
    picture = texture(41, 67)
    np.testing.assert_array_equal(decoded(picture, T.CenterCrop((20, 30))), picture[10:30, 18:48])
    np.testing.assert_array_equal(decoded(picture, T.Flip()), picture[:, ::-1])
    np.testing.assert_array_equal(decoded(picture, T.Flip(direction="vertical")), picture[::-1])
    np.testing.assert_array_equal(decoded(picture, T.Pad(to=(44, 50))), np.pad(picture, ((1, 2), (0, 0), (0, 0))))


def test_padding_never_shows_what_a_crop_removed():
    picture = texture(41, 67)
    expected = np.pad(picture[10:30, 18:48], ((1, 2), (3, 4), (0, 0)), constant_values=9)[:, ::-1]
    expected = np.pad(expected, ((2, 2), (2, 2), (0, 0)), constant_values=200)
    steps = T.CenterCrop((20, 30)), T.Pad((1, 2, 3, 4), fill=9), T.Flip(), T.Pad(2, fill=200)
    np.testing.assert_array_equal(decoded(picture, *steps), expected)


def test_a_crop_wholly_in_the_padding_is_the_fill():
    view = vg.View(image=vg.Image(texture(10, 12)), mask=vg.Mask(np.ones((10, 12), bool)))
    out = render(view, T.Pad((100, 0, 0, 0), fill=(1, 2, 3)), T.CenterCrop(8))
    assert (out["image"] == (1, 2, 3)).all()
    assert not out["mask"].any()


@pytest.mark.parametrize("size", [(30, 50), (149, 231), (301, 77), (1, 1), (150, 100)])
def test_resize_equals_pillow(size):
    picture = texture(HEIGHT, WIDTH)
    expected = np.asarray(PIL.Image.fromarray(picture).resize(size[::-1], PIL.Image.BILINEAR))
    assert difference(decoded(picture, T.Resize(size)), expected).max() <= 1


def test_nearest_takes_the_pixel_under_the_centre():
    out = render(vg.View(mask=vg.Mask(np.arange(72).reshape(8, 9))), T.Resize((2, 3)))["mask"]
    np.testing.assert_array_equal(out, [[19, 22, 25], [55, 58, 61]])


def test_depth_is_scaled_and_its_background_is_zero():
    millimetres = np.array([[0, 300, 65535], [1000, 2, 40000]], np.uint16)
    out = render(vg.View(depth=vg.Depth(encode(millimetres), scale=0.001)))["depth"]
    np.testing.assert_allclose(out, millimetres / 1000, rtol=1e-6)
    stored = np.array([[np.inf, np.nan, -1, 2.5]], np.float32)
    assert render(vg.View(depth=vg.Depth(stored)))["depth"].tolist() == [[0, 0, 0, 2.5]]
    assert np.isinf(stored[0, 0])


def test_a_raster_at_half_resolution_spans_the_canvas_but_another_shape_is_refused():
    mask = np.arange(6).reshape(2, 3)
    out = render(vg.View(mask=vg.Mask(mask), image=vg.Image(texture(4, 6))), T.Flip())
    np.testing.assert_array_equal(out["mask"], mask.repeat(2, 0).repeat(2, 1)[:, ::-1])
    with pytest.raises(vg.DataError, match=r"m\.png.*40x60.*60x40"):
        render(vg.View(image=vg.Image(texture(40, 60)), mask=vg.Mask(np.zeros((60, 40)), origin="m.png")))


def test_a_field_added_after_a_crop_lies_on_the_cropped_canvas():
    view = T.CenterCrop((20, 30)).map(vg.View(image=vg.Image(texture(41, 67))))
    red = render(view)["image"][..., 0]
    out = render(view.replace(mask=vg.Mask(red)), T.RandomCrop((9, 11)), T.Flip())
    np.testing.assert_array_equal(out["mask"], out["image"][..., 0])


def test_render_reads_only_what_is_wanted_and_once_for_all_sizes():
    reads, picture = [], texture(60, 90)
    view = vg.View(
        image=vg.Image(lambda: reads.append("image") or encode(picture)),
        depth=vg.Depth(lambda: reads.append("depth")),
        camera=vg.Camera(K),
    )
    assert not reads
    resized = {"small": ("image", (20, 45)), "small_camera": ("camera", (20, 45))}
    out = T.Render(["image"], resized=resized).map(view)
    assert reads == ["image"]
    assert sorted(out) == ["image", "small", "small_K", "small_world_from_camera"]
    np.testing.assert_array_equal(out["image"], picture)
    np.testing.assert_array_equal(out["small"], decoded(picture, T.Resize((20, 45))))
    np.testing.assert_allclose(out["small_K"], K * [[1 / 2], [1 / 3], [1]], rtol=1e-6)


def test_rendered_arrays_are_the_callers_own():
    picture = texture(20, 30)
    view = vg.View(image=vg.Image(picture), mask=vg.Mask(picture), small=vg.Image(picture[::2, ::2]))
    for array in render(view).values():
        array[:] = 0
    np.testing.assert_array_equal(picture, texture(20, 30))


def test_transforms_pickle_and_run_in_a_plain_grain_pipeline():
    views = [vg.View(image=vg.Image(encode(texture(40, 60, i))), label=i, note="text") for i in range(3)]
    steps = [T.RandomResizedCrop(16), T.RandomFlip(), T.Pad(1), T.Render(), T.Normalize(), T.OneHot(3)]
    copies = pickle.loads(pickle.dumps((views, steps)))
    assert copies[1] == steps
    assert len(set(steps)) == len(steps)
    one, other = (list(grain.MapDataset.source(v).seed(1).apply(s)) for v, s in ((views, steps), copies))
    assert_same(one, other)
    assert one[2]["image"].shape == (18, 18, 3)
    assert one[2]["note"] == "text"


@pytest.mark.parametrize(("named", "used"), [("bilinear", "BILINEAR"), (None, "LANCZOS")])
def test_the_last_filter_that_a_step_names_is_used(named, used):
    pixels = texture(60, 90)
    steps = T.Resize((40, 60), interpolation="lanczos"), T.Resize((20, 30), interpolation=named)
    expected = PIL.Image.fromarray(pixels).resize((30, 20), PIL.Image.Resampling[used])
    assert difference(render(vg.View(image=vg.Image(pixels)), *steps)["image"], np.asarray(expected)).max() <= 1
