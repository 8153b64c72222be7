"""Masks, strays and odd records in the recipes for posed views."""

import json

import cv2
import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import encode, exr, real, render, take, texture, write_files
from viewgrain import transforms as T

SIZE = 48, 64
SHOT = rooms.film(46.0, 47.0, 32.0, 24.0, SIZE)
KEPT = np.add.outer(np.arange(48), np.arange(64)) > 40
MASK = encode(np.uint8(KEPT) * 255)


def studio(scene, masks=True):
    files, frames = {}, []
    for i, picture in enumerate(SHOT.pictures()):
        paths = {"file_path": f"images/{i}.png", "depth_file_path": f"depth/{i}.png"}
        paths |= {"mask_path": f"masks/{i}.png"} if masks else {}
        files |= dict(zip(paths.values(), [picture, rooms.png16(SHOT.depths[i], 1000), MASK], strict=False))
        frames.append(paths | {"transform_matrix": (SHOT.poses[i] @ rooms.GL).tolist()})
    files["transforms.json"] = json.dumps(rooms.lens_keys(SHOT) | {"frames": frames})
    return {f"{scene}/{name}": data for name, data in files.items()}


def wai():
    """The predictions are square, and so is `odd`, which is none."""
    files, frames, K = {}, [], SHOT.K * [[1.5], [2], [1]]
    for i, picture in enumerate(SHOT.pictures()):
        own, square = (exr({"Y": depth}) for depth in (SHOT.depths[i], rooms.cast(K, SHOT.poses[i], (96, 96))[1]))
        stretched = encode(cv2.resize(np.uint8(KEPT) * 255, (192, 192), interpolation=cv2.INTER_NEAREST))
        contents = {"file_path": picture, "depth": own, "mask": MASK, "mvs": square, "odd": square, "moge": stretched}
        files |= {f"{key}/{i}.png": data for key, data in contents.items()}
        frames.append({key: f"{key}/{i}.png" for key in contents} | {"transform_matrix": SHOT.poses[i].tolist()})
    depth, mvs, odd = ({"frame_key": key, "format": "depth"} for key in ("depth", "mvs", "odd"))
    mask, moge = ({"frame_key": key, "format": "binary"} for key in ("mask", "moge"))
    kinds = {"depth": depth, "odd": odd, "mask": mask, "pred_depth": {"mvs": mvs}, "pred_mask": {"moge2": moge}}
    return files | {
        "scene_meta.json": json.dumps(rooms.lens_keys(SHOT) | {"frames": frames, "frame_modalities": kinds})
    }


def maps(source, row=0):
    return vg.recipes.point_maps(source, SIZE, 2, train=False)[row]


def mean_distance(sample, where=True):
    return np.linalg.norm(sample["points"], axis=-1)[sample["point_mask"] & where].mean()


def test_nerfstudios_mask_takes_points_out_wherever_the_record_goes(tmp_path):
    source = vg.open(write_files(tmp_path / "data", studio("a") | studio("b", masks=False)))
    converted = vg.convert(source, tmp_path / "out", workers=0)
    for each, masked, plain in ((source, 0, 6), (converted, 0, 6), (converted[[7, 8, 1, 2]], 2, 0)):
        sample = maps(each, masked)
        np.testing.assert_array_equal(sample["point_mask"], [KEPT] * 2)
        assert (sample["points"][:, ~KEPT].any(), sample["depth"][:, ~KEPT].any()) == (False, False)
        assert mean_distance(sample) == pytest.approx(1, 1e-5)
        assert maps(each, plain)["point_mask"].all()
    (batch,) = take(vg.batches(vg.recipes.point_maps(source, SIZE, 2, train=False), 12, workers=0), 1)
    assert batch["point_mask"].all(axis=(1, 2, 3)).tolist() == [False] * 6 + [True] * 6
    assert render(source[0])["depth"].all()


def test_only_a_chosen_mask_of_wai_applies(tmp_path):
    assert maps(vg.open(write_files(tmp_path, wai())))["point_mask"].all()
    np.testing.assert_array_equal(maps(vg.open(tmp_path, mask="mask"))["point_mask"], [KEPT] * 2)


def test_predictions_are_stretched_over_the_picture(tmp_path):
    source = vg.open(write_files(tmp_path / "data", wai()), depth="pred_depth/mvs", mask="pred_mask/moge2")
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        assert np.median(abs(render(each[2])["depth"] / SHOT.depths[2] - 1)) < 0.003
        np.testing.assert_array_equal(maps(each)["point_mask"], [KEPT] * 2)
    with pytest.raises(vg.DataError, match="96x96, but its view is 64x48"):
        render(vg.open(tmp_path / "data", depth="odd")[0])


class Scene(list):
    @property
    def groups(self):
        return np.zeros(len(self), np.int32)


def scene(depths=SHOT.depths):
    fields = zip(SHOT.images, depths, SHOT.poses, strict=True)
    return Scene(vg.View(image=vg.Image(i), depth=vg.Depth(d), camera=vg.Camera(SHOT.K, p)) for i, d, p in fields)


@pytest.mark.parametrize("size", [SIZE, (192, 256)])
@pytest.mark.parametrize(("share", "far"), [(0.001, (6e4, 6e4)), (0.01, (65, 65)), (0.06, (100, 5000))])
def test_strays_do_not_set_the_scale(share, far, size):
    rng = np.random.default_rng(0)
    is_stray = rng.random(SIZE) < share
    strays = scene([np.where(is_stray, rng.uniform(*far, SIZE), depth) for depth in SHOT.depths])
    holes = scene([depth * ~is_stray for depth in SHOT.depths])
    scales = (vg.recipes.point_maps(each, size, 2, gap=1, train=False)[0]["scale"] for each in (strays, holes))
    assert (is_stray.any(), next(scales)) == (True, pytest.approx(next(scales), 1e-5))


def test_a_real_far_background_counts():
    sample = vg.recipes.point_maps(vg.open(real("tartanair/v2")), 320, 3, train=False)[0]
    assert (sample["depth"].max() > 25, mean_distance(sample)) == (True, pytest.approx(1, 1e-4))


@pytest.mark.parametrize("lost", ["depth", "masks"])
def test_a_lost_file_makes_a_bad_record(tmp_path, lost):
    (write_files(tmp_path / "data", studio("a")) / f"a/{lost}/3.png").unlink()
    source = vg.open(tmp_path / "data")
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        ds = vg.recipes.point_maps(each, SIZE, 2, gap=5)
        with pytest.raises(vg.DataError, match=f"3.*its {lost.removesuffix('s')} file is absent"):
            take(vg.batches(ds, 6, workers=0), 1)
    (batch,) = take(vg.batches(vg.recipes.point_maps(source, SIZE, 2, gap=5), 6, workers=0, on_error="replace"), 1)
    assert (3 in batch["view_index"], batch["point_mask"].any(axis=(2, 3)).all()) == (False, True)


@pytest.mark.parametrize("size", [None, SIZE, (24, 32)])
def test_rays_obey_the_mask_and_need_its_file(tmp_path, size):
    root = write_files(tmp_path, studio("a"))
    for lost in ("masks/3.png", "depth/2.png"):
        (root / "a" / lost).unlink()
    kept = KEPT[1::2, 1::2] if size == (24, 32) else KEPT
    source = vg.open(root)
    columns, rows = vg.recipes.rays(source[:3], 512, size=size, near=1, far=2)[0]["pixels"].T
    assert kept[rows, columns].all()
    whole = vg.recipes.rays(source, size=size, near=1, far=2, train=False)
    np.testing.assert_array_equal(whole[2]["mask"], kept)
    with pytest.raises(vg.DataError, match=r"3.*its mask file is absent"):
        whole[3]


@pytest.mark.parametrize("lost", ["depth", "masks"])
def test_view_sets_name_the_view_whose_file_is_lost(tmp_path, lost):
    (write_files(tmp_path, studio("a")) / f"a/{lost}/3.png").unlink()
    source = vg.open(tmp_path)
    fixed = vg.recipes.view_sets(source, 8, 1, 1, index={"a": {"context": [0], "target": [3]}}, train=False)
    with pytest.raises(vg.DataError, match=r"images/3\.png"):
        take(vg.batches(fixed, 1, workers=0))
    (batch,) = take(vg.batches(vg.recipes.view_sets(source, 8, 1, 1), 12, workers=0, on_error="replace"), 1)
    assert (3 in batch["context"]["index"], 3 in batch["target"]["index"]) == (False, False)


def test_co3ds_depth_is_not_served_without_its_mask(tmp_path):
    (write_files(tmp_path, rooms.co3d(SHOT)) / "apple/12_34_56/depth_masks/frame000002.png").unlink()
    assert ["depth" in view for view in vg.open(tmp_path)] == [True, False, *[True] * 4]
    assert "depth" in vg.open(tmp_path, depth_masks=False)[1]


class Odd:
    """A source whose first record is bad, or is changed by `change`."""

    def __init__(self, source, change):
        self.source, self.change, self.groups = source, change, source.groups

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return self.source[index] if index else self.change(self.source[0])


def unreadable(view):
    raise vg.DataError("record 0", "it is damaged", "Remove it.")


def bare(view):
    return vg.View(image=view["image"])


def mistyped(view):
    return view.replace({key: "text" for key in ("camera", "depth", "mesh") if key in view})


@pytest.mark.parametrize("change", [unreadable, bare, mistyped])
def test_a_probed_record_does_not_decide_the_recipe(poses, change):
    clean = scene()
    assert vg.recipes.multiview(Odd(clean, change), 8, train=False)[1].keys() >= {"depth", "bbox"}
    sets = vg.recipes.view_sets(Odd(clean, change), 8, 2, 3, angle=90, scale="baseline", fov=100, train=False)
    assert sorted([*sets[1]["context"]["index"], *sets[1]["target"]["index"]]) == [1, 2, 3, 4, 5]
    assert maps(Odd(clean, change), 1)["point_mask"].all()
    for action in (lambda: sets[0], lambda: vg.recipes.camera_vectors(Odd(clean, change))):
        with pytest.raises(vg.DataError, match="record 0"):
            action()
    objects = vg.open(poses)
    odd, usual = (vg.recipes.pose(each, train=False, targets=True)[1] for each in (Odd(objects, change), objects))
    assert {key: np.shape(value) for key, value in odd.items()} == {key: np.shape(v) for key, v in usual.items()}


@pytest.mark.parametrize("before", [[], [T.Flip(allow_posed=True)]])
def test_rays_keep_their_random_background(before):
    rgba = texture(*SIZE, channels=4)
    source = [vg.View(image=vg.Image(encode(rgba)), camera=vg.Camera(SHOT.K))]
    ds = vg.stream(source, [T.RandomComposite(), *before, T.SampleRays(source, 50, near=1, far=2)])
    (batch,) = take(vg.batches(ds, 3, workers=0), 1)
    seen = (rgba[:, ::-1] if before else rgba)[batch["pixels"][..., 1], batch["pixels"][..., 0]] / 255
    expected = seen[..., :3] * seen[..., 3:] + (1 - seen[..., 3:]) * batch["background"][:, None] / 255
    np.testing.assert_allclose(batch["colours"], expected, atol=1.5 / 255)
    assert len(np.unique(batch["background"], axis=0)) == 3
