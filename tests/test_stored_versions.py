"""What users have stored must open in every later release. Never write the files in tests/stored again."""

import json
import shutil

import numpy as np
import pytest
from released.release_0_2 import CONVERTED, DATA, PRECOMPUTED, opened

import viewgrain as vg
from support import FORMATS, ROOT, assert_same, read_files, render, samples, take, viewgrain

STORED = ROOT / "tests/stored/version_1"


def ramp(i, channels):
    return (np.arange(4 * 6 * channels).reshape(4, 6, channels) * 2 + i).astype(np.uint8)


def expected(i):
    return {
        "image": ramp(i, 3),
        "depth": ramp(i, 1)[..., 0].astype(np.float32) * 0.5,
        "mask": ramp(i, 1)[..., 0] > 20,
        "K": np.float32([[5, 0, 3], [0, 6 + i, 2], [0, 0, 1]]),
        "world_from_camera": np.diag(np.float32([1, -1, -1, 1])),
        "boxes": np.float32([[0, 1, 2.5, 3]] * i).reshape(-1, 4),
        "points": np.float32([[1.5, i]]),
        "label": np.int32(i % 2),
        "moments": np.float16([[i, 0.5]]),
        "caption": f"café {i}",
    }


@pytest.mark.slow
@pytest.mark.parametrize("format", [*FORMATS, "tfds"])
def test_a_version_1_dataset_opens_whole(format):
    source = vg.open(STORED / format)
    assert_same(samples(source), [expected(i) for i in range(3)])
    assert (source.labels.tolist(), source.groups.tolist(), source.class_names) == (
        [0, 1, 0],
        [0, 0, 1],
        ("even", "odd"),
    )
    assert (source.splits, source.name(2)) == ({"train": [range(3)]}, "scene/2")
    # Its cameras are arbitrary numbers, so only the verdict on records and checksums applies.
    assert viewgrain("check", STORED / format).stdout.startswith("All 3 records are good.\n")


def test_a_version_1_state_resumes():
    iterator = iter(vg.batches(vg.recipes.classification(vg.open(STORED / "lmdb"), 4, seed=1), 6))
    saved = json.loads((STORED / "state.json").read_text())
    iterator.set_state(saved["state"])
    assert take(iterator, 1)[0]["index"].tolist() == saved["next_indices"]


def listed(values):
    return None if values is None else list(values)


def described(source):
    names = [source.name(i) for i in range(len(source))]
    return names, listed(source.labels), source.class_names, listed(source.groups), listed(source.group_names)


def arrays_of(source):
    """Rendered, with a mesh as its vertices."""
    return [{key: getattr(value, "vertices", value) for key, value in sample.items()} for sample in samples(source)]


@pytest.mark.parametrize("name", [name for name, (*_, options) in CONVERTED.items() if "quality" not in options])
def test_a_lossless_conversion_by_0_2_equals_its_original(name):
    original, _, selection, options = CONVERTED[name]
    stored, original = opened(name), opened(original, **selection, first=options.get("limit"))
    assert_same(arrays_of(stored), arrays_of(original))
    assert described(stored) == described(original)
    assert stored.splits == original.splits


@pytest.mark.parametrize(("name", "kind"), [("wai", "covisibility"), ("mvsnet", "pairs"), ("colmap", "points")])
def test_scenes_converted_by_0_2_keep_their_arrays(name, kind):
    stored, original = (opened(each).catalog.group_array(kind, 0) for each in (f"{name}_converted", name))
    assert len(original)
    np.testing.assert_array_equal(stored, original, strict=True)


def assert_holds_the_results(folder, run):
    stored, source, crops = vg.open(folder, xflip="xflip" in run.selection), run.source(), run.crops()
    assert described(stored) == described(source)
    assert stored.splits == source.splits
    for index, record in enumerate(samples(stored)):
        image = crops[index]["image"]
        results = run.function({"image": image[None]})
        results = results if isinstance(results, dict) else {"latent": results}
        results = {f"corners/{key}": value for key, value in results.get("corners", {}).items()} or results
        wanted = {key: value[0] for key, value in results.items()}
        wanted |= {key: value for key, value in render(source[index]).items() if key in ("label", "txt")}
        if run.options.get("keep") == "image":
            wanted["image"] = np.rint(image * 127.5 + 127.5).astype(np.uint8)
        assert_same([record], [wanted])


@pytest.mark.parametrize("name", PRECOMPUTED)
def test_results_precomputed_by_0_2_open_whole(name):
    assert_holds_the_results(DATA / name, PRECOMPUTED[name])


@pytest.mark.parametrize("name", PRECOMPUTED)
def test_repeating_a_call_of_0_2_only_opens_its_results(name, tmp_path):
    def files():
        return read_files(folder), {path: path.stat().st_mtime_ns for path in folder.rglob("*")}

    folder = shutil.copytree(DATA / name, tmp_path / name)
    before = files()
    assert described(PRECOMPUTED[name].write(folder)) == described(opened(name))
    assert files() == before


def test_another_function_does_not_pass_for_the_one_that_0_2_ran(tmp_path):
    run = PRECOMPUTED["precomputed_hdf5"]
    folder = shutil.copytree(DATA / "precomputed_hdf5", tmp_path / "out")
    with pytest.raises(vg.DataError, match="overwrite=True"):
        run._replace(function=lambda batch: {"moments": -run.function(batch)["moments"]}).write(folder)


def test_repeating_a_call_of_0_2_that_was_killed_finishes_it(tmp_path):
    folder = shutil.copytree(DATA / "precompute_killed", tmp_path / "out")
    with pytest.raises(vg.DataError):
        vg.open(folder)
    PRECOMPUTED["precomputed_hdf5"].write(folder)
    assert_holds_the_results(folder, PRECOMPUTED["precomputed_hdf5"])
