"""From BOP files to batches and back to poses."""

import csv
import json
import pickle
import shutil
import sys

import cv2
import jax
import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import assert_same, difference, real, render, take, viewgrain
from viewgrain import write_bop_results
from viewgrain.checks import poses as pose_check
from viewgrain.transforms import pose as P
from viewgrain.transforms.pose.rotations import KINDS


@pytest.fixture(scope="module", params=["generated", "bop_tudl", "bop_lmo"])
def source(request, poses):
    return vg.open(poses if request.param == "generated" else real(request.param))


def degrees(one, other):
    return np.degrees(2 * np.arcsin(np.linalg.norm(one - other) / 8**0.5))


def by_pnp(sample, pixels, K):
    seen = sample["roi_mask_obj"] > 0
    points = ((sample["roi_xyz"] - 0.5) * sample["roi_extent"])[seen].astype(float)
    _, vector, translation = cv2.solvePnP(
        points, pixels[seen].astype(float), K.astype(float), None, flags=cv2.SOLVEPNP_SQPNP
    )
    return cv2.Rodrigues(vector)[0], translation.ravel()


@pytest.mark.slow
def test_pnp_on_a_samples_own_maps_gives_the_annotated_pose(source):
    ds, centres = vg.recipes.pose(source, seed=5), np.stack(np.meshgrid(np.arange(64), np.arange(64)), -1) + 0.5
    for sample in (ds[i] for i in range(40)):
        view, size = source[sample["index"]], np.array([sample["im_W"], sample["im_H"]])
        in_the_frame = sample["roi_coord_2d"] * (size - 1) + 0.5
        for pixels, K in (
            (in_the_frame, sample["cam"]),
            (centres, sample["roi_cam_out"]),
            (4 * centres - 1.5, sample["roi_cam"]),
        ):
            rotation, translation = by_pnp(sample, pixels, K)
            assert degrees(rotation, view["rotation"]) < 1
            assert np.linalg.norm(translation - view["translation"]) < 0.01 * np.linalg.norm(view["translation"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_pose_targets_invert_inside_jit(source, kind):
    @jax.jit
    def poses_of(batch):
        translation = P.decode_translation(batch["trans_ratio"], batch)
        return P.decode_rotation(batch[kind], kind, translation), translation

    (batch,) = take(vg.batches(vg.recipes.pose(source, rotation=kind, size=16), 6, threads=0), 1)
    for index, rotation, translation in zip(batch["index"], *poses_of(batch), strict=True):
        assert degrees(np.asarray(rotation), source[index]["rotation"]) < 0.5
        np.testing.assert_allclose(translation, source[index]["translation"], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generated", "bop_tudl"])
def test_cast_silhouettes_and_depth_match_the_files(name, poses):
    overlaps, errors = [], []
    for view in vg.open(poses if name == "generated" else real(name)):
        stored, (height, width) = vg.transforms.Render(["mask", "mask_visib", "depth"]).map(view), view.size
        grid = np.arange(width) + 0.5, np.arange(height) + 0.5
        depth = view["mesh"].cast(view["camera"].K, view["rotation"], view["translation"], *grid)[0]
        overlaps.append(((depth > 0) & (stored["mask"] > 0)).sum() / ((depth > 0) | (stored["mask"] > 0)).sum())
        errors.append(abs(depth - stored["depth"])[(depth > 0) & (stored["mask_visib"] > 0)])
    assert np.mean(overlaps) > 0.99
    assert np.median(np.concatenate(errors)) < 0.0005


def test_the_keys_shapes_and_nested_masks(poses, pictures):
    ds = vg.recipes.pose(vg.open(poses), "lmo", backgrounds=vg.open(pictures), background_probability=1, bins=64)
    (batch,) = take(vg.batches(ds, 24, workers=0), 1)
    expected = {
        "roi_img": (256, 256, 3), "roi_coord_2d": (64, 64, 2), "roi_xyz": (64, 64, 3), "roi_mask_obj": (64, 64),
        "roi_extent": (3,), "roi_points": (386, 3), "sym_info": (315, 3, 3), "allo_rot6d": (6,), "ego_rot": (3, 3),
        "trans": (3,), "trans_ratio": (3,), "cam": (3, 3), "bbox": (4,), "roi_wh": (2,), "scale": (),
    }  # fmt: skip
    assert {key: (batch[key].shape[1:], batch[key].dtype) for key in expected} == {
        k: (s, np.float32) for k, s in expected.items()
    }
    assert 0 <= batch["roi_img"].min() < batch["roi_img"].max() <= 1
    whole, visible, kept = (batch[f"roi_mask_{name}"] for name in ("obj", "visib", "trunc"))
    assert (kept <= visible).all()
    assert (visible <= whole).all()
    assert 0 < kept.sum() < 0.95 * visible.sum() < 0.9 * whole.sum()
    assert np.array_equal(batch["roi_region"] > 0, whole > 0)
    assert (batch["roi_xyz"][whole == 0] == 0.5).all()
    assert np.array_equal((batch["roi_xyz_bin"] == 64).all(axis=-1), visible == 0)
    assert batch["sym_count"].tolist() == [{1: 1, 2: 315, 5: 2}[number] for number in batch["obj_id"]]
    assert batch["roi_cls"].tolist() == [{1: 0, 2: 1, 5: 2}[number] for number in batch["obj_id"]]


def test_the_crop_is_gdr_nets_and_can_be_bgr_with_channels_first(poses):
    source = vg.open(poses, split="test")
    sample = vg.recipes.pose(source, shortest_edge=0, bgr=True, channels_first=True, bins=8)[3]
    k, (x, y) = 256 / sample["scale"], sample["bbox_center"]
    picture = cv2.imread(str(poses / f"test/000001/rgb/{sample['im_id']:06d}.png"))
    expected = cv2.warpAffine(picture, np.array([[k, 0, 128 - k * x], [0, k, 128 - k * y]]), (256, 256))
    assert difference(sample["roi_img"].transpose(1, 2, 0) * 255, expected).mean() < 0.05
    assert [sample[key].shape for key in ("roi_xyz", "roi_xyz_bin", "roi_coord_2d")] == [
        (3, 64, 64),
        (3, 64, 64),
        (2, 64, 64),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("shortest_edge", [0, 150])
def test_files_and_depth_give_the_coordinates_that_rays_do(poses, tmp_path, shortest_edge):
    root = shutil.copytree(poses, tmp_path / "poses")
    (root / "test/xyz_crop/000001").mkdir(parents=True)
    for view in vg.open(root, split="test"):
        xyz = view["mesh"].cast(
            view["camera"].K, view["rotation"], view["translation"], np.arange(320) + 0.5, np.arange(240) + 0.5
        )[1]
        rows, columns = np.nonzero(xyz.any(axis=2))
        crop = xyz[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1].astype(np.float16)
        stored = {"xyxy": [columns.min(), rows.min(), int(columns.max()), int(rows.max())], "xyz_crop": crop}
        (root / f"test/xyz_crop/000001/{view['im_id']:06d}_{view['gt_id']:06d}-xyz.pkl").write_bytes(
            pickle.dumps(stored, 2)
        )
    for source in (vg.open(root, split="test"), vg.convert(root, tmp_path / "converted", split="test", workers=0)):
        streams = [vg.recipes.pose(source, xyz=xyz, shortest_edge=shortest_edge) for xyz in ("mesh", "files", "depth")]
        for rays, *others in ([ds[i] for ds in streams] for i in range(len(source))):
            for other in others:
                both = (rays["roi_mask_visib"] > 0) & (other["roi_mask_visib"] > 0)
                assert both.sum() > 0.8 * rays["roi_mask_visib"].sum()
                assert np.median(abs(rays["roi_xyz"] - other["roi_xyz"])[both]) < 0.015
    with pytest.raises(vg.DataError, match=r"rgb/.*xyz_crop"):
        vg.recipes.pose(vg.open(poses), xyz="files")[0]


def test_presets_and_repeats_choose_the_records(poses):
    source = vg.open(poses, split="all")
    seen = {i for i, view in enumerate(source) if view["visib_fract"] > 0.2}
    assert len(seen) < len(source)
    for options in ({}, {"repeat_threshold": 4}):
        ds = vg.recipes.pose(source, "ycbv", size=8, output_size=8, **options)
        assert {int(ds[i]["index"]) for i in range(70)} == seen


def test_backgrounds_and_colours_are_for_training_only(poses, pictures):
    source, options = vg.open(poses), {"backgrounds": vg.open(pictures), "colour": "roi10d", "colour_probability": 1}
    assert_same([vg.recipes.pose(source, train=False, **options)[1]], [vg.recipes.pose(source, train=False)[1]])
    plain, changed = vg.recipes.pose(source)[1], vg.recipes.pose(source, **options)[1]
    assert difference(plain.pop("roi_img"), changed.pop("roi_img")).mean() > 0
    assert_same([plain], [changed])


@pytest.mark.slow
def test_workers_give_the_same_batches(poses):
    ds = vg.recipes.pose(vg.open(poses), "lmo", size=32)
    assert_same(take(vg.batches(ds, 4, workers=1), 2), take(vg.batches(ds, 4, threads=0), 2))


def test_each_detection_is_seen_once_and_reaches_the_results_file(poses, tmp_path):
    truth = vg.open(poses, split="test")
    detections = [
        {
            "scene_id": 1,
            "image_id": int(v["im_id"]),
            "category_id": int(v["obj_id"]),
            "bbox": [9.5, 20, 50 + i, 40],
            "score": i / 10,
            "time": i,
        }
        for i, v in enumerate(truth)
    ]
    source = vg.open(poses, detections=detections)
    batches = take(vg.batches(vg.recipes.pose(source, shortest_edge=0, train=False), 4))
    assert "roi_xyz" not in batches[0]
    assert batches[0]["bbox_est"][0].tolist() == [9.5, 20, 58.5, 59]
    assert (batches[0]["bbox_center"][0].tolist(), batches[0]["scale"][0]) == ([34, 39.5], 73.5)
    for batch in batches:
        batch |= {key: np.array([truth[i][key] for i in batch["index"]]) for key in ("rotation", "translation")}
    assert write_bop_results(tmp_path / "results.csv", batches) == len(truth)
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    annotated = json.loads((poses / "test/000001/scene_gt.json").read_text())
    assert [float(row["score"]) for row in rows] == pytest.approx([d["score"] for d in detections])
    assert len({(row["im_id"], row["time"]) for row in rows}) == 3
    for row in rows:
        (entry,) = (entry for entry in annotated[row["im_id"]] if entry["obj_id"] == int(row["obj_id"]))
        np.testing.assert_allclose(
            np.array(f"{row['R']} {row['t']}".split(), float), entry["cam_R_m2c"] + entry["cam_t_m2c"], 1e-7
        )
    with pytest.raises(ValueError, match="no poses to train on"):
        vg.recipes.pose(source)
    with pytest.raises(ValueError, match="not finite"):
        write_bop_results(tmp_path / "results.csv", [batches[0] | {"translation": np.full((4, 3), np.nan)}])
    assert len((tmp_path / "results.csv").read_text().splitlines()) == len(truth) + 1


def test_real_results_are_written_as_they_were(tmp_path):
    (file,) = real("bop_results").glob("*.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    batch = {key: np.array([row[key].split() for row in rows], float).squeeze() for key in rows[0]}
    write_bop_results(
        tmp_path / "out.csv", [batch | {"rotation": batch["R"].reshape(-1, 3, 3), "translation": batch["t"] / 1000}]
    )
    written = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(written[0]) == list(rows[0])
    for key, values in batch.items():
        np.testing.assert_allclose(np.array([row[key].split() for row in written], float).squeeze(), values, 1e-8)


@pytest.mark.slow
def test_check_passes_and_show_draws(source, capsys):
    from viewgrain.drawing import show

    assert pose_check.report(source)
    assert "Poses and meshes fit" in capsys.readouterr().out
    assert np.asarray(show.sheet(source))[-150:].std() > 50


def transposed(root):
    path = root / "test/000001/scene_gt.json"
    poses = json.loads(path.read_text())
    for entry in (entry for entries in poses.values() for entry in entries):
        entry["cam_R_m2c"] = np.reshape(entry["cam_R_m2c"], (3, 3)).T.ravel().tolist()
    path.write_text(json.dumps(poses))


def wrong_depth_scale(root):
    path = root / "test/000001/scene_camera.json"
    path.write_text(path.read_text().replace('"depth_scale": 0.1', '"depth_scale": 1.0'))


def another_mesh(root):
    shutil.copy(root / "models/obj_000002.ply", root / "models/obj_000005.ply")


@pytest.mark.parametrize(
    ("mistake", "named"),
    [(transposed, "transposed"), (wrong_depth_scale, "depth_scale=0.1"), (another_mesh, "check the mesh")],
)
def test_check_names_planted_mistakes(poses, tmp_path, capsys, mistake, named):
    from viewgrain.checks import records as record_check

    mistake(root := shutil.copytree(poses, tmp_path / "poses"))
    assert not record_check.report(vg.open(root, split="test"))
    assert named in capsys.readouterr().out


def test_check_names_absent_meshes_and_not_the_annotations(poses, tmp_path, capsys):
    from viewgrain.checks import records as record_check

    root = shutil.copytree(poses, tmp_path / "poses", ignore=shutil.ignore_patterns("*.ply"))
    assert not record_check.report(vg.open(root, split="test"))
    assert "object 5 has no mesh" in (printed := capsys.readouterr().out)
    assert "cannot tell" not in printed


@pytest.mark.slow
def test_the_command_line_shows_detections(poses, tmp_path):
    (tmp_path / "found.json").write_text(json.dumps({"1/3": [{"obj_id": 2, "bbox_est": [90, 60, 80, 70]}]}))
    result = viewgrain("show", poses, "-o", f"detections={tmp_path}/found.json", "--picture", tmp_path / "sheet.png")
    assert result.returncode == 0, result.stderr
    assert PIL.Image.open(tmp_path / "sheet.png").height > 400
    assert render(vg.open(poses, detections=tmp_path / "found.json")[0])["box"].tolist() == [90, 60, 171, 131]


def test_evaluation_takes_the_largest_frame_size_and_truncation_needs_backgrounds(poses):
    source = vg.open(poses, split="test")
    assert {int(sample["im_H"]) for sample in vg.recipes.pose(source, shortest_edge=[120, 180, 150], train=False)} == {
        180
    }
    with pytest.raises(ValueError, match="needs backgrounds"):
        vg.recipes.pose(source, truncate=True)


def test_what_works_without_embree(poses, monkeypatch):
    monkeypatch.setitem(sys.modules, "embreex", None)
    source = vg.open(poses, split="train")
    assert vg.recipes.pose(source, train=False)[0]["roi_img"].shape == (256, 256, 3)
    assert vg.recipes.pose(source, xyz="depth")[0]["roi_xyz"].any()
    with pytest.raises(ImportError, match="xyz='files' or 'depth'"):
        vg.recipes.pose(source)[0]
