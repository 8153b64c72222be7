"""A run that was saved with the release must resume on the same samples. `released_streams.py` has the cases."""

import json

import numpy as np
import pytest
from released_streams import BATCHES, CASES, STATES, batches_after, first_batch_and_state

SAVED = json.loads(STATES.read_text())
# In grey levels: a picture's mean difference from the release's, and the largest at any pixel.
ANTIALIASED = 0.5, 8
# OpenCV 4 rounds the places at which a pose crop samples, OpenCV 5 does not, and colour augmentation magnifies that.
POSE_CROP = 1, 16


def assert_like_the_release(actual, expected, key, grey_level):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
    if grey_level:
        mean, largest = POSE_CROP if key == "roi_img" else ANTIALIASED
        levels = abs(actual.astype(float) - expected) / grey_level
        assert levels.mean(axis=(-3, -2, -1)).max() <= mean, key
        assert levels.max() <= largest + 1e-3, key
    elif expected.dtype.kind == "f" and key != "moments":
        # Far below a grey level, so normalised pixels are still exact.
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=key)
    else:
        np.testing.assert_array_equal(actual, expected, key)


@pytest.mark.parametrize("name", CASES)
def test_a_state_of_the_release_resumes_on_its_batches(name):
    case = CASES[name]
    first, state = first_batch_and_state(case)
    assert state == SAVED[name]
    batches = [first, *batches_after(case, SAVED[name])]
    assert len(batches) == case.batch_count
    with np.load(BATCHES / f"{name}.npz") as stored:
        assert all(batch.keys() == set(stored) >= case.resampled.keys() for batch in batches)
        for key, arrays in stored.items():
            for batch, expected in zip(batches, arrays, strict=True):
                assert_like_the_release(batch[key], expected, key, case.resampled.get(key))


def test_no_recorded_case_is_left_out():
    assert CASES.keys() == SAVED.keys() == {path.stem for path in BATCHES.iterdir()}
