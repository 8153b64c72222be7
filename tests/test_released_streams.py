"""A run that was saved with a release must resume on the same samples. `released/` has the cases."""

import numpy as np
import pytest
from released import release_0_1, release_0_2
from released.harness import batches_after, first_batch_and_state

RELEASES = {"0.1": release_0_1.RELEASE, "0.2": release_0_2.RELEASE}
SAVED = {version: release.states() for version, release in RELEASES.items()}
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


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in RELEASES for name in SAVED[version]])
def test_a_state_of_the_release_resumes_on_its_batches(version, name):
    case, saved = RELEASES[version].cases[name], SAVED[version][name]
    first, state = first_batch_and_state(case)
    assert state["step"] == saved["step"]
    for batch, expected in zip([first, *batches_after(case, saved)], RELEASES[version].batches(name), strict=True):
        assert batch.keys() == expected.keys() >= case.resampled.keys()
        for key in expected:
            assert_like_the_release(batch[key], expected[key], key, case.resampled.get(key))


@pytest.mark.parametrize("version", RELEASES)
def test_no_recorded_case_is_left_out(version):
    folder, cases = RELEASES[version]
    assert cases.keys() == SAVED[version].keys() == {path.stem for path in (folder / "batches").iterdir()}
