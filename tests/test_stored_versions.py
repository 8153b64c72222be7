"""What users have stored must open in every later release. Never write the files in tests/stored again."""

import json

import numpy as np
import pytest

import viewgrain as vg
from support import FORMATS, ROOT, assert_same, samples, take, viewgrain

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
