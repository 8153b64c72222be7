import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from support import complaints, viewgrain, write_files


@pytest.mark.slow
def test_convert_then_info(pictures, tmp_path):
    converted = viewgrain("convert", pictures, tmp_path / "out", "--format", "lmdb")
    assert converted.returncode == 0
    assert "23/23" in converted.stderr
    facts = json.loads(viewgrain("info", tmp_path / "out", "--json").stdout)
    assert (facts["layout"], facts["records"], facts["class_names"]) == ("lmdb", 23, ["ant", "bee", "cat"])
    assert facts["fields"] == {
        "image": {"type": "image", "shape": [None, None]},
        "label": {"type": "int32", "shape": []},
    }
    assert "classes  3 (ant, bee, cat)" in viewgrain("info", pictures).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["info", "nowhere"], 1, "no such file"),
        (["info", "empty"], 1, "is empty"),
        (["convert", "bad", "out", "--quiet"], 1, "a/0.jpg"),
        (["convert", "bad", "out", "--format", "csv"], 2, "arrayrecord"),
        (["convert", "bad", "out", "--workers", "-1"], 2, "workers"),
        (["info", "bad", "--layout", "nonsense"], 2, "class_folders"),
        ([], 2, "COMMAND"),
    ],
)
def test_errors_are_one_line(tmp_path, arguments, status, cause):
    write_files(tmp_path, {"bad/a/0.jpg": "words"})
    (tmp_path / "empty").mkdir()
    result = viewgrain(*arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (status, "", 1)
    assert cause in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("own_data", [False, True])
def test_the_demo_learns_and_draws(pictures, tmp_path, own_data):
    result = viewgrain("demo", *[pictures] * own_data, "--steps", 180, cwd=tmp_path)
    assert (result.returncode, complaints(result)) == (0, [])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < 0.9 * losses[0]
    assert "images/s" in result.stdout
    assert ("novel-view pairs" in result.stdout) != own_data
    assert [path.name for path in tmp_path.iterdir()] == ["viewgrain-demo.png"]
    assert np.asarray(PIL.Image.open(tmp_path / "viewgrain-demo.png")).std() > 20


@pytest.mark.slow
def test_reading_and_converting_import_no_framework():
    code = "import sys, viewgrain as vg; vg.open, vg.convert; print({'jax', 'grain'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


@pytest.mark.slow
def test_check_lists_every_bad_record(pictures, tmp_path):
    assert viewgrain("check", pictures).stdout == "All 23 records are good.\n"
    root = shutil.copytree(pictures, tmp_path / "data")
    write_files(root, {"ant/00.png": "", "cat/20.png": (root / "cat/20.png").read_bytes()[:900]})
    result = viewgrain("check", root)
    assert result.returncode == 1
    assert re.fullmatch(
        r"record 0: .*00.png.*empty.*\nrecord 22: .*20.png.*\n2 of 23 records are bad.\n", result.stdout
    )
    assert "viewgrain check" in viewgrain("info", root).stdout


@pytest.mark.slow
def test_check_verifies_the_checksums_of_whole_files(pictures, tmp_path):
    assert (
        viewgrain("convert", pictures, tmp_path, "--format", "hdf5", "-o", "first=3", "--max-side", 40).returncode == 0
    )
    (shard,) = tmp_path.glob("*.h5")
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    result = viewgrain("check", tmp_path)
    assert result.returncode == 1
    assert result.stdout.endswith("1 of 3 records are bad, and 1 file(s) fail their checksum.\n")


def test_the_help_describes_the_command_without_python_examples():
    text = viewgrain("--help").stdout
    assert "datasets" in text
    assert ">>>" not in text


@pytest.mark.slow
def test_a_check_whose_reader_goes_away_does_not_pass(tmp_path):
    (tmp_path / "a.png").write_bytes(b"no picture")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as output:
        command = [sys.executable, "-m", "viewgrain", "check", tmp_path]
        assert subprocess.run(command, stdout=output, check=False).returncode == 141
