import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import viewgrain as vg
from support import complaints, read_files, write_files
from viewgrain.conversion.samples import generate


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "layout", "recipe", "key"),
    [
        ("renders", "shapenet", "multiview", "depth"),
        ("poses", "bop", "pose", "roi_xyz"),
        ("sprites", "multi_object", "objects", "mask"),
        ("shapes", "coco", "detection", "boxes"),
        ("class_masks", "class_masks", "segmentation", "mask"),
    ],
)
def test_a_sample_feeds_its_recipe(kind, layout, recipe, key, tmp_path):
    source = vg.open(vg.sample_data(kind, tmp_path))
    assert source.layout == layout
    assert getattr(vg.recipes, recipe)(source)[0][key].std() > 0


@pytest.mark.slow
def test_the_latents_are_those_of_the_photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    photos, latents = vg.open(vg.sample_data("photos")), vg.open(vg.sample_data("latents"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sample_latents", "sample_photos"]
    assert (photos.layout, latents.layout) == ("class_folders", "latents")
    assert np.array_equal(photos.labels, latents.labels)
    files = sorted(Path("sample_photos").rglob("*.jpg"))
    for record in (0, 200, 511):
        expected = np.asarray(PIL.Image.open(files[record]).resize((16, 16), PIL.Image.Resampling.BOX))
        latent = vg.transforms.sample_moments(latents[record]["moments"], np.random.default_rng(0))
        assert np.abs((latent[..., :3] + 1) * 127.5 - expected).mean() < 5


@pytest.mark.slow
def test_calls_together_and_later_share_one_dataset(tmp_path):
    folder = tmp_path / "new" / "renders"
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(vg.sample_data, ["renders"] * 2, [folder] * 2)) == [folder] * 2
    assert list(folder.parent.iterdir()) == [folder]
    before = read_files(write_files(folder, {"notes.txt": "mine", "object_0/pose/000000.txt": "edited"}))
    assert vg.sample_data("renders", str(folder)) == folder
    with pytest.raises(vg.DataError, match="does not hold the sample poses"):
        vg.sample_data("poses", folder)
    assert read_files(folder) == before


def test_other_files_are_never_touched(tmp_path):
    before = read_files(write_files(tmp_path, {"mine/a.jpg": "picture"}))
    for destination in ("mine", "mine/a.jpg"):
        with pytest.raises(vg.DataError, match="new or empty folder"):
            vg.sample_data("photos", tmp_path / destination)
    assert read_files(tmp_path) == before


def test_bad_arguments_and_failures_leave_nothing(tmp_path, monkeypatch):
    def fill_the_disk(folder):
        (folder / "half").touch()
        raise OSError("No space left")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(generate._WRITERS, "photos", fill_the_disk)
    with pytest.raises(ValueError, match="kind must be 'photos', 'latents'"):
        vg.sample_data("pictures")
    with pytest.raises(ValueError, match="working directory"):
        vg.sample_data("photos", ".")
    with pytest.raises(OSError, match="No space"):
        vg.sample_data("photos")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("has_extra", [True, False])
def test_the_demo_draws_pose_targets_if_it_can(has_extra, tmp_path):
    hidden = {} if has_extra else {"embreex": None, "trimesh": None}
    code = f"import runpy, sys; sys.modules.update({hidden}); runpy.run_module('viewgrain', run_name='__main__')"
    command = [sys.executable, "-c", code, "demo", "--steps", "1"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, complaints(result)) == (0, [])
    assert ("cast rays" in result.stdout, "the extra `pose`" in result.stdout) == (has_extra, not has_extra)
    last_but_one = np.asarray(PIL.Image.open(tmp_path / "viewgrain-demo.png"))[-330:-200].astype(int)
    assert ((abs(last_but_one - 128) <= 1).all(axis=-1).mean() > 0.4) == has_extra  # Object coordinates lie on grey.
