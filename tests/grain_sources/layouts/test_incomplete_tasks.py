"""BOP, MOVi and multi-object datasets with a part that is missing or wrong, as downloaded and as converted."""

import json
import shutil

import pytest

import viewgrain as vg
from support import ROOT, warnings_of

STORED = ROOT / "tests/stored/release_0_2/data"


@pytest.fixture
def root(poses, tmp_path):
    """Its training split has two equal scenes."""
    root = shutil.copytree(poses, tmp_path / "poses")
    shutil.copytree(root / "train/000001", root / "train/000002")
    return root


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))


def images(path):
    return {(int(view["scene_id"]), int(view["im_id"])) for view in vg.open(path, split="train")}


@pytest.mark.parametrize("name", ["scene_camera.json", "scene_gt.json"])
def test_a_first_scene_that_lacks_a_file_costs_that_scene(root, caplog, name):
    whole = images(root)
    (root / "train/000001" / name).unlink()
    assert images(root) == {key for key in whole if key[0] == 2} != set()
    assert any("1 scene(s)" in each and f"train/000001/{name}" in each for each in warnings_of(caplog, root))


@pytest.mark.parametrize("part", ["", "test", "test/000001"])
def test_cameras_that_no_scene_has_are_named(root, part):
    for path in root.glob("*/*/scene_camera.json"):
        path.unlink()
    with pytest.raises(vg.DataError, match=r"cameras are absent, such as \S*scene_camera\.json"):
        vg.open(root / part)


@pytest.mark.parametrize("values", [{"cam_K": [0] * 9}, {"cam_K": [float("nan")] * 9}, {"depth_scale": 0}])
def test_an_impossible_camera_costs_its_image(root, caplog, values):
    whole, cameras = images(root), root / "train/000001/scene_camera.json"
    edit(cameras, lambda entries: entries["0"].update(values))
    assert images(root) == whole - {(1, 0)} != whole
    assert (
        f"1 image(s) are left out because their cam_K or depth_scale is impossible, such as image 0 in {cameras}"
        in (caplog.text)
    )
    edit(cameras, lambda entries: [entry.update(values) for entry in entries.values()])
    with pytest.raises(vg.DataError, match=r"impossible, such as image 0 in \S*scene_camera\.json"):
        vg.open(cameras.parent)


@pytest.mark.parametrize(
    ("name", "about"),
    [
        *(("movi_converted", {"frames_a_video": length}) for length in (0, 5, 6, 24, "12")),
        ("movi_converted", {"slots": None}),
        ("movi_converted", {"layout": "multi_object"}),
        ("movi_converted", {"layout": "bop"}),
        ("poses_hdf5", {"layout": "movi"}),
        ("poses_hdf5", {"corrections": [{"scale": 2}]}),
        ("tetrominoes_hdf5", {"multi_object": "tetris"}),
        ("tetrominoes_hdf5", {"background_slots": 4}),
    ],
)
def test_a_manifest_with_wrong_facts_is_refused(tmp_path, name, about):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    edit(folder / "manifest.json", lambda manifest: manifest["about"].update(about))
    with pytest.raises(vg.DataError, match="its manifest"):
        vg.open(folder)[0]


@pytest.mark.parametrize("table", ["facts", "frames", "instances", "records", "detections", "segments"])
def test_stored_detections_need_every_table(tmp_path, table):
    folder = shutil.copytree(STORED / "detections_hdf5", tmp_path / "out")
    edit(folder / "manifest.json", lambda manifest: manifest["tables"].pop(table))
    with pytest.raises(vg.DataError, match=f"lists no table '{table}'"):
        vg.open(folder)


def test_a_conversion_knows_which_optional_tables_it_has(poses, tmp_path):
    vg.convert(poses, tmp_path, limit=2, workers=0)
    with pytest.raises(ValueError, match="takes no models"):
        vg.open(tmp_path, models=poses / "models")
    edit(tmp_path / "manifest.json", lambda manifest: manifest["tables"].pop("mesh_2"))
    with pytest.raises(vg.DataError, match="lists no table 'mesh_2'"):
        vg.open(tmp_path)
