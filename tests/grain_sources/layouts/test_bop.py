"""The BOP layout: as downloaded, with parts missing, filtered, and converted."""

import gzip
import json
import pickle
import shutil
import struct
import zipfile

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import FORMATS, assert_same, encode, read_files, real, render, take, texture, write_files
from viewgrain.checks import poses as pose_check
from viewgrain.transforms.pose import Mesh, encode_rle


@pytest.fixture
def root(poses, tmp_path):
    return shutil.copytree(poses, tmp_path / "poses")


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def annotations(root, split):
    """Each instance that shows, as (image, place, pose, info), straight from the files."""
    poses, infos = (json.loads((root / split / f"000001/scene_{kind}.json").read_text()) for kind in ("gt", "gt_info"))
    return [
        (int(image), place, pose, info)
        for image in poses
        for place, (pose, info) in enumerate(zip(poses[image], infos[image], strict=True))
        if min(info["bbox_visib"][2:]) > 1
    ]


def keys(source):
    return [(int(view["im_id"]), int(view["obj_id"])) for view in source]


def records(source, *without):
    return [{k: v for k, v in render(view).items() if k not in ("mesh", *without)} for view in source]


def batches(source):
    return take(vg.batches(vg.recipes.pose(source, "lmo", size=32, shortest_edge=0), 6, threads=0), 2)


@pytest.mark.slow
def test_a_record_is_an_instance_with_its_own_files(poses):
    source, expected = vg.open(poses, split="train"), annotations(poses, "train")
    assert (source.layout, source.class_names) == ("bop", ("obj_000001", "obj_000002", "obj_000005"))
    assert len(source) == len(expected) < 18
    assert source.groups.tolist() == [image // 3 for image, *_ in expected]
    for sample, (image, place, pose, info) in zip(records(source), expected, strict=True):
        scene, (x, y, width, height) = poses / "train/000001", info["bbox_visib"]
        assert (sample["im_id"], sample["gt_id"], sample["obj_id"]) == (image, place, pose["obj_id"])
        assert sample["box_visib"].tolist() == [x, y, x + width + 1, y + height + 1]
        np.testing.assert_allclose(sample["translation"] * 1000, pose["cam_t_m2c"])
        assert sample["rotation"].ravel().tolist() == pose["cam_R_m2c"]
        assert np.array_equal(sample["mask_visib"], PIL.Image.open(scene / f"mask_visib/{image:06d}_{place:06d}.png"))
        np.testing.assert_allclose(sample["depth"] * 1e4, PIL.Image.open(scene / f"depth/{image:06d}.png"), 1e-6)
    assert len(vg.open(poses, split="train", min_area=0)) == 18
    assert_same(records(pickle.loads(pickle.dumps(source))), records(source))


def test_real_datasets_open_with_the_pictures_that_they_have(caplog):
    tudl, lmo = vg.open(real("bop_tudl")), vg.open(real("bop_lmo"), split="test", min_area=0)
    assert (len(tudl), tudl[0]["img_type"], len(lmo), lmo.groups.max() + 1) == (61, "syn", 90, 12)
    assert "1,766 instance(s)" in caplog.text
    assert dict(zip((v["obj_id"] for v in lmo), lmo.labels, strict=True)) == dict(
        zip((1, 5, 6, 8, 9, 10, 11, 12), range(8), strict=True)
    )
    assert [len(v["mesh"].symmetries) for v in lmo][:8] == [1, 1, 1, 1, 1, 2, 2, 1]
    listed = json.loads(real("bop_lmo/lmo/test_targets_bop19.json").read_text())
    assert set(keys(vg.open(real("bop_lmo"), targets=True))) == {(t["im_id"], t["obj_id"]) for t in listed} & set(
        keys(lmo)
    )
    mesh, info = (
        vg.open(real("bop_lmo"), models="models_eval")[0]["mesh"],
        json.loads(real("bop_lmo/lmo/models/models_info.json").read_text()),
    )
    np.testing.assert_allclose(mesh.extent * 1000, [info["1"][f"size_{axis}"] for axis in "xyz"], 0.01)
    assert len(mesh.vertices) < len(lmo[0]["mesh"].vertices) == 5841


@pytest.mark.slow
def test_the_downloaded_archives_open_as_the_folder_does(poses, tmp_path):
    files = read_files(poses) | {
        "toy/test_targets_bop19.json": b'[{"scene_id": 1, "im_id": 3, "obj_id": 2, "inst_count": 1}]'
    }
    for archive, start in (("base", "toy/"), ("models", "models/"), ("train", "train/"), ("test_bop19", "test/")):
        with zipfile.ZipFile(tmp_path / f"toy_{archive}.zip", "w", zipfile.ZIP_DEFLATED) as output:
            for name in (name for name in files if name.startswith(start)):
                output.writestr(name, files[name])
    for path in (tmp_path, tmp_path / "toy_*.zip"):
        assert vg.open(path, split="train").fingerprint == vg.open(poses, split="train").fingerprint
        assert_same(batches(vg.open(path)), batches(vg.open(poses)))
    assert keys(vg.open(tmp_path, targets=True)) == [(3, 2)]
    shutil.copytree(poses / "models", tmp_path / "models")
    assert_same(batches(vg.open(tmp_path / "toy_train.zip")), batches(vg.open(poses, split="train")))


@pytest.mark.parametrize("part", ["test", "test/000001"])
def test_a_split_or_a_scene_opens_by_itself(poses, part):
    assert_same(batches(vg.open(poses / part)), batches(vg.open(poses, split="test")))


def test_splits_share_labels_and_keep_their_image_type(root):
    (root / "train").rename(root / "train_pbr")
    edit(
        root / "test/000001/scene_gt.json", lambda images: [entries[0].update(obj_id=5) for entries in images.values()]
    )
    source = vg.open(root, split=["train_pbr", "test"], objects=[5, 2])
    assert {(v["img_type"], int(v["obj_id"]), int(v["label"])) for v in source} == {
        (kind, number, label) for kind in ("syn_pbr", "real") for number, label in ((2, 0), (5, 1))
    }
    assert (source[0]["img_type"], list(source.splits)) == ("syn_pbr", ["train_pbr", "test"])
    assert vg.open(root, split="test", image_types={"test": "syn"})[0]["img_type"] == "syn"
    with pytest.raises(vg.DataError, match=r"no split 'val'.*train_pbr"):
        vg.open(root, split="val")
    with pytest.raises(vg.DataError, match="no object 3"):
        vg.open(root, objects=[3])


def test_filters(poses, tmp_path):
    listed = annotations(poses, "train")

    def kept(test):
        expected = [(image, pose["obj_id"]) for image, _, pose, info in listed if test(image, info)]
        assert 0 < len(expected) < len(listed)
        return expected

    assert keys(vg.open(poses, split="train", min_visibility=0.7)) == kept(lambda _, info: info["visib_fract"] > 0.7)
    assert keys(vg.open(poses, split="train", min_area=4000)) == kept(lambda _, info: info["px_count_visib"] >= 4000)
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf000003\r\n\r\n0001/000009\r\n")
    for image_list in (tmp_path / "list.txt", [3, "1/9"]):
        assert keys(vg.open(poses, split="train", image_list=image_list)) == kept(lambda image, _: image in (3, 9))
    survivors = vg.open(poses, split="test", objects=[2, 5], image_list=[0])
    assert [(v["inst_id"], v["gt_id"]) for v in survivors] == [(0, 1), (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "absent", [["mask", "mask_visib"], ["scene_gt_info.json"], ["mask", "mask_visib", "depth", "scene_gt_info.json"]]
)
def test_what_is_absent_is_derived_and_said_once(poses, root, caplog, absent):
    for path in (root / "train/000001" / name for name in absent):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    derived, stored = records(vg.open(root, split="train")), records(vg.open(poses, split="train"))
    assert caplog.text.count("cast from the annotated meshes") == ("mask" in absent)
    assert caplog.text.count("lacks scene_gt_info.json") == ("scene_gt_info.json" in absent)
    for one, other in zip(derived, stored, strict=True):
        for name in ("mask", "mask_visib"):
            assert (one[name] != other[name]).sum() < 0.002 * np.count_nonzero(other["mask"]) + 5
        np.testing.assert_allclose(one["box_visib"], other["box_visib"], atol=1)
        np.testing.assert_allclose(one["box"].clip(0, (320, 240) * 2), other["box"], atol=1)
        if np.array_equal(one["box"], one["box"].clip(1, (319, 239) * 2)):
            assert one["visib_fract"] == pytest.approx(other["visib_fract"], abs=0.003)
    for one, other in zip(batches(vg.open(root, split="train")), batches(vg.open(poses, split="train")), strict=True):
        assert (one["roi_mask_visib"] != other["roi_mask_visib"]).mean() < 0.005


@pytest.mark.slow
def test_derived_boxes_match_real_annotations(tmp_path):
    root = shutil.copytree(
        real("bop_lmo/lmo"), tmp_path / "lmo", ignore=shutil.ignore_patterns("*_gt_info.json", "models")
    )
    derived = {(v["im_id"], v["gt_id"]): v["box"].xyxy for v in vg.open(root)}
    errors = [abs(derived[v["im_id"], v["gt_id"]] - v["box"].xyxy).max() for v in vg.open(real("bop_lmo"))]
    assert np.percentile(errors, 95) <= 2


@pytest.mark.parametrize(("folder", "name", "format"), [("rgb", "jpg", "JPEG"), ("gray", "tif", "TIFF")])
def test_jpeg_and_grey_tiff_frames_and_absent_ones(root, caplog, folder, name, format):
    shutil.rmtree(root / "test/000001/rgb")
    write_files(
        root,
        {
            f"test/000001/{folder}/000003.{name}": encode(texture(240, 320)[..., 0], format, quality=99)
            if name == "jpg"
            else encode(texture(240, 320)[..., 0], format)
        },
    )
    source = vg.open(root, split="test")
    assert {int(view["im_id"]) for view in source} == {3}
    assert abs(render(source[0])["image"][..., 2] - texture(240, 320)[..., 0].astype(int)).mean() < 1
    assert "6 instance(s) in 2 listed image(s)" in caplog.text


def test_a_sensor_is_chosen(poses, root):
    scene = root / "test/000001"
    for path in list(scene.iterdir()):
        path.rename(path.with_stem(f"{path.stem}_left"))
    assert_same(records(vg.open(root, split="test")), records(vg.open(poses, split="test")))
    shutil.copy(scene / "scene_camera_left.json", scene / "scene_camera_right.json")
    with pytest.raises(vg.DataError, match=r"\['left', 'right'\].*sensor="):
        vg.open(root, split="test")
    assert len(vg.open(root, split="test", sensor="left")) == len(annotations(poses, "test"))


def test_a_missing_or_cut_mesh_is_named(root, caplog):
    mesh = root / "models/obj_000005.ply"
    whole = mesh.read_bytes()
    for length in (0, 50, len(whole) // 3, len(whole) - 200):
        mesh.write_bytes(whole[:length])
        with pytest.raises(vg.DataError, match=r"obj_000005\.ply"):
            vg.recipes.pose(vg.open(root))
    mesh.unlink()
    with pytest.raises(vg.DataError, match=r"obj_000005\.ply: object 5 has no mesh"):
        vg.recipes.pose(vg.open(root))
    assert "obj_000005.ply is absent" in caplog.text
    assert batches(vg.open(root, objects=[1, 2]))
    shutil.rmtree(root / "test/000001/mask_visib")
    (root / "test/000001/scene_gt_info.json").unlink()
    with pytest.raises(vg.DataError, match=r"obj_000005\.ply"):
        vg.open(root, split="test")


def test_poses_written_as_text(poses, root):
    def as_text(images):
        for entry in (entry for entries in images.values() for entry in entries):
            entry.update({key: np.array(value).astype(str).tolist() for key, value in entry.items()})

    edit(root / "test/000001/scene_gt.json", as_text)
    assert vg.open(root, split="test").fingerprint == vg.open(poses, split="test").fingerprint


def test_an_object_behind_the_camera_is_named(root, caplog):
    edit(root / "test/000001/scene_gt.json", lambda images: images["0"][1].update(cam_t_m2c=[0, 0, -500]))
    with pytest.raises(vg.DataError, match="test/1/0, instance 1: object 2 is behind the camera"):
        list(vg.open(root, split="test"))
    shutil.rmtree(root / "test/000001/mask_visib")
    (root / "test/000001/scene_gt_info.json").unlink()
    assert (0, 2) not in keys(vg.open(root, split="test"))
    assert "behind the camera, such as object 2 in test/1/0" in caplog.text


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("gt", lambda images: images["3"][0]["cam_R_m2c"].pop()),
        ("gt", lambda images: images["3"][0].update(cam_R_m2c=[1, 0, 0, 0, 1, 0, 0, 0, -1])),
        ("gt", lambda images: images["3"][0].update(cam_t_m2c=[0, float("nan"), 1])),
        ("gt_info", lambda images: images["3"].pop()),
        ("camera", lambda images: images.pop("3")),
        ("camera", lambda images: images["3"]["cam_K"].pop()),
    ],
)
def test_damaged_scene_files_are_named(root, file, change):
    vg.open(root)  # The cached index must notice the edit.
    edit(root / f"test/000001/scene_{file}.json", change)
    with pytest.raises(vg.DataError, match=rf"scene_{file}\.json: image 3"):
        vg.open(root)


SEGMENT = texture(240, 320)[..., 0] > 128
DETECTIONS = [
    {
        "scene_id": 1,
        "image_id": image,
        "category_id": number,
        "score": score,
        "bbox": [x, 5, 30, 40],
        "segmentation": encode_rle(SEGMENT),
    }
    for x, (image, number, score) in enumerate(
        [(6, 5, 0.3), (6, 1, 0.5), (6, 5, 0.9), (6, 5, 0.3), (0, 2, 0.1), (0, 9, 1), (7, 1, 1)]
    )
]


def test_detections_in_both_forms_with_their_filters(root, tmp_path, caplog):
    for name in ("scene_gt.json", "scene_gt_info.json"):
        (root / "test/000001" / name).unlink()
    with pytest.raises(vg.DataError, match="Pass detections="):
        vg.open(root, split="test")
    by_image = {}
    for d in DETECTIONS:
        by_image.setdefault(f"1/{d['image_id']}", []).append(
            {"obj_id": d["category_id"], "bbox_est": d["bbox"], "score": d["score"]}
        )
    (tmp_path / "bop.json.gz").write_bytes(gzip.compress(json.dumps(DETECTIONS).encode()))
    (tmp_path / "gdr.json").write_text(json.dumps(by_image))
    for file in (tmp_path / "bop.json.gz", tmp_path / "gdr.json"):
        for options, expected in (
            ({}, [4, 1, 2, 0, 3]),
            ({"top_k": 2}, [4, 1, 2, 0]),
            ({"top_k": 1, "min_score": 0.5}, [1, 2]),
        ):
            assert [view["box"].xyxy[0] for view in vg.open(root, detections=file, **options)] == expected
    assert "Objects [9] are left out" in caplog.text
    assert "1 detection(s) are left out" in caplog.text
    assert np.array_equal(render(vg.open(root, detections=DETECTIONS)[0])["mask_visib"] > 0, SEGMENT)
    with pytest.raises(vg.DataError, match="one has no 'bbox'"):
        vg.open(root, detections=[{"scene_id": 1, "image_id": 0, "category_id": 1}])


def test_real_detections(root):
    (file,) = real("bop_results").glob("*.json.gz")
    with pytest.raises(vg.DataError, match="no detection is for an image that is here"):
        vg.open(real("bop_lmo"), detections=file)
    scene = (root / "test/000001").rename(root / "test/000048")
    (scene / "rgb/000000.png").rename(scene / "rgb/000001.png")
    edit(scene / "scene_camera.json", lambda images: images.update({"1": images["0"]}))
    best = vg.open(root, detections=file, top_k=1, objects=[1])[0]
    assert (best["score"], best["box"].xyxy.tolist()) == (0.9653487205505371, [205.25, 137, 334.75, 331.75])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "codec"), [*((format, None) for format in [*FORMATS, "tfds"]), ("arrayrecord", "zstd")]
)
def test_conversion_keeps_each_frame_once_and_loses_nothing(poses, root, tmp_path, format, codec):
    converted = vg.convert(root, tmp_path / "converted", format, codec=codec, workers=0)
    shutil.rmtree(root)
    assert json.loads((tmp_path / "converted/manifest.json").read_text())["records"] == 9 < len(converted)
    assert_same(records(converted), records(vg.open(poses)))
    narrowed = {"split": ["train", "test"], "objects": [5], "min_visibility": 0.5}
    for options in ({}, narrowed, {"split": "all", "first": 4}):
        again, original = vg.open(tmp_path / "converted", **options), vg.open(poses, **options)
        assert again.fingerprint == original.fingerprint
        assert_same(batches(pickle.loads(pickle.dumps(again))), batches(original))
    assert_same(*(records(vg.open(path, detections=DETECTIONS)) for path in (tmp_path / "converted", poses)))


@pytest.mark.parametrize(
    "options", [{"split": "train", "max_size": 3, "objects": [2, 5]}, {"detections": DETECTIONS, "top_k": 1}]
)
def test_a_selection_converts_as_it_is(root, tmp_path, options):
    shutil.rmtree(root / "train/000001/mask_visib")
    source = vg.open(root, **options)
    assert_same(records(vg.convert(source, tmp_path / "converted", workers=0)), records(source))


def test_shrinking_moves_the_camera_and_the_boxes(poses, tmp_path):

    source, small = vg.open(poses), vg.convert(poses, tmp_path / "small", max_side=160, workers=0)
    assert (small[2].size, small.fingerprint == source.fingerprint) == ((120, 160), False)
    np.testing.assert_allclose(small[2]["box"].xyxy * 2, source[2]["box"].xyxy)
    np.testing.assert_allclose(small[2]["camera"].K[:2] * 2, source[2]["camera"].K[:2])
    assert pose_check.report(small)


def test_vocs_list_gives_the_backgrounds(tmp_path):
    files = {f"VOC2012/JPEGImages/2008_{i}.jpg": encode(texture(20, 30, i), "JPEG") for i in range(4)}
    files["VOC2012/SegmentationClass/2008_0.png"] = encode(texture(20, 30))
    files["VOC2012/ImageSets/Main/diningtable_trainval.txt"] = "2008_3  1\n2008_0 -1\n2008_1  1\n2008_2  0\n"
    source = vg.open(write_files(tmp_path, files), image_set="diningtable_trainval")
    assert [source.name(i) for i in range(len(source))] == ["2008_1.jpg", "2008_3.jpg"]
    assert len(vg.open(tmp_path)) == 4


def test_a_larger_limit_adds_records_of_the_same_frame(poses, tmp_path):
    source, out = vg.open(poses, split="train"), tmp_path / "out"
    assert source.groups[0] == source.groups[1]
    assert [len(vg.convert(source, out, limit=limit, workers=0)) for limit in (1, 2, 1)] == [1, 2, 2]
    with pytest.raises(vg.DataError, match="is another"):
        vg.convert(poses, out, split="train", objects=[int(source[1]["obj_id"])], limit=3, workers=0)
    assert_same(records(vg.open(out)), records(source)[:2])


def test_corrections_are_kept_by_conversion(poses, tmp_path):
    scaled = vg.convert(poses, tmp_path / "scaled", depth_scale=2, limit=2, workers=0)
    again = vg.convert(tmp_path / "scaled", tmp_path / "again", depth_scale=4, workers=0)
    for source, scale in ((scaled, 2), (again, 8)):
        assert np.array_equal(render(source[0])["depth"], scale * render(vg.open(poses)[0])["depth"])
    with pytest.raises(vg.DataError, match="with other corrections"):
        vg.convert(poses, tmp_path / "scaled", workers=0)
    with pytest.raises(ValueError, match="one at a time"):
        vg.convert([tmp_path / "scaled", tmp_path / "again"], tmp_path / "both")
    vg.convert(poses, tmp_path / "out", workers=0)
    assert np.array_equal(
        render(vg.open(tmp_path / "out", depth_scale=2)[0])["depth"], 2 * render(vg.open(poses)[0])["depth"]
    )


def test_what_missing_model_files_change_is_said(root, caplog):
    shutil.rmtree(root / "train/000001/mask_visib")
    (root / "models/obj_000005.ply").unlink()
    (root / "models/models_info.json").unlink()
    vg.open(root, split="train", objects=[1])
    assert "Object 5 has no mesh, so it hides nothing" in caplog.text
    assert "no object has symmetries" in caplog.text


def test_models_come_from_their_archive(root, poses, tmp_path):
    archive = shutil.make_archive(tmp_path / "poses_models", "zip", root, "models")
    shutil.rmtree(root / "models")
    assert np.array_equal(vg.open(root, models=archive)[0]["mesh"].vertices, vg.open(poses)[0]["mesh"].vertices)
    with pytest.raises(
        ValueError, match=r"The options \['modles'\] do not fit bop\. [^_]*'min_visibility'.*'sensor'\]"
    ):
        vg.open(root, modles=archive)


def test_detections_need_no_poses_beside_the_boxes(root):
    (root / "test/000001/scene_gt.json").unlink()
    source = vg.open(root, detections={"1/3": [{"obj_id": 2, "bbox_est": [90, 60, 80, 70]}]})
    assert keys(source) == [(3, 2)]


def test_a_detection_of_a_mask_has_that_masks_box_in_either_form(root, tmp_path):
    truth = vg.open(root, split="test")[0]
    rows, columns = np.nonzero(render(truth)["mask_visib"])
    x, y, width, height = map(int, (columns.min(), rows.min(), np.ptp(columns), np.ptp(rows)))
    image, number = int(truth["im_id"]), int(truth["obj_id"])
    # bop_toolkit's COCO writer adds 1 to both sides.
    coco = vg.open(
        root,
        detections=[{"scene_id": 1, "image_id": image, "category_id": number, "bbox": [x, y, width + 1, height + 1]}],
    )
    gdr_net = vg.open(root, detections={f"1/{image}": [{"obj_id": number, "bbox_est": [x, y, width, height]}]})
    converted = vg.convert(coco, tmp_path / "out", workers=0)
    for source in (coco, gdr_net, converted):
        assert source[0]["box"].xyxy.tolist() == truth["box_visib"].xyxy.tolist()
    assert coco.fingerprint == converted.fingerprint == gdr_net.fingerprint


def test_sensors_in_some_splits_only(root, caplog):
    whole, scene = keys(vg.open(root)), root / "test/000001"
    for path in list(scene.iterdir()):
        renamed = path.rename(scene / f"{path.stem}_xyz{path.suffix}")
        (shutil.copytree if renamed.is_dir() else shutil.copy)(renamed, scene / f"{path.stem}_photoneo{path.suffix}")
    with pytest.raises(vg.DataError, match=r"\['photoneo', 'xyz'\]. Choose one with sensor="):
        vg.open(root)
    with pytest.raises(vg.DataError, match="photoneo"):
        vg.open(root, split="train", sensor="kinect")
    caplog.clear()
    assert keys(source := vg.open(root, sensor="xyz")) == whole
    assert "rgb_xyz" in source[0]["image"].origin
    assert len(vg.open(root, split="train", sensor="xyz")) == len(annotations(root, "train"))
    assert "not read" not in caplog.text


def with_model(root, name, *coefficients):
    def change(images):
        for entry in images.values():
            fx, _, cx, _, fy, cy = entry.setdefault("K", entry.pop("cam_K", None))[:6]
            entry["cam_model"] = {"projection_model_type": name, "projection_params": [fx, fy, cx, cy, *coefficients]}

    edit(root / "train/000001/scene_camera.json", change)
    return vg.open(root, split="train")


def test_a_cam_model_is_read_where_its_lens_fits(root, tmp_path):
    plain = records(vg.open(root, split="train"))
    assert_same(records(with_model(root, "PinholePlane")), plain)
    source = with_model(root, "CameraModelType.FISHEYE624", 0.1, 0.2, 0.3, 0.4, *[0] * 8)
    for each in (source, vg.convert(source, tmp_path / "out", workers=0)):
        assert each[3]["camera"].distortion.tolist() == [0.1, 0.2, 0, 0, 0.3, 0.4, 0, 0, 1]
    undistorted = [vg.transforms.Undistort().map(view) for view in source]
    targets = (
        vg.recipes.pose(each, size=32, shortest_edge=0, train=False, targets=True)[0] for each in (source, undistorted)
    )
    assert_same(*([sample] for sample in targets))
    for model in (("CameraModelType.FISHEYE624", *[0.1] * 12), ("SPHERICAL",)):
        with pytest.raises(vg.DataError, match=f"{model[0]}, which is not supported"):
            with_model(root, *model)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("polygons", [[(0, 3, 2, 1), (0, 1, 4), (1, 2, 4)], [(0, 1, 4), (0, 3, 2, 1), (1, 2, 4)]])
def test_a_binary_ply_with_triangles_and_quads(order, polygons):
    vertices = np.array([[0, 0, 0], [20, 0, 0], [20, 10, 0], [0, 10, 0], [0, 0, 30]], f"{order}f4")
    header = f"ply\nformat binary_{'little' if order == '<' else 'big'}_endian 1.0\nelement vertex 5\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "element face 3\nproperty list uchar int vertex_indices\nproperty uchar red\nend_header\n"
    ply = (
        header.encode()
        + vertices.tobytes()
        + b"".join(struct.pack(f"{order}B{len(p)}iB", len(p), *p, 9) for p in polygons)
    )
    assert sorted(Mesh(ply).faces.tolist()) == [[0, 1, 4], [0, 2, 1], [0, 3, 2], [1, 2, 4]]
    np.testing.assert_allclose(Mesh(ply).vertices * 1000, vertices, atol=1e-4)
    with pytest.raises(vg.DataError, match="not a whole PLY"):
        _ = Mesh(ply[:-3]).faces
    with pytest.raises(vg.DataError, match="point cloud"):
        _ = Mesh(ply.replace(b"face 3", b"face 0")).faces
