import collections
import json

import jax
import numpy as np
import pytest

import rooms
import viewgrain as vg
from support import assert_same, difference, real, take, write_files
from viewgrain import transforms as T

SIZES, VIEWS = [(24, 40), (16, 40)], [2, 3, 6]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    names = "CO3D", "ScanNet", "chunks", "TartanAir v2"
    return {name: write_files(tmp_path_factory.mktemp("scenes"), rooms.files_of(name)) for name in names}


def mixture(folders, size=SIZES, views=VIEWS, **options):
    sources = (vg.open(folders[name]) for name in ("CO3D", "ScanNet", "chunks"))
    datasets = [vg.recipes.point_maps(source, size, views, seed=n, **options) for n, source in enumerate(sources)]
    return vg.mix(datasets, [2, 1, 1], tag="dataset")


def assert_points_fit_their_pixels(batch):
    points, mask, depth = batch["points"], batch["point_mask"], batch["depth"]
    inverse, (height, width) = np.linalg.inv(batch["world_from_camera"].astype(float)), mask.shape[-2:]
    local = np.einsum("bvij,bvhwj->bvhwi", inverse[..., :3, :3], points) + inverse[:, :, None, None, :3, 3]
    pixels = np.einsum("bvij,bvhwj->bvhwi", batch["K"], local)[mask]
    expected = np.broadcast_to(np.dstack(np.mgrid[:height, :width][::-1]) + 0.5, (*mask.shape, 2))[mask]
    np.testing.assert_allclose(pixels[:, :2] / pixels[:, 2:], expected, atol=2e-3)
    np.testing.assert_allclose(pixels[:, 2], depth[mask], rtol=1e-4)
    assert (points[~mask].any(), depth[~mask].any()) == (False, False)
    np.testing.assert_allclose(batch["world_from_camera"][:, 0], np.tile(np.eye(4), (len(mask), 1, 1)), atol=1e-6)
    np.testing.assert_allclose(
        batch["K"][..., :2, 2], np.broadcast_to((width / 2, height / 2), (*mask.shape[:2], 2)), atol=1e-3
    )
    assert (batch["K"][..., 0, 0] > 0).all()
    for row in range(len(mask)):
        lengths = points[row][mask[row]] if mask[row].any() else batch["world_from_camera"][row, 1:, :3, 3]
        assert np.linalg.norm(lengths, axis=-1).mean() == pytest.approx(1, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["CO3D", "ScanNet", "TartanAir v2"])
@pytest.mark.parametrize("mirror", [False, True])
def test_points_lie_on_the_room_and_have_its_colours(folders, name, mirror):
    ds = vg.recipes.point_maps(vg.open(folders[name]), (120, 200), 3, mirror=mirror)
    (batch,) = take(vg.batches(ds, 6, workers=0), 1)
    assert_points_fit_their_pixels(batch)
    assert (batch["image"].shape, batch["image"].dtype, batch["points"].dtype) == (
        (6, 3, 120, 200, 3),
        "uint8",
        "float32",
    )
    signs = []
    for row, pose in enumerate(rooms.path()[batch["index"]]):
        mask = batch["point_mask"][row]
        worlds = {
            s: batch["points"][row][mask] * [s, 1, 1] / batch["scale"][row] @ pose[:3, :3].T + pose[:3, 3]
            for s in (1, -1)
        }
        signs.append(min(worlds, key=lambda sign: rooms.off_the_surfaces(worlds[sign]).mean()))
        assert np.median(rooms.off_the_surfaces(worlds[signs[-1]])) < 0.01
        assert np.median(difference(batch["image"][row][mask], rooms.colour_at(worlds[signs[-1]]))) < 8
    assert set(signs) == ({1, -1} if mirror else {1})


@pytest.mark.slow
def test_the_crop_is_the_largest_about_the_principal_point(folders):
    source = vg.open(folders["CO3D"])  # 320x240, with f (230, 238) and c (154, 125).
    for size, factor in (((46, 46), 23 / 115), ((20, 77), 38.5 / 154)):
        K = vg.recipes.point_maps(source, size, 2, train=False)[0]["K"][0]
        np.testing.assert_allclose(np.diag(K), (230 * factor, 238 * factor, 1), rtol=1e-6)
    ds = vg.recipes.point_maps(source, 46, 6)
    sides = np.concatenate([ds[i]["K"][:, 0, 0] for i in range(20)])  # At f = 230 a window of 230 gives its side.
    assert set(np.rint(sides).tolist()) == set(range(46, 62))
    outside = vg.View(image=source[0]["image"], camera=vg.Camera([[9, 0, -3], [0, 9, 5], [0, 0, 1]]))
    with pytest.raises(vg.DataError, match="principal point"):
        T.PrincipalCrop(8).random_map(outside, np.random.default_rng(0))


def test_shared_and_separate_jitter(folders):
    source, colours = vg.open(folders["chunks"]), [T.ColorJitter(brightness=(0.3, 0.9))]
    plain = vg.recipes.point_maps(source, 32, 4)
    for jitter, is_alike in (("shared", True), ("separate", False)):
        ds = vg.recipes.point_maps(source, 32, 4, jitter=jitter, colours=colours)
        factors = np.array(
            [ds[i]["image"].mean(axis=(1, 2, 3)) / plain[i]["image"].mean(axis=(1, 2, 3)) for i in range(8)]
        )
        assert (np.ptp(factors, axis=1).max() < 0.01, np.ptp(factors[:, 0]) > 0.2) == (is_alike, True)
    row = vg.recipes.point_maps(source, 32, 4, jitter="shared", normalize="[-1,1]", channels_first=True)[0]
    assert (row["image"].shape, row["image"].min() < 0) == ((4, 3, 32, 32), True)


def test_a_short_scene_repeats_views_and_a_lone_view_is_drawn_again(tmp_path, caplog):
    lone = rooms.scannet("b", rooms.film(40.0, 40.0, 32.0, 24.0, (48, 64), 1))
    source = vg.open(write_files(tmp_path, rooms.scannet("a") | lone))
    batch = next(iterator := iter(vg.batches(vg.recipes.point_maps(source, 16, 8), 7, workers=0)))
    assert (iterator.stats()["incomplete_rows"], "views will repeat" in caplog.text) == (7, True)
    assert (batch["is_repeat"] == [False] * 6 + [True] * 2).all()
    assert (np.sort(batch["view_index"][:, :6]) == range(6)).all()
    assert np.array_equal(batch["points"][:, 6:], batch["points"][:, :2])
    assert_points_fit_their_pixels(batch)
    (batch,) = take(vg.batches(vg.recipes.point_maps(source, 16, 2, train=False), 8, workers=0))
    assert (batch["valid"].tolist(), batch["index"].tolist()) == ([True] * 6 + [False] * 2, [*range(7), -1])


def test_a_still_camera_without_depth_does_not_set_the_scale(tmp_path):
    still = rooms.chunk_scene("still")
    still["cameras"][:] = still["cameras"][0]
    still["cameras"][:, 9] += 1e-6 * np.arange(6)
    source = vg.open(write_files(tmp_path, {"0.torch": rooms.torch_files.saved([still, rooms.chunk_scene("moving")])}))
    (training,) = take(vg.batches(vg.recipes.point_maps(source, 8, 3), 12, workers=0), 1)
    (evaluation,) = take(vg.batches(vg.recipes.point_maps(source, 8, 3, baseline=None, train=False), 12))
    assert (training["index"].min(), training["scale"].max() < 10, evaluation["scale"][:6].tolist()) == (
        6,
        True,
        [1] * 6,
    )


@pytest.mark.slow
def test_a_mixture_is_the_same_on_one_and_four_hosts_across_a_resume(folders):
    options = {"jitter": "shared", "mirror": True}
    whole = take(vg.batches(mixture(folders, **options), 4, workers=0), 8)
    iterator = iter(vg.batches(mixture(folders, **options), 4, workers=0, threads=0))
    assert_same([next(iterator) for _ in range(3)], whole[:3])
    state, hosts = json.loads(json.dumps(iterator.get_state())), []
    for host in range(4):
        iterator = iter(vg.batches(mixture(folders, **options), 4, shard=(host, 4), workers=2 * (host == 1)))
        iterator.set_state(state)
        hosts.append(take(iterator, 5))
    assert_same(
        [jax.tree.map(lambda *parts: np.concatenate(parts), *step) for step in zip(*hosts, strict=True)], whole[3:]
    )
    for batch in whole:
        assert_points_fit_their_pixels(batch)
        assert np.array_equal(batch["point_mask"].any(axis=(1, 2, 3)), batch["dataset"] != 2)
    assert {number for batch in whole for number in batch["dataset"].tolist()} == {0, 1, 2}
    shapes = collections.Counter(batch["depth"].shape for batch in whole[:6])
    assert shapes == {(rows, views, *size): 1 for rows, views in ((12, 2), (8, 3), (4, 6)) for size in SIZES}
    with pytest.raises(ValueError, match="another stream"):
        iter(vg.batches(mixture(folders, views=[2, 3], **options), 4)).set_state(state)


def tagged(count, **options):
    choices = {
        name: [lambda row, name=name: {"index": row["index"], "pad": np.zeros(len(name))}]
        for name in ("a", "bb", "ccc")
    }
    return vg.stream([{}] * count, [T.PerBatch(choices, {"a": 4, "bb": 2})], **options)


@pytest.mark.slow
def test_batches_of_varying_rows_skip_nothing_and_can_be_sharded():
    batches = vg.batches(ds := tagged(200), 8, epochs=1, workers=0)
    whole = take(batches)
    seen = np.concatenate([batch["index"][batch["valid"]] for batch in whole])
    assert (sorted(seen.tolist()), len(batches), batches.steps_per_epoch) == (list(range(200)), len(whole), len(whole))
    assert whole[-1]["valid"].any()
    assert_same(take(vg.batches(ds, 8, start_step=7, workers=0), 2), whole[7:9])
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
    for placed, batch in zip(take(vg.batches(ds, 8, sharding=sharding, microbatches=2), 3), whole, strict=False):
        assert np.array_equal(placed["index"], batch["index"].reshape(2, -1))
        assert placed["pad"].sharding.shard_shape(placed["pad"].shape)[1] == len(batch["index"]) // 8
    orders = {
        tuple(b["pad"].shape[1] for b in take(vg.batches(ds, 1, start_step=3 * n, threads=0), 3)) for n in range(12)
    }
    assert len(orders) > 3


def test_lists_that_cannot_work_are_refused(folders):
    source = vg.open(folders["chunks"])
    with pytest.raises(ValueError, match="one size or two"):
        vg.recipes.point_maps(source, [24, 40], 2)
    with pytest.raises(ValueError, match="same lists"):
        vg.batches(vg.mix([vg.recipes.point_maps(source, 8, views) for views in ([2, 3], [2, 4])], [1, 1]), 2)
    with pytest.raises(ValueError, match="endless"):
        vg.batches(tagged(9, train=False), 2)
    with pytest.raises(ValueError, match="one of the steps"):
        take(vg.batches(vg.stream(source, [T.EachView([T.PerBatch({"a": [T.Render()]})])]), 2, workers=0), 1)
    with pytest.raises(TypeError, match="no option 'usable_only'"):
        vg.recipes.point_maps(source, 8, 2, usable_only=True)
    evaluation = take(vg.batches(vg.recipes.point_maps(source, 8, np.array([2, 4]), train=False), 3))
    assert sorted(batch["depth"].shape[:2] for batch in evaluation) == [(3, 2), (3, 4)]
    assert len(take(vg.batches(vg.recipes.point_maps(source, 8, 2, pictures=7), 2, workers=0), 1)[0]["image"]) == 6


@pytest.mark.parametrize(("name", "most"), [("tartanair/v1", 0.005), ("seven_scenes", 0.015), ("gobjaverse", 0.005)])
def test_real_views_agree_on_their_points(name, most):
    row = vg.recipes.point_maps(vg.open(real(name)), (240, 320), 2, mirror=True, covisibility=0.4)[1]
    camera, points = vg.Camera(row["K"][1], row["world_from_camera"][1]), row["points"][0][row["point_mask"][0]]
    x, y = np.floor(camera.project(points)).astype(int).T
    inside = (x >= 0) & (x < 320) & (y >= 0) & (y < 240)
    seen = row["point_mask"][1][y[inside], x[inside]]
    assert np.median(np.linalg.norm(row["points"][1][y[inside], x[inside]] - points[inside], axis=1)[seen]) < most
