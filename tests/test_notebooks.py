import base64
import importlib.util
import io
import json
import pickle
import subprocess
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import nbclient
import nbformat
import numpy as np
import PIL.Image
import pytest
from packaging.requirements import Requirement
from scipy.spatial.transform import Rotation

from support import ROOT, assert_same

NAMES = ["1_photos_and_latents", "2_novel_views", "3_pose", "4_objects", "5_many_hosts", "6_segmentation"]


def read(name):
    return nbformat.read(ROOT / "colab" / f"{name}.ipynb", as_version=4)


def tagged(notebook, tag):
    (cell,) = [cell for cell in notebook.cells if tag in cell.metadata.get("tags", ())]
    return cell


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Executes a notebook in a kernel, checks its pictures, and returns the named variables."""
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))

    def execute(name, variables, pictures):
        notebook = read(name)
        values = f"jax.device_get({{name: globals()[name] for name in {variables.split()}}})"
        probe = f"import pickle; Path('variables').write_bytes(pickle.dumps({values}))"
        notebook.cells.append(nbformat.v4.new_code_cell(probe))
        nbclient.NotebookClient(notebook, timeout=600, startup_timeout=240).execute(cwd=tmp_path)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        drawn = [output.data["image/png"] for output in outputs if "image/png" in output.get("data", ())]
        assert len(drawn) == pictures
        for picture in drawn:
            pixels = np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(picture))).convert("RGB"))
            assert (np.ptp(pixels, axis=-1) > 30).mean() > 0.005  # Empty axes have no colour.
        return SimpleNamespace(**pickle.loads((tmp_path / "variables").read_bytes()))

    return execute


def test_each_notebook_is_tested_has_a_data_cell_and_holds_no_output():
    assert sorted(path.stem for path in ROOT.glob("colab/*.ipynb")) == NAMES
    for notebook in map(read, NAMES):
        nbformat.validate(notebook)
        assert " = None" in tagged(notebook, "parameters").source
        assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.parametrize("name", NAMES)
def test_the_install_cell_takes_a_path_or_a_git_url_and_only_when_needed(name, monkeypatch):
    cell, commands = tagged(read(name), "install").source, []
    monkeypatch.chdir(ROOT / "colab")
    monkeypatch.setattr(subprocess, "run", lambda command, check: commands.append(command))
    exec(cell, {})
    assert not commands

    url = "https://example.invalid/viewgrain.git"
    for found, package, expected in [
        (None, "..", ROOT.resolve().as_uri()),
        (None, url, f"git+{url}"),
        (None, "file:///clones/viewgrain", "git+file://localhost/clones/viewgrain"),
        (ModuleSpec("viewgrain", None, is_package=True), f"git+{url}", f"git+{url}"),
    ]:
        monkeypatch.setattr(importlib.util, "find_spec", lambda name, found=found: found)
        exec(cell.replace('PACKAGE = ".."', f"PACKAGE = {package!r}"), {})
        (ours,) = [Requirement(word) for word in commands.pop()[1:] if word.startswith("viewgrain")]
        assert (ours.url, ours.extras) == (expected, {"pose"})


@pytest.mark.slow
def test_photos_and_latents_are_learnt_and_the_run_resumes(run):
    names = "losses latent_losses unbroken_losses resumed_losses unbroken_batch resumed_batch"
    got = run("1_photos_and_latents", names, pictures=3)
    for losses in (got.losses, got.latent_losses):
        assert np.mean(losses[-5:]) < 0.3 * np.log(4) < losses[0]
    assert len(got.resumed_losses) == 20
    assert got.resumed_losses == got.unbroken_losses
    assert_same([got.resumed_batch], [got.unbroken_batch])


@pytest.mark.slow
def test_the_checker_names_the_planted_mistake_and_renders_improve(run):
    got = run("2_novel_views", "pairs as_given with_mistake psnr", pictures=3)
    assert (got.pairs["index"] != got.pairs["nv_index"]).all()
    assert (got.as_given.returncode, got.with_mistake.returncode) == (0, 1)
    assert "Geometry: good" in got.as_given.stdout
    assert "poses='camera_from_world'" in got.with_mistake.stdout
    assert min(np.diff(got.psnr)) > 3
    assert got.psnr[-1] > 26


@pytest.mark.slow
def test_poses_are_recovered_from_their_targets(run, tmp_path):
    got = run("3_pose", "batch direct dense", pictures=2)
    (file,) = tmp_path.rglob("scene_gt.json")
    frames = json.loads(file.read_text())
    for poses in (got.direct, got.dense):
        for frame, number, (rotation, translation) in zip(got.batch["im_id"], got.batch["obj_id"], poses, strict=True):
            (truth,) = [each for each in frames[str(frame)] if each["obj_id"] == number]
            assert Rotation.from_matrix(rotation.T @ np.reshape(truth["cam_R_m2c"], (3, 3))).magnitude() < np.radians(1)
            assert np.linalg.norm(1000 * translation - truth["cam_t_m2c"]) < 1


@pytest.mark.slow
def test_slots_learn_to_separate_objects(run):
    got = run("4_objects", "losses scores", pictures=2)
    assert np.mean(got.losses[-10:]) < 0.5 * np.mean(got.losses[:10])
    untrained, trained = got.scores
    assert trained > max(0.75, untrained + 0.1)


@pytest.mark.slow
def test_every_topology_gives_one_batch_and_evaluation_is_exact(run):
    got = run("5_many_hosts", "images joined seen means", pictures=2)
    first, *others = *got.images.values(), *got.joined.values()
    assert (first.shape, len(others)) == ((8, 64, 64, 3), 5)
    assert all(np.array_equal(first, other) for other in others)
    assert [indices.shape for indices in got.seen] == [(11, 50), (6, 96)]
    for indices in got.seen:
        assert sorted(indices[indices >= 0]) == list(range(512))
    assert got.means[0] == pytest.approx(got.means[1], rel=1e-5)


@pytest.mark.slow
def test_the_segmenter_learns_every_class(run):
    got = run("6_segmentation", "before after truths predictions", pictures=2)
    assert got.before.mean() < 0.4 < 0.8 < got.after.min()
    assert [each.shape for each in got.predictions[:2]] == [(96, 160), (128, 96)]
