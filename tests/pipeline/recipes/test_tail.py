"""The options that all recipes share: `keep`, `steps`, `normalize`, `dtype` and `channels_first`."""

import inspect

import cv2
import jax
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import assert_same, difference, encode, pillow_resize, take, texture
from viewgrain import recipes
from viewgrain import transforms as T

HEIGHT, WIDTH = 60, 80
PLACES = np.indices((HEIGHT, WIDTH), np.float32)[::-1].transpose(1, 2, 0) + 0.5
SPOTS = np.array([[36.5, 27.5], [45.5, 33.5]])
LENS = [-0.2, 0.05, 0, 0]
TYPED = ["twin", "places", "sensor", "spots", "box", "time"]

RECIPES = {  # The arguments, and the key of a picture.
    "classification": ({"size": (24, 32)}, "image"),
    "detection": ({"size": (24, 32)}, "image"),
    "diffusion": ({"size": 24}, "image"),
    "latents": ({"keep": "image"}, "image"),
    "multi_crop": ({"size": (24, 32), "local_size": (8, 12), "local_crops": 1}, "local_crops"),
    "multiview": ({"size": (24, 32), "sr_size": 16, "encoder_size": 8, "novel_view": True}, "nv_img"),
    "objects": ({"size": (24, 32), "features": "image"}, "image"),
    "point_maps": ({"size": (24, 32), "views": 2, "covisibility": None}, "image"),
    "pose": ({"size": 32, "output_size": 8}, "roi_img"),
    "rays": ({"count": 20, "near": 1, "far": 9}, "colours"),
    "segmentation": ({"size": (24, 32), "scale": (1, 2)}, "image"),  # Padding would follow `normalize`.
    "view_sets": ({"size": (24, 32), "context": 2, "target": 1}, "target/image"),
}


def record(number, lens=None, **more):
    """`places` holds each pixel's own position, so it shows where an output's pixel came from."""
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = cv2.Rodrigues(np.array([0.02, 0.05, 0.01]) * number)[0], (0.3 * number, 0.1, -2)
    other, K = pose.copy(), [[70, 0, 41], [0, 72, 29], [0, 0, 1]]
    other[:3, 3] += pose[:3, 0]
    picture, depth = texture(HEIGHT, WIDTH, number), (3 + PLACES @ [0.01, 0.02]).astype(np.float32)
    return {
        "image": encode(picture),
        "camera": vg.Camera(K, pose, distortion=lens),
        "depth": depth,
        "twin": vg.Image(picture),
        "places": vg.Mask(PLACES),
        "sensor": vg.Depth(2 * depth),
        "spots": vg.Points(SPOTS),
        "box": vg.Boxes(SPOTS.ravel()),
        "right": vg.Camera(K, other),
        "time": 0.5 * number,
        "caption": "view " + "I" * number,
    } | more


def posed(lens=None, **more):
    return vg.scenes([[record(number, lens, **more) for number in range(4)]])


def at(sample, path):
    return sample[path] if "/" not in path else sample[path.split("/")[0]][path.split("/")[1]]


@pytest.fixture(params=RECIPES)
def recipe(request, poses):
    name, (given, key) = request.param, RECIPES[request.param]
    source = [{"image": encode(texture(HEIGHT, WIDTH, n)), "moments": np.ones(4), "score": 1.0} for n in range(4)]
    if name == "pose":
        source = vg.open(poses, split="train")
    elif name in ("view_sets", "point_maps", "multiview"):
        source = posed(score=1.0)
    elif name == "detection":
        source = [each | {"instances": vg.Instances([SPOTS.ravel()], [0])} for each in source]
    elif name == "segmentation":
        source = [each | {"mask": (PLACES[..., 0] // 10).astype(np.uint8)} for each in source]
    elif name == "rays":
        source = [record(number, score=1.0) for number in range(4)]
    return lambda **options: getattr(recipes, name)(source, **given | options), key


@pytest.mark.parametrize("name", [name for name in recipes.__all__ if name != "camera_vectors"])
def test_every_recipe_has_the_tail(name):
    parameters = inspect.signature(getattr(recipes, name)).parameters
    tail = {"train": True, "seed": 0, "dtype": None, "channels_first": False, "keep": (), "steps": ()}
    if name == "rays":  # A bundle is no picture.
        del tail["channels_first"]
    assert {key: parameters[key].default for key in tail} == tail
    assert {parameters[key].kind for key in tail} == {inspect.Parameter.KEYWORD_ONLY}
    assert "normalize" in parameters
    assert name in RECIPES


def test_pictures_are_normalised_then_given_to_the_steps_then_transposed(recipe):
    make, key = recipe
    levels = at(make(normalize=None)[1], key)
    assert levels.dtype == np.uint8
    expected = (levels / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.25, 0.3]
    options = {"normalize": ((0.4, 0.5, 0.6), (0.2, 0.25, 0.3)), "dtype": "float16"}
    options |= {"steps": [lambda sample: sample | {"seen": at(sample, key)}]}
    options |= {} if key == "colours" else {"channels_first": True}
    sample = jax.tree.map(lambda rows: rows[1], take(vg.batches(make(**options), 2), 1)[0])
    assert sample["seen"].dtype == np.float16
    np.testing.assert_allclose(sample["seen"], expected, atol=2e-3)
    final = at(sample, key) if key == "colours" else np.moveaxis(at(sample, key), -3, -1)
    np.testing.assert_array_equal(final, sample["seen"], strict=True)
    del options["steps"]  # The pictures are then drawn straight into the batch.
    np.testing.assert_array_equal(at(take(vg.batches(make(**options), 2), 1)[0], key)[1], at(sample, key), strict=True)


def test_keeping_a_field_changes_nothing_else_and_a_missing_one_is_named(recipe):
    make, _ = recipe
    plain, more = (dict(jax.tree_util.tree_leaves_with_path(ds[1])) for ds in (make(), make(keep=["score", "index"])))
    shared = [path for path in plain if path in more]
    assert len(shared) >= len(plain) - 1  # `latents` no longer keeps its picture.
    assert_same([{path: more[path] for path in shared}], [{path: plain[path] for path in shared}])
    assert {np.unique(value).item() for path, value in more.items() if path[-1].key == "score"} == {1}
    with pytest.raises((KeyError, ValueError), match="'absent'"):
        make(keep="absent")[0]
    for bad in ({"keep": True}, {"steps": len}):
        with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
            make(**bad)


def assert_came_from(places, original, picture):
    """The picture is more like the original at those places than one pixel away in any direction."""
    x, y = places.astype(int).transpose(2, 0, 1)
    shifted = [np.roll(original, shift, (0, 1)) for shift in ((0, 0), (0, 1), (0, -1), (1, 0), (-1, 0))]
    errors = [difference(each[y, x], picture).mean() for each in shifted]
    assert errors[0] < 0.8 * min(errors[1:])


def assert_fits(view, picture):
    """Each typed field shows what `picture` shows."""
    np.testing.assert_array_equal(view["twin"], picture)
    assert_came_from(view["places"], texture(HEIGHT, WIDTH, round(2 * float(view["time"]))), picture)
    columns, rows = view["spots"].astype(int).T
    np.testing.assert_allclose(view["places"][rows, columns], SPOTS, atol=1.01)
    np.testing.assert_allclose(view["box"], np.sort(view["spots"], axis=0).ravel(), atol=0.1)


def views_in(stack):
    return [{key: value[n] for key, value in stack.items() if np.ndim(value)} for n in range(len(stack["image"]))]


def assert_in_one_world(view, scale):
    np.testing.assert_allclose(view["sensor"], 2 * view["depth"], rtol=1e-6)
    np.testing.assert_allclose(view["depth"], scale * (3 + view["places"] @ [0.01, 0.02]), rtol=1e-5)
    offset = np.linalg.inv(view["world_from_camera"]) @ view["right_world_from_camera"]
    np.testing.assert_allclose(abs(offset[:3]), np.eye(3, 4) + scale * np.eye(3, 4, 3), atol=1e-5)


@pytest.mark.parametrize("lens", [None, LENS])
def test_fields_follow_each_view_of_a_set(lens):
    options = {"crop": "independent", "mirror": True, "relative": True, "scale": "baseline"}
    ds = recipes.view_sets(posed(lens), (54, 64), 2, 1, keep=[*TYPED, "right", "caption"], **options)
    for sample in map(ds.__getitem__, range(4)):
        for view in (*views_in(sample["context"]), *views_in(sample["target"])):
            assert_fits(view, view["image"])
            assert_in_one_world(view, sample["scale"])
            assert view["caption"] == "view " + "I" * view["index"]


@pytest.mark.parametrize("lens", [None, LENS])
def test_fields_follow_point_maps_and_their_scale(lens):
    ds = recipes.point_maps(posed(lens), (54, 64), 5, mirror=True, keep=[*TYPED, "right", "caption"])
    for sample in map(ds.__getitem__, range(4)):
        assert sample["scale"] < 0.5
        for view in views_in(sample):
            assert_fits(view, view["image"])
            assert_in_one_world(view, sample["scale"])
            assert view["caption"] == "view " + "I" * view["view_index"]


def test_nested_fields_are_stacked_unless_they_would_miss_the_scale():
    source = posed(about={"places": vg.Mask(PLACES), "weight": 2.0})
    sample = recipes.point_maps(source, (24, 32), 2, keep=["about", "places"])[0]
    np.testing.assert_array_equal(sample["about"]["places"], sample["places"])
    assert sample["about"]["weight"].tolist() == [2, 2]
    with pytest.raises(ValueError, match="inside 'about' would not be scaled"):
        recipes.point_maps(posed(about={"far": vg.Depth(PLACES[..., 0])}), 24, 2, keep="about")


@pytest.mark.parametrize("options", [{}, {"lanczos_depth": True}, {"depth": False}])
def test_fields_follow_both_views_of_a_pair(options):
    source = posed(LENS)
    ds = recipes.multiview(source, (54, 64), novel_view=True, normalize=None, keep=[*TYPED, "depth"], **options)
    batch = take(vg.batches(ds, 2), 1)[0]
    for prefix in ("", "nv_"):
        view = {key: batch[prefix + key][1] for key in (*TYPED, "img", "depth", "index")}
        assert_fits(view, view["img"])
        assert view["time"] == view["index"] / 2
        np.testing.assert_allclose(view["sensor"], 2 * view["depth"], rtol=0.01)


@pytest.mark.parametrize("train", [True, False])
@pytest.mark.parametrize("size", [None, (30, 40)])
def test_fields_are_sampled_at_the_rays(train, size):
    source = [record(2, LENS, frames=vg.Clip([PLACES, -PLACES], vg.Mask))]
    bundle = recipes.rays(source, 50, size=size, train=train, normalize=None, keep=[*TYPED, "depth", "frames"])[0]
    factor = 2 if size else 1
    np.testing.assert_array_equal(bundle["twin"], bundle["colours"])
    np.testing.assert_allclose(bundle["places"], factor * (bundle["pixels"] + 0.5), atol=0.5 * (factor - 1))
    np.testing.assert_array_equal(bundle["frames"], [bundle["places"], -bundle["places"]])
    np.testing.assert_allclose(bundle["depth"], 3 + bundle["places"] @ [0.01, 0.02], rtol=1e-6)
    np.testing.assert_allclose(bundle["spots"], SPOTS / factor)
    hits = bundle["origins"] + bundle["directions"] * bundle["depth_along_ray"][..., None]
    inverse = source[0]["camera"].camera_from_world
    np.testing.assert_allclose(hits @ inverse[2, :3] + inverse[2, 3], bundle["depth"], rtol=1e-5)


def test_a_mask_follows_each_of_several_crops():
    source = [
        {"image": texture(HEIGHT, WIDTH, n), "places": vg.Mask(PLACES), "spots": vg.Points(SPOTS)} for n in (0, 1)
    ]
    crops = {"large": [[T.RandomResizedCrop((40, 48)), T.Solarize(256), T.RandomFlip()]] * 3}
    batch = take(vg.batches(vg.stream(source, [T.MultiCrop(crops, keep=["places", "spots"]), T.Render()]), 4), 1)[0]
    for row, crop in np.ndindex(4, 3):
        original = texture(HEIGHT, WIDTH, batch["index"][row])
        assert_came_from(batch["large_places"][row, crop], original, batch["large"][row, crop])
    assert batch["large_spots"].shape == (4, 3, 2, 2)
    sample = recipes.multi_crop(source, 32, local_size=(8, 12), keep="places")[0]
    assert (sample["global_crops_places"].shape, sample["local_crops_places"].shape) == ((2, 32, 32, 2), (8, 8, 12, 2))


@pytest.mark.parametrize("options", [{"shortest_edge": 0, "pad": 6}, {"shortest_edge": 150, "train": False}])
def test_fields_are_cut_to_the_region_of_interest(poses, options):
    source, names = vg.open(poses, split="train"), ["image", "depth", "mask_visib", "box_visib", "camera"]
    ds = recipes.pose(source, size=64, output_size=64, normalize=None, targets=True, keep=names, **options)
    batch = take(vg.batches(ds, 4), 1)[0]
    np.testing.assert_array_equal(batch["image"], batch["roi_img"])
    np.testing.assert_allclose(batch["K"], batch["roi_cam"], rtol=1e-6)
    assert not batch["depth"][~batch["roi_coord_2d"].any(axis=-1)].any()
    for row in range(4):
        mask, cast = batch["mask_visib"][row] > 0, batch["roi_mask_visib"][row] > 0
        assert (mask & cast).sum() > 0.85 * (mask | cast).sum()
        points = (batch["roi_xyz"][row] - 0.5) * batch["roi_extent"][row]
        z = points @ batch["ego_rot"][row, 2] + batch["trans"][row, 2]
        assert np.median(abs(batch["depth"][row] - z)[mask & cast]) < 0.003
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        np.testing.assert_allclose(batch["box_visib"][row], [left, top, left + width, top + height], atol=3)


def test_objects_keeps_fields_beside_its_features():
    source = [record(1, mask=(PLACES[..., 0] // 10).astype(np.uint8))]
    options = {"crop": (54, 64), "random_crop": True, "flip": True, "label_map": True}
    ds = recipes.objects(source, features=["image", "mask"], keep=TYPED, **options)
    for sample in map(ds.__getitem__, range(3)):
        assert_fits(sample, sample["image"])
        np.testing.assert_array_equal(sample["mask"], sample["places"][..., 0] // 10)
        assert "depth" not in sample


POSED = {name: RECIPES[name][0] for name in ("multiview", "point_maps", "rays", "view_sets")}


@pytest.mark.parametrize("name", POSED)
def test_what_cannot_follow_is_refused(name):
    source = posed(shading=np.ones((HEIGHT, WIDTH, 5)), flow=vg.Flow(PLACES))
    with pytest.raises(ValueError, match="'shading' has no type"):
        getattr(recipes, name)(source, keep="shading", **POSED[name])[0]
    if name != "rays":
        ds = getattr(recipes, name)(source, keep="flow", **POSED[name])
        with pytest.raises(ValueError, match="'flow' joins adjacent records"):
            list(map(ds.__getitem__, range(8)))
    taken = {"multiview": "c", "point_maps": "points", "rays": "near", "view_sets": "valid"}[name]
    with pytest.raises(ValueError, match=f"own {taken!r}"):
        getattr(recipes, name)(source, keep=taken, **POSED[name])


@pytest.mark.parametrize("name", ["point_maps", "view_sets"])
def test_normals_are_not_mirrored_as_if_they_were_labels(name):
    source, options = posed(normals=vg.Mask(np.ones((HEIGHT, WIDTH, 3)))), POSED[name] | {"keep": "normals"}
    getattr(recipes, name)(source, **options)[0]
    with pytest.raises(ValueError, match="directions in 'normals'"):
        getattr(recipes, name)(source, mirror=True, **options)


def test_a_list_of_dicts_gives_what_its_views_give():
    records = [record(number, LENS) for number in range(2)]
    views = [vg.View(each, image=vg.Image(each["image"]), depth=vg.Depth(each["depth"])) for each in records]
    for make in (recipes.multiview, recipes.rays):
        assert_same(list(make(records, train=False)), list(make(views, train=False)))
    assert "bbox" in recipes.multiview(records)[0]
    np.testing.assert_array_equal(recipes.camera_vectors(records), recipes.camera_vectors(views))


def by_pillow(pixels, size, filter):
    return np.asarray(pillow_resize(PIL.Image.fromarray(pixels), size[::-1], filter))


@pytest.mark.parametrize(
    ("size", "stored", "resized", "corner"),
    [  # timm: cover floor(size / 0.875), rounding to the nearest pixel, and crop at offsets that round to even.
        ((28, 56), (75, 100), (48, 64), (10, 4)),
        ((56, 28), (75, 100), (64, 85), (4, 28)),
        ((35, 49), (103, 61), (95, 56), (30, 4)),
    ],
)
def test_evaluation_takes_rectangles_as_timm_does(size, stored, resized, corner):
    picture, (top, left) = texture(*stored), corner
    expected = by_pillow(picture, resized, PIL.Image.BILINEAR)[top : top + size[0], left : left + size[1]]
    source = [{"image": encode(picture)}]
    exact = recipes.classification(source, size, train=False, reference="torchvision")[0]["image"]
    np.testing.assert_array_equal(exact, expected)
    left = (resized[1] - size[1]) // 2
    expected = by_pillow(picture, resized, PIL.Image.BILINEAR)[top : top + size[0], left : left + size[1]]
    assert difference(recipes.classification(source, size, train=False)[0]["image"], expected).mean() < 0.5


def test_adms_crop_takes_a_rectangle():
    picture = texture(150, 200)
    halved = by_pillow(picture, (75, 100), PIL.Image.BOX)
    expected = by_pillow(halved, (48, 64), PIL.Image.BICUBIC)[12:36]
    np.testing.assert_array_equal(T.Render().map(T.AdmCrop((24, 64)).map({"image": picture}))["image"], expected)


@pytest.mark.parametrize("augment", [(), "deit", "big_vision"])
def test_the_crops_scale_holds_with_every_augmentation(augment):
    source = [{"image": texture(HEIGHT, WIDTH), "corners": vg.Points([[0, 0], [WIDTH, 0], [0, HEIGHT]])}]
    ds = recipes.classification(source, 32, scale=(0.3, 0.4), augment=augment, keep="corners")
    # RandAugment's turns and shears keep areas.
    shares = [32**2 / abs(np.linalg.det(ds[n]["corners"][1:] - ds[n]["corners"][0])) for n in range(20)]
    assert 0.28 < min(shares) < max(shares) < 0.42
