import collections
import json
import shutil
from pathlib import Path

import cv2
import jax
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import assert_same, difference, exr_channel, real, render, take, texture
from viewgrain import transforms as T
from viewgrain.conversion.samples.scenes import write_scenes


class Ring:
    """Scenes of the given lengths, whose views turn 10 degrees a frame. It notes what is read."""

    def __init__(self, *lengths):
        self.groups = np.repeat(np.arange(len(lengths)), lengths)
        self.frames, self.reads = np.concatenate([np.arange(n) for n in lengths]), []

    def __len__(self):
        return len(self.groups)

    def __getitem__(self, index):
        c, s = np.cos(np.radians(10 * self.frames[index])), np.sin(np.radians(10 * self.frames[index]))
        pose = [[c, 0, s, -2 * s], [0, 1, 0, 0], [-s, 0, c, -2 * c], [0, 0, 0, 1]]
        image = vg.Image(lambda: self.reads.append(index) or texture(12, 20))
        return vg.View(image=image, camera=vg.Camera(np.diag([9, 9, 1]), pose))


def reprojection_errors(first, second):
    """Of the first view's depth on the second's, as shares of the depth."""
    rows, columns = np.nonzero(first["depth"])
    rays = np.stack([columns + 0.5, rows + 0.5, np.ones(len(rows))], axis=1) @ np.linalg.inv(first["K"]).T
    pose = np.linalg.inv(second["world_from_camera"]) @ first["world_from_camera"]
    points = (rays * first["depth"][rows, columns, None]) @ pose[:3, :3].T + pose[:3, 3]
    x, y = np.floor((points / points[:, 2:]) @ second["K"][:2].T).astype(int).T
    inside = (x >= 0) & (y >= 0) & (x < second["depth"].shape[1]) & (y < second["depth"].shape[0])
    return abs(second["depth"][y[inside], x[inside]] / points[inside, 2] - 1)


def views_of(stacked):
    return [{key: column[i] for key, column in stacked.items()} for i in range(len(stacked["valid"]))]


@pytest.mark.slow
@pytest.mark.parametrize("data", ["generated", "gobjaverse"])
def test_depth_reprojects_onto_the_partner_after_random_crops(scenes, data):
    source = vg.open(scenes if data == "generated" else real(data))
    each = T.EachView([T.RandomResizedCrop((200, 260), scale=(0.4, 1)), T.Render()])
    ds = vg.stream(source, [T.SampleViews(source, 1, 1, angle=30), each])
    pairs = [pair for pair in map(ds.__getitem__, range(40)) if pair["target"][0]]
    error = np.median(np.concatenate([reprojection_errors(pair["context"][0], pair["target"][0]) for pair in pairs]))
    print(f"{data}: median reprojection error {error:.3%} over {len(pairs)} pairs")
    assert len(pairs) > 20
    assert error < 0.005


def test_the_recipe_gives_ln3diffs_keys_and_values(scenes):
    sample = vg.recipes.multiview(vg.open(scenes), 24, 32, sr_size=48, train=False)[14]
    picture = PIL.Image.open(scenes / "object_1/rgb/000002.png")
    picture = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    depth = np.nan_to_num(exr_channel((scenes / "object_1/rgb/000002_depth0001.exr").read_bytes(), "B"), posinf=0)
    pixels = {"img": (sample["img"] + 1) * 127.5, "img_sr": (sample["img_sr"] + 1) * 127.5}
    pixels["img_to_encoder"] = (sample["img_to_encoder"] * (0.229, 0.224, 0.225) + (0.485, 0.456, 0.406)) * 255
    for (key, actual), side in zip(pixels.items(), (24, 48, 32), strict=True):
        assert sample[key].dtype == np.float32
        assert difference(actual, np.asarray(picture.resize((side, side), PIL.Image.BILINEAR))).max() < 1.01

    rows, columns = np.nonzero(depth[2::4, 2::4])
    pose = np.loadtxt(scenes / "object_1/pose/000002.txt", np.float32)
    expected = {
        "depth": depth[2::4, 2::4],
        "depth_mask": depth[2::4, 2::4] > 0,
        "depth_mask_sr": depth[1::2, 1::2] > 0,
        "bbox": np.float32([rows.min(), columns.min(), rows.max(), columns.max()]),
        "c": np.float32([*pose, 1.025390625, 0, 0.5, 0, 1.025390625, 0.5, 0, 0, 1]),
        "index": 14,
    }
    assert_same([{key: value for key, value in sample.items() if key not in pixels}], [expected])


def test_lanczos_and_a_users_own_encoder(scenes):
    source, stored = vg.open(scenes), np.asarray(PIL.Image.open(scenes / "object_0/rgb/000000.png"))
    sample = vg.recipes.multiview(source, 24, lanczos=True, background=None, train=False, channels_first=True)[0]
    expected = cv2.resize(stored, (24, 24), interpolation=cv2.INTER_LANCZOS4)[..., :3].astype(np.float32) / 127.5 - 1
    np.testing.assert_array_equal(sample["img"], expected.transpose(2, 0, 1))
    assert sample["img_to_encoder"].shape == (3, 224, 224)
    own = vg.recipes.multiview(source, encoder_preprocess=lambda rgb: rgb[:5], background=None, train=False)[0]
    np.testing.assert_array_equal(own["img_to_encoder"], stored[:5, :, :3])


@pytest.mark.parametrize("data", ["generated", "gobjaverse"])
def test_lanczos_depth_gives_ln3diffs_depth_masks_and_box(scenes, data):
    source = vg.open(scenes if data == "generated" else real(data))
    stored = T.Render("depth").map(source[3])["depth"]
    small, large = (cv2.resize(stored, (side, side), interpolation=cv2.INTER_LANCZOS4) for side in (24, 48))
    rows, columns = np.nonzero(small > 0)
    expected = {
        "depth": small,
        "depth_mask": small > 0,
        "depth_mask_sr": large > 0,
        "bbox": np.float32([rows.min(), columns.min(), rows.max(), columns.max()]),
    }
    options = {"sr_size": 48, "train": False}
    sample = vg.recipes.multiview(source, 24, lanczos_depth=True, **options)[3]
    assert_same([{key: sample[key] for key in expected}], [expected])
    assert sample["depth_mask"].sum() > vg.recipes.multiview(source, 24, **options)[3]["depth_mask"].sum()


def test_lanczos_depth_on_a_disc_has_the_values_measured_with_ln3diffs_resize():
    y, x = np.mgrid[:512, :512] + 0.5
    depth = vg.Depth((np.hypot(x - 256, y - 256) < 150).astype(np.float32))
    view = vg.View(image=vg.Image(texture(512, 512)), depth=depth, camera=vg.Camera(np.diag([9, 9, 1]), np.eye(4)))
    sample = vg.recipes.multiview([view], 64, lanczos_depth=True)[0]
    assert sample["depth_mask"].sum() == 1156
    assert (sample["depth"].min(), sample["depth"].max()) == pytest.approx((-0.19, 1.19), abs=0.005)


def test_encoder_alpha_gives_the_stored_rgba_and_follows_a_flip(tmp_path):
    stored = np.dstack([texture(12, 20), texture(12, 20, seed=1)[..., 0]])
    PIL.Image.fromarray(stored).save(tmp_path / "view.png")
    view = Ring(1)[0].replace(image=vg.Image((tmp_path / "view.png").read_bytes()))
    options = {"encoder_preprocess": np.copy, "encoder_alpha": True, "lanczos": True, "train": False}
    ds = vg.recipes.multiview([view, T.Flip(allow_posed=True).map(view)], background=None, **options)
    np.testing.assert_array_equal(ds[0]["img_to_encoder"], stored)
    np.testing.assert_array_equal(ds[1]["img_to_encoder"], stored[:, ::-1])
    assert ds[0]["img"].shape == (64, 64, 3)
    with pytest.raises(ValueError, match="background=None"):
        vg.recipes.multiview([view], **options)


def test_view_step_picks_the_views_of_ln3diffs_overfit_mode(tmp_path):
    write_scenes(tmp_path, objects=1, views=50, size=8)
    source = vg.open(tmp_path, scenes=1, view_step=50 // 4 + 1)
    assert [int(Path(source[i]["image"].origin).stem) for i in range(len(source))] == [0, 13, 26, 39]


def test_padded_rows_keep_a_masked_loss_finite():
    (batch,) = take(vg.batches(vg.recipes.view_sets(Ring(3), 4, 1, 1, train=False), 4))
    assert np.isfinite(T.plucker(batch["target"]["K"], batch["target"]["world_from_camera"], 4)).all()
    assert (batch["target"]["index"][3].tolist(), batch["target"]["valid"][3].tolist()) == ([-1], [False])


def test_a_view_that_lacks_the_depth_of_the_others_is_a_bad_record():
    views = [Ring(1)[0], Ring(1)[0].replace(depth=vg.Depth(np.ones((12, 20))))]
    with pytest.raises(vg.DataError, match="record 0: it has no depth"):
        vg.recipes.multiview(views, train=False)[0]


def test_no_depth_and_an_empty_mask():
    assert sorted(vg.recipes.multiview(Ring(2))[0]) == ["c", "img", "img_sr", "img_to_encoder", "index"]
    assert (
        vg.recipes.multiview([Ring(1)[0].replace(depth=vg.Depth(np.zeros((12, 20))))])[0]["bbox"].tolist() == [-1] * 4
    )


@pytest.mark.parametrize("allow_same", [False, True])
def test_partners_are_other_views_of_the_object_drawn_evenly(allow_same):
    source = Ring(4, 1, 2)
    ds = vg.stream(source, [T.PairViews(source, allow_same=allow_same)])
    counts = collections.Counter((pair["index"], pair["novel"]["index"]) for pair in map(ds.__getitem__, range(2100)))
    same_object = {(a, b) for a in range(7) for b in range(7) if source.groups[a] == source.groups[b]}
    assert set(counts) == {(a, b) for a, b in same_object if a != b or allow_same or a == 4}
    assert min(counts.values()) > 50
    assert not source.reads


@pytest.mark.slow
def test_pairs_and_sets_are_the_same_on_any_topology(scenes):
    source = vg.open(scenes)
    for ds in (vg.recipes.multiview(source, 8, 8, True, sr_size=8), vg.recipes.view_sets(source, 8, 2, 2, angle=90)):
        whole = take(vg.batches(ds, 4, workers=0), 3)
        half = vg.batches(ds, 4, shard=(1, 2), workers=1)
        assert_same(take(half, 3), jax.tree.map(lambda column: column[2:], whole))
        iter(half).set_state(iter(vg.batches(ds, 4)).get_state())


def test_ln3diffs_modes(scenes, tmp_path):
    evaluation = vg.open(scenes, scenes=["object_1"], view_step=5)
    assert [evaluation.name(i) for i in range(len(evaluation))] == [f"object_1/rgb/{i:06d}.png" for i in (0, 5, 10)]
    (batch,) = take(vg.batches(vg.recipes.multiview(evaluation, 8, 8, reference_view=10, train=False), 3))
    cameras = vg.recipes.camera_vectors(vg.open(scenes, scenes=["object_1"]))
    np.testing.assert_array_equal(batch["nv_c"], cameras[::5])
    np.testing.assert_array_equal(batch["c"], cameras[[10] * 3])

    overfit = vg.open(shutil.copytree(scenes, tmp_path / "copy"), scenes=1, spaced_views=4, cache="decoded")
    assert [overfit.name(i)[-6:-4] for i in range(4)] == ["00", "03", "06", "09"]
    batches = vg.batches(vg.recipes.multiview(overfit, 8, 8, novel_view=True), 4, workers=0)
    expected = take(batches, 3)
    shutil.rmtree(tmp_path / "copy")
    assert_same(take(batches, 3), expected)
    with pytest.raises(vg.DataError, match="no scene 'chair'"):
        vg.open(scenes, scenes=["chair"])


def drawn(source, context, target, count=200, **bounds):
    ds = vg.stream(source, [T.SampleViews(source, context, target, **bounds)])
    for sample in map(ds.__getitem__, range(count)):
        lists = [[view["index"] for view in sample[role] if view] for role in ("context", "target")]
        assert (len(sample["context"]), len(sample["target"]), lists[0][0]) == (context, target, sample["index"])
        assert len({*lists[0], *lists[1]}) == len(lists[0] + lists[1])
        assert len(set(source.groups[lists[0] + lists[1]])) == 1
        yield lists


def test_uniform_sets_and_short_scenes():
    sizes = {(len(context), len(target)) for context, target in drawn(Ring(9, 3, 2, 1), 2, 3)}
    assert sizes == {(2, 3), (2, 1), (1, 1), (1, 0)}
    assert {target[0] for _, target in drawn(Ring(9), 2, 3)} == set(range(9))


def test_sets_bounded_by_gap():
    gaps = set()
    for (first, second, middle), targets in drawn(Ring(30), 3, 2, gap=(2, 8)):
        gaps.add(second - first)
        assert len(targets) == 2
        assert all(min(first, second) < view < max(first, second) for view in (middle, *targets))
    assert gaps == {*range(-8, -3), *range(4, 9)}
    assert {abs(t - c[0]) for c, targets in drawn(Ring(30), 1, 2, gap=(2, 4)) for t in targets} == {2, 3, 4}
    assert {len(c + t) for c, t in drawn(Ring(3), 2, 2, gap=(5, 9))} == {1}


def test_sets_bounded_by_angle():
    steps = {(view - c[0] + 18) % 36 - 18 for c, t in drawn(Ring(36), 2, 2, angle=(15, 35)) for view in c[1:] + t}
    assert steps == {-3, -2, 2, 3}


def test_only_chosen_views_are_read_and_padding_is_marked():
    source = Ring(20, 2)
    ds = vg.recipes.view_sets(source, (6, 8), 2, 3, train=False, channels_first=True, normalize="[0,1]")
    full, short = ds[3], ds[21]
    assert sorted(source.reads) == sorted([*full["context"]["index"], *full["target"]["index"], 20, 21])
    assert (short["context"]["index"].tolist(), short["target"]["index"].tolist()) == ([21, -1], [20, -1, -1])
    assert short["target"]["valid"].tolist() == [True, False, False]
    assert short["target"]["image"].shape == (3, 3, 6, 8)
    assert np.isfinite(np.linalg.inv(short["target"]["world_from_camera"])).all()


@pytest.mark.slow
@pytest.mark.parametrize(("crop", "within", "across"), [("center", 1, 1), ("shared", 1, 9), ("independent", 4, 9)])
def test_shared_and_independent_crops(crop, within, across):
    ds = vg.recipes.view_sets(Ring(9), 12, 2, 2, crop=crop)
    offsets = [
        {*sample["context"]["K"][:, 0, 2], *sample["target"]["K"][:, 0, 2]} for sample in map(ds.__getitem__, range(90))
    ]
    assert (max(map(len, offsets)), len(set().union(*offsets))) == (within, across)


@pytest.mark.parametrize("scale", ["baseline", "distance"])
def test_relative_and_scaled_worlds_stay_true(scenes, scale):
    plain, moved = (
        vg.recipes.view_sets(vg.open(scenes), 96, 2, 1, gap=2, **o)[5] for o in ({}, {"relative": True, "scale": scale})
    )
    poses = moved["context"]["world_from_camera"]
    np.testing.assert_allclose(poses[0], np.eye(4), atol=1e-6)
    assert (np.linalg.norm(poses[1, :3, 3]) if scale == "baseline" else moved["scale"] * 1.2) == pytest.approx(1, 1e-5)
    np.testing.assert_allclose(moved["target"]["depth"], plain["target"]["depth"] * moved["scale"], rtol=1e-6)
    assert np.median(reprojection_errors(views_of(moved["context"])[0], views_of(moved["target"])[0])) < 0.01


def test_an_index_fixes_the_views_and_counts_absent_ones(scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "scenes")
    (root / "object_2/rgb/000001.png").unlink()
    index = {"object_2": {"context": [9, 2], "target": [4]}, "object_1": None, "gone": {"context": [0], "target": []}}
    (tmp_path / "index.json").write_text(json.dumps(index))
    for source in (vg.open(root), vg.convert(root, tmp_path / "converted")):
        (sample,) = vg.recipes.view_sets(source, 8, 2, 2, index=tmp_path / "index.json", train=False)
        records = [*sample["context"]["index"], sample["target"]["index"][0]]
        assert [source.name(record) for record in records] == [f"object_2/rgb/{i:06d}.png" for i in (9, 2, 4)]
        assert sample["target"]["valid"].tolist() == [True, False]
    with pytest.raises(ValueError, match="more than context=1"):
        vg.recipes.view_sets(source, 8, 1, 2, index=index)
    assert not vg.recipes.view_sets(source, 8, 1, 1, index={"object_2": {"context": [1], "target": [0]}})[0]["valid"]


def test_recipes_remove_distortion():
    view = vg.View(
        image=vg.Image(texture(40, 40)), camera=vg.Camera([[40, 0, 20], [0, 40, 20], [0, 0, 1]], distortion=[-0.4])
    )
    sample = vg.recipes.multiview([view], 40)[0]
    np.testing.assert_array_equal(np.rint((sample["img"] + 1) * 127.5), render(view, T.Undistort())["image"])
    assert difference(render(view, T.Undistort())["image"], render(view)["image"]).mean() > 5
