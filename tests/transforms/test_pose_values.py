"""The pose transforms against worked values, GDR-Net's full-frame steps, SciPy and geometry."""

import colorsys

import cv2
import jax
import numpy as np
import pytest
import scipy.ndimage
from scipy.spatial.transform import Rotation

import viewgrain as vg
from support import difference, texture
from viewgrain import repeat_factors
from viewgrain.core.native.rasters import regions
from viewgrain.meshes.mesh import farthest_indices
from viewgrain.transforms import pose as P
from viewgrain.transforms.pose.coordinates import smoothed
from viewgrain.transforms.pose.grid import Grid
from viewgrain.transforms.pose.rotations import KINDS

K = np.array([[572.4114, 0, 325.2611], [0, 573.57043, 242.04899], [0, 0, 1]])
R, T = np.array([[0.36, 0.8, 0.48], [-0.48, 0.6, -0.64], [-0.8, 0, 0.6]]), np.array([0.2, -0.1, 0.8])
CUBE = b"""ply
format ascii 1.0
element vertex 8
property float x
property float y
property float z
element face 6
property list uchar int vertex_indices
end_header
-50 -50 -50\n50 -50 -50\n50 50 -50\n-50 50 -50\n-50 -50 50\n50 -50 50\n50 50 50\n-50 50 50
4 0 1 2 3\n4 4 5 6 7\n4 0 1 5 4\n4 2 3 7 6\n4 1 2 6 5\n4 0 3 7 4
"""


class Draws:
    def __init__(self, *values):
        self.values = list(values)

    def random(self, count=None):
        return self.values.pop(0) if count is None else np.array([self.values.pop(0) for _ in range(count)])


def close(actual, expected, tolerance=2e-6):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def frame(centre=None, side=None, picture=None, **fields):
    image = vg.Image(texture(480, 640) if picture is None else picture)
    zoom = {} if centre is None else {"bbox_center": np.array(centre), "scale": side}
    return vg.View(zoom | fields, image=image, camera=vg.Camera(K), rotation=R, translation=T, mesh=P.Mesh(CUBE))


def pixels(view, name="image"):
    return vg.transforms.Render(name).map(view)[name]


def test_the_crop_matrix():
    to_edges = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # GDR-Net has pixel centres at whole numbers.
    for size, expected in ((64, [[0.4, 0, -88], [0, 0.4, -48]]), (256, [[1.6, 0, -352], [0, 1.6, -192]])):
        matrix = Grid(300, 200, 160).warp((480, 640), size).matrix()
        close((np.linalg.inv(to_edges) @ matrix @ to_edges)[:2], expected)


def test_bilinear_and_nearest_crops_of_the_worked_picture():
    values = np.arange(1, 37, dtype=np.uint8).reshape(6, 6)
    crop = P.CropRoi(4).map(frame((1, 1), 6, values * 4))["roi_img"][..., 0] / 4
    close(crop, [[0, 0, 0, 0], [0, 0.25, 1, 1.75], [0, 3.5, 8, 9.5], [0, 8, 17, 18.5]])
    grid = Grid(1, 1, 6)
    nearest = grid.sampled(values[grid.window((6, 6)).slices], grid.window((6, 6)), (6, 6), 4)
    assert nearest.tolist() == [[0, 0, 0, 0], [0, 1, 2, 4], [0, 7, 8, 10], [0, 19, 20, 22]]
    assert P.CropRoi(4).map(frame((3.1, 2.9), 4.4, values * 5))["roi_img"][0, 0, 0] in (30, 31)  # 5 times 6.1.


@pytest.mark.parametrize("zoom", [((300, 200), 160), ((10.3, 470.6), 97.7), ((650, -20), 333), ((2000, 9), 30)])
def test_crops_equal_interpolation_of_the_whole_frame(zoom):
    (x, y), side = zoom
    view = P.CoordinateMap(64).map(P.CropRoi(64).map(frame(*zoom)))
    steps = (np.arange(64) - 32) * side / 64
    places = np.meshgrid(y + steps, x + steps, indexing="ij")
    planes = [*np.moveaxis(texture(480, 640), -1, 0), *np.meshgrid(np.arange(640) / 639, np.arange(480) / 479)]
    expected = np.stack([scipy.ndimage.map_coordinates(p, places, float, 1, "grid-constant") for p in planes], -1)
    assert difference(view["roi_img"], expected[..., :3]).mean() < 0.45  # OpenCV 4 rounds to 1/32 of a pixel.
    close(view["roi_coord_2d"], expected[..., 3:])


def test_the_worked_coordinate_map():
    coordinates = P.CoordinateMap(64).map(frame((300, 200), 160))["roi_coord_2d"]
    close(coordinates[[0, 32, 63], [0, 32, 63]], [(0.344288, 0.250522), (0.469484, 0.417537), (0.590767, 0.579332)])


def test_the_worked_zoom_and_translation():
    view = P.DynamicZoom().random_map(frame(box=vg.Boxes([420, 130, 521, 211])), Draws(0.75, 0.25, 1, 0))
    assert (view["bbox"].tolist(), view["roi_wh"].tolist()) == ([420, 130, 520, 210], [100, 80])
    assert (view["bbox_center"].tolist(), view["scale"]) == ([457.5, 190], 168.75)
    view = P.PoseTargets().map(P.CoordinateMap().map(P.CropRoi().map(view)))
    close(view["resize_ratio"], 0.379259)
    close(view["trans_ratio"], (0.108639, -0.245591, 2.109375))
    close(P.decode_translation(view["trans_ratio"], view), T)


def test_other_zooms():
    def zoomed(kind, box, *draws):
        view = P.DynamicZoom(kind).random_map(frame(box=vg.Boxes(box)), Draws(*draws))
        return *view["bbox_center"].tolist(), view["scale"]

    close(zoomed("roi10d", [420, 130, 521, 211], 0, 1, 1, 1), (470, 182, 130 * 1.5), 1e-4)
    close(zoomed("roi10d", [5, 130, 106, 211], 0, 0.5, 0.5, 0.5), (52.5, 170, 105 * 1.5), 1e-4)
    assert zoomed("none", [420, 130, 521, 211], 1, 1, 1, 1) == (470, 170, 150)
    assert zoomed("none", [7, 9, 8, 10], 1, 1, 1, 1) == (7, 9, 1.5)
    assert zoomed("uniform", [0, 0, 640, 480], 1, 0.5, 0.5, 0)[2] == 640
    with pytest.raises(ValueError, match="kind must be 'uniform', 'roi10d' or 'none'"):
        P.DynamicZoom("truncnorm")


def test_a_box_that_leaves_the_frame_becomes_the_bounds_of_what_is_in_it():
    mask = np.zeros((480, 640), bool)
    mask[120:150, :40] = True
    view = frame(box=vg.Boxes([-60, 100, 40, 200]), mask=vg.Mask(mask))
    assert P.DynamicZoom("none", mask="mask").random_map(view, Draws(0, 0, 0, 0))["bbox"].tolist() == [0, 120, 39, 149]


@pytest.mark.parametrize(
    ("size", "expected"),
    [((480, 640), (480, 640)), ((540, 720), (480, 640)), ((960, 1280), (480, 640)), ((1080, 1920), (360, 640))],
)
def test_the_shortest_edge(size, expected):
    view = P.ResizeFrame().random_map(frame(picture=np.zeros(size, np.uint8), box=vg.Boxes([9, 18, 90, 180])), Draws(0))
    assert view.size == expected
    close(view["camera"].K[:2], K[:2] * expected[1] / size[1])
    close(view["box"].xyxy, np.array([9, 18, 90, 180]) * expected[1] / size[1])


def test_shortest_edges_are_drawn_from_the_list():
    step, rng = P.ResizeFrame([0, 120, 240]), np.random.default_rng(0)
    assert {step.random_map(frame(), rng).size for _ in range(20)} == {(480, 640), (120, 160), (240, 320)}


def test_the_worked_object_coordinate_and_its_bins():
    # The worked pixel is back-projected at whole numbers, and ours at its centre.
    camera, everywhere = vg.Camera(K + np.diag([0.5], 2) + np.diag([0, 0.5], 1)), vg.Mask(np.ones((480, 640), bool))
    view = frame((470, 170), 4, depth=vg.Depth(np.full((480, 640), 0.78)), mask=everywhere, mask_visib=everywhere)
    view = P.RoiMasks().map(P.ObjectCoordinates(4, kind="depth").map(view.replace(camera=camera)))
    close(view["roi_xyz"][2, 2], (0.014033, -0.001004, -0.014623))
    view = view.replace(roi_mask_visib=np.eye(4))
    for bins, dtype, expected in ((64, np.uint8, [40, 31, 22]), (256, np.int32, [163, 125, 90])):
        normalised = P.NormalizeXyz(bins=bins).map(view)
        close(normalised["roi_xyz"][2, 2], (0.64033, 0.48996, 0.35377), 1e-5)
        assert normalised["roi_xyz_bin"].dtype == dtype
        assert normalised["roi_xyz_bin"][2, 2:].tolist() == [expected, [bins] * 3]


def test_rays_hit_a_cube_on_its_near_faces():
    x, y = np.arange(400, 540) + 0.5, np.arange(100, 240) + 0.5
    depth, xyz = P.Mesh(CUBE).cast(K, R, T, x, y)
    close(abs(xyz[depth > 0]).max(axis=1), 0.05)
    seen = (xyz @ R.T + T) @ K.T
    close((seen[..., :2] / seen[..., 2:])[depth > 0], np.stack(np.meshgrid(x, y), -1)[depth > 0], 1e-3)
    close(seen[..., 2][depth > 0], depth[depth > 0])
    assert 0.7 < depth[70, 68] < 0.76
    assert not xyz[depth == 0].any()


def test_farthest_points_and_regions():
    assert farthest_indices(np.float32([0, 1, 4, 5, 8, 10])[:, None] * np.float32([1, 0, 0]), 4) == [0, 5, 4, 1]
    xyz = np.float32([[(0, 0, 0), (0.04, 0, 0.01), (-0.01, 0.03, 0), (0, 0, 0.02)]])
    centres = np.float32([(0.05, 0, 0), (-0.05, 0, 0), (0, 0.05, 0)])
    assert regions(np.moveaxis(xyz, -1, 0)[None].copy(), abs(xyz).sum(axis=2)[None], centres[None]).tolist() == [
        [[0, 1, 3, 1]]
    ]


def test_smoothing_takes_medians_over_the_object_alone():
    block = np.pad(np.arange(1, 10, dtype=np.float32).reshape(3, 3), 1)
    result = smoothed(np.dstack([block * 0, block, block]), block > 0)
    assert result[..., 1].tolist() == np.pad([[3, 3.5, 4], [4.5, 5, 5.5], [6, 6.5, 7]], 1).tolist()


def test_symmetries():
    turning = {"symmetries_continuous": [{"axis": [0, 0, 1], "offset": [10, 0, 0]}]}
    flipping = {"symmetries_discrete": [[1, 0, 0, 0, 0, -1, 0, 0, 0, 0, -1, 4, 0, 0, 0, 1]]}
    assert [len(P.Mesh(CUBE, info).symmetries) for info in ({}, flipping, turning)] == [1, 2, 315]
    both = P.Mesh(CUBE, turning | flipping).symmetries
    assert len(both) == 630
    close(both[0], np.eye(4))
    close(both[1, :2, 0], (0.999801, 0.019945))
    close(both[1, :3, 3] * 1000, (0.001989, -0.199453, 0))
    close(both[316], both[1] @ both[315])
    view = P.ModelData(points=5, symmetries=3).map(frame().replace(mesh=P.Mesh(CUBE, flipping)))
    close(view["sym_info"], [np.eye(3), np.diag([1, -1, -1]), np.eye(3)])
    close(view["sym_trans"], [(0, 0, 0), (0, 0, 0.004), (0, 0, 0)])
    close(view["roi_extent"], 0.1)
    assert (view["sym_count"], len(np.unique(view["roi_points"], axis=0))) == (2, 5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("ego_quat", (0.8, 0.2, 0.4, -0.4)),
        ("allo_quat", (0.853339, 0.198146, 0.274779, -0.396291)),
        ("ego_rot6d", (0.36, -0.48, -0.8, 0.8, 0.6, 0)),
        ("allo_rot6d", (0.534899, -0.567450, -0.626006, 0.785235, 0.607383, 0.120386)),
        ("ego_log_quat", (0.214500, 0.429001, -0.429001)),
        ("allo_log_quat", (0.208439, 0.289053, -0.416878)),
        ("ego_lie_vec", (0.429001, 0.858001, -0.858001)),
        ("allo_lie_vec", (0.416878, 0.578106, -0.833756)),
    ],
)
def test_the_worked_rotations(kind, expected):
    close(P.encode_rotation(R, kind, T), expected)
    close(P.decode_rotation(np.array(expected), kind, T), R, 1e-5)


def test_more_worked_rotations():
    far = Rotation.from_euler("z", 200, degrees=True).as_matrix()
    close(P.encode_rotation(far, "ego_quat"), (0.173648, 0, 0, -0.984808))
    close(P.encode_rotation(far, "ego_lie_vec"), (0, 0, -2.792527))
    close(P.encode_rotation(np.eye(3), "allo_lie_vec", np.array([1.0, 0, 1])), (0, -np.pi / 4, 0))
    close(P.encode_rotation(np.eye(3), "ego_log_quat"), 0)
    tiny = Rotation.from_rotvec([1e-5, 0, 0]).as_matrix().astype(np.float32)
    close(P.encode_rotation(tiny, "ego_lie_vec"), (1e-5, 0, 0), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_rotations_invert_inside_jit_with_finite_gradients(kind):
    rng = np.random.default_rng(0)
    vectors = np.concatenate([rng.normal(size=(36, 3)), np.pi * np.eye(3), np.zeros((1, 3))])
    matrices = Rotation.from_rotvec(vectors).as_matrix().reshape(2, 20, 3, 3)
    translations = rng.uniform((-1, -1, 0.2), 1, (2, 20, 3))
    values = jax.jit(P.encode_rotation, static_argnums=1)(matrices, kind, translations)
    close(jax.jit(P.decode_rotation, static_argnums=1)(values, kind, translations), matrices, 1e-5)
    close(P.decode_rotation(P.encode_rotation(matrices, kind, translations), kind, translations), matrices, 1e-9)
    assert np.isfinite(jax.jit(jax.grad(lambda v: P.decode_rotation(v, kind, translations).sum()))(values)).all()
    if kind == "ego_lie_vec":
        close(values.reshape(-1, 3)[:36], Rotation.from_rotvec(vectors[:36]).as_rotvec(), 1e-5)


def test_run_lengths():
    tall = np.zeros((40, 30), bool)
    tall[5:25, 10:12] = tall[8:10, 12] = True
    for mask, runs, text in (
        (np.array([[0, 1, 1, 0], [0, 1, 0, 0], [0, 1, 1, 1]], bool), [3, 4, 1, 1, 2, 1], "341M10"),
        (np.ones((2, 2), bool), [0, 4], "04"),
        (tall, [405, 20, 20, 20, 23, 2, 710], "e<d0d003^O_e0"),
    ):
        assert P.encode_rle(mask) == {"size": list(mask.shape), "counts": text}
        for counts in (runs, text, text.encode()):
            assert np.array_equal(P.decode_rle({"size": mask.shape, "counts": counts}), mask)
    for counts in ([1, 2], [9, -5], "0~", "o" * 99):
        with pytest.raises(ValueError, match=r"runs|counts"):
            P.decode_rle({"size": [2, 2], "counts": counts})


class Labelled(list):
    labels, groups = np.array([0, 0, 0, 0, 1, 0, 1, 2, 0]), np.array([0, 1, 1, 2, 2, 3, 3, 3, 4])


def test_repeat_factors_reach_every_instance_at_their_rate():
    source, root = Labelled(range(9)), 2**0.5
    order = repeat_factors(source, 0.8)
    close(order.factors, [1, 1, 1, root, root, 2, 2, 2, 1])
    close(repeat_factors(source, 0.8, by="class").factors, [1, 1, 1, 1, root, 1, root, 2, 1])
    ds = vg.stream(source, [], order=order, seed=3)
    counts = np.array([np.bincount([ds[epoch * 13 + i] for i in range(13)], minlength=9) for epoch in range(100)])
    assert ((np.floor(order.factors) <= counts) & (counts <= np.ceil(order.factors))).all()
    close(counts.mean(axis=0), order.factors, 0.2)
    assert next(iter(vg.batches(ds, 30, start_step=2, threads=0)))["data"].tolist() == [ds[60 + i] for i in range(30)]


def coloured(op, bounds, picture, seed=0, **more):
    step = P.AugmentColour([{"op": op, "range": bounds, **more}])
    return pixels(step.random_map(frame(picture=picture), np.random.default_rng(seed)))


def test_each_colour_step_follows_its_formula():
    picture = texture(90, 130)
    values = picture.astype(float)
    close(coloured("add", 24.6, picture), (values + 25).clip(0, 255))
    close(coloured("multiply", 1.37, picture), np.floor(values * 1.37).clip(0, 255))
    close(coloured("contrast", 2.1, picture), np.floor(127 + 2.1 * (values - 127)).clip(0, 255))
    close(coloured("invert", 1, picture), 255 - values)
    close(
        coloured("blur", 1.1, picture),
        scipy.ndimage.gaussian_filter(values, 1.1, mode="mirror", radius=2, axes=(0, 1)),
        1.5,
    )
    shifts = coloured("add", (-9, 9), picture, per_channel=1)[40, 40] - values[40, 40]
    assert len(set(shifts)) == 3


def test_dropout_blacks_out_whole_cells_of_the_frame():
    cells = coloured("dropout", 0.2, texture(480, 640) | 1).reshape(24, 20, 32, 20, 3) == 0
    assert np.array_equal(cells.any(axis=(1, 3, 4)), cells.all(axis=(1, 3, 4)))
    assert 0.15 < cells.mean() < 0.25


def test_the_blur_is_drawn_for_each_picture():
    step, rng = P.AugmentColour([{"op": "blur", "range": (0.3, 1.2)}]), np.random.default_rng(0)
    assert len({pixels(step.random_map(frame(picture=texture(20, 30)), rng)).tobytes() for _ in range(3)}) == 3


def test_roi10d_and_ssd_against_colorsys():
    picture = np.uint8([[(200, 100, 50), (40, 90, 160)]])
    hsv = np.array([colorsys.rgb_to_hsv(*colour / 255) for colour in picture[0]])

    def rgb(hue, saturation):
        return 255 * np.array([[colorsys.hsv_to_rgb((h + hue) % 1, s * saturation, v) for h, s, v in hsv]])

    # The draws: whether to run, twice; the brightness; two factors; the order.
    result = P.AugmentColour("roi10d").random_map(frame(picture=picture), Draws(0, 0, 1, 0, 1, 0.9, 0.1, 0.5))
    paler = rgb(0, 0.95)
    close(pixels(result), paler.mean(axis=1) + 1.05 * (paler - paler.mean(axis=1)) + 2.5, 0.51)
    # Whether to run, twice; five coins; the brightness; the hue; two factors.
    result = P.AugmentColour("ssd").random_map(frame(picture=picture), Draws(0, 0, 1, 0, 0, 0, 1, 0, 0.99, 0.2, 0))
    close(pixels(result), rgb(36 / 360, 0.5) * 0.7, 3)


def test_colour_settings_are_data_and_real_pictures_can_be_spared():
    for bad in ("Sequential([])", [{"op": "eval", "range": 1}], [{"op": "add"}], [{"op": "add", "range": 1, "p": 1}]):
        with pytest.raises(ValueError, match="op"):
            P.AugmentColour(bad)
    step, rng = P.AugmentColour([{"op": "add", "range": 9}], synthetic_only=True), np.random.default_rng(0)
    real, synthetic = frame(img_type="real"), frame(img_type="syn_pbr")
    assert step.random_map(real, rng) is real
    assert difference(pixels(step.random_map(synthetic, rng)), pixels(real)).max() == 9


def blob():
    return cv2.circle(np.zeros((480, 640), np.uint8), (300, 200), 50, 255, -1)


@pytest.mark.parametrize("ops", ["aae", "lm", "ssd"])
def test_working_on_the_crop_alone_equals_working_on_the_frame(ops):
    behind = [vg.View(image=vg.Image(texture(480, 640, 5)))]
    for seed in range(6):
        zoom = {"bbox_center": np.array([(290.3, 210.8), (20.5, 440.1)][seed % 3 == 0]), "scale": 141.7}
        crops = []
        for early in (zoom, {}):
            view, rng = frame(mask_visib=vg.Mask(blob()), **early), np.random.default_rng(seed)
            for step in (P.ReplaceBackground(behind, 1, truncate=True), P.AugmentColour(ops)):
                view = step.random_map(view, rng)
            crops.append(P.CropRoi().map(view.replace(zoom))["roi_img"])
        # OpenCV's vector and scalar paths for HSV round differently, and the row's length picks between them.
        assert difference(*crops).max() <= (2 if ops == "ssd" else 0)


@pytest.mark.parametrize("keep_aspect", [True, False])
def test_the_background_covers_all_but_the_visible_object(keep_aspect):
    behind = texture(450, 500, 5) | 64
    step = P.ReplaceBackground([vg.View(image=vg.Image(behind))], 0, keep_aspect=keep_aspect)
    view, rng = frame(mask_visib=vg.Mask(blob())), np.random.default_rng(0)
    assert step.random_map(view, rng) is view
    result = pixels(step.random_map(view.replace(img_type="syn"), rng))
    assert np.array_equal(result[blob() > 0], texture(480, 640)[blob() > 0])
    assert result[blob() == 0].min() >= 64
    if keep_aspect:
        assert difference(result, cv2.resize(behind[:375], (640, 480)))[blob() == 0].mean() < 0.6


def test_truncation_cuts_one_side_to_at_most_the_middle():
    step = P.ReplaceBackground([vg.View(image=vg.Image(texture(48, 64)))], 1, truncate=True)
    for side, (rows, columns) in enumerate(
        [np.s_[:175, :], np.s_[225:, :], np.s_[:, :275], np.s_[:, 325:], np.s_[:0, :]]
    ):
        view, expected = step.random_map(frame(mask_visib=vg.Mask(blob())), Draws(0, 0, side / 5 + 0.1, 0.5)), blob()
        expected[rows, columns] = 0
        assert np.array_equal(pixels(view, "mask_trunc"), expected)
        assert np.array_equal(pixels(view, "mask_visib"), blob())
    empty = step.random_map(frame(mask_visib=vg.Mask(blob() * 0)), Draws(0, 0, 0, 0.5))
    assert not pixels(empty, "mask_trunc").any()


def test_a_box_that_leaves_the_frame_gives_one_crop_at_any_size():
    view = P.ResizeFrame(240).random_map(frame(box=vg.Boxes([-40, 400, 60, 520])), Draws(0))
    view = P.DynamicZoom("none").random_map(view, Draws(0, 0, 0, 0))
    assert (view.size, view["bbox"].tolist(), view["scale"]) == ((240, 320), [-20, 200, 29, 259], 59 * 1.5)


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([P.ResizeFrame(240), P.CropRoi()], "before DynamicZoom"),
        ([vg.transforms.CenterCrop(400), P.ObjectCoordinates()], "before DynamicZoom"),
        ([P.ObjectCoordinates(), P.NormalizeXyz(), P.Regions(4)], "Regions needs roi_xyz in metres"),
        ([P.ObjectCoordinates(), P.NormalizeXyz(), P.NormalizeXyz()], "has already run"),
        ([P.PoseTargets()], "Put CoordinateMap before it"),
    ],
)
def test_steps_out_of_order_are_refused(steps, cause):
    with pytest.raises(ValueError, match=cause):
        vg.stream([frame(box=vg.Boxes([420, 130, 521, 211]))], [P.DynamicZoom("none"), *steps])[0]


@pytest.mark.parametrize("kind", [tuple, np.array])
def test_run_lengths_in_any_sequence(kind):
    mask = P.decode_rle({"size": [3, 4], "counts": kind([3, 4, 1, 1, 2, 1])})
    assert mask.tolist() == [[0, 1, 1, 0], [0, 1, 0, 0], [0, 1, 1, 1]]
    with pytest.raises(ValueError, match=r"\(H, W\)"):
        P.encode_rle(mask[..., None])
