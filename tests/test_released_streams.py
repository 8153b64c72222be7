"""A run that was saved with a release must resume on the same samples. `released/` has the cases."""

import functools

import numpy as np
import pytest
from released import release_0_1, release_0_2
from released.harness import batches_after, first_batch_and_state

import viewgrain as vg

RELEASES = {"0.1": release_0_1.RELEASE, "0.2": release_0_2.RELEASE}
SAVED = {version: release.states() for version, release in RELEASES.items()}
# In grey levels: a picture's mean difference from the release's, and the largest at any pixel.
ANTIALIASED = 0.5, 8
# OpenCV 4 rounds the places at which a pose crop samples, OpenCV 5 does not, and colour augmentation magnifies that.
POSE_CROP = 1, 16

# Each exception below has its entry in CHANGELOG.md.
# These blended training and held-out records. They are refused, and resume with split="all".
BLENDED = {
    "0.1": """classification classification_large classification_eval classification_imagenet classification_shrunk
        classification_channels_first classification_normalized_channels_first_eval classification_converted diffusion
        diffusion_channels_first_eval diffusion_shrunk unresampled unresampled_shrunk mix mix_blocks map_pictures
        mix_map_one_hot mix_map_function mix_random_map open_max_size open_xflip open_xflip_resampled
        open_cache_encoded open_cache_decoded""".split(),  # noqa: SIM905
    "0.2": ["blended_splits", "blended_splits_eval", "blended_llff_holdout"],
}
# These resume with the old batches once their recipe has this option.
UPGRADED = {("0.2", "bilinear_deit_eval"): ("classification", {"interpolation": "bilinear"})}
UPGRADED |= dict.fromkeys(
    [("0.1", "view_sets_gap"), ("0.1", "view_sets_angle"), ("0.1", "view_sets_converted"), ("0.2", "padded_view_sets")],
    ("view_sets", {"usable_only": False}),
)
# No option brings back the following, which were wrong. A chosen mask was ignored:
CORRECTED = {("0.2", "unmasked_point_maps"): {"depth", "point_mask", "points", "scale", "world_from_camera"}}
# Positions in the image plane stayed behind in a crop, resize or flip:
CORRECTED |= {("0.1", name): {"x", "y"} for name in ("objects_resized", "open_ttv", "open_ttv_converted")}
CORRECTED |= {("0.2", "objects"): {"x", "y"}, ("0.1", "objects_clevr"): {"pixel_coords"}}
# The lens of the scene `shed`, from this record of 0.1's renders on, left a black border:
FIRST_ZOOMED, ZOOMED = 11, ("c", "img", "img_sr", "img_to_encoder")


def unchanged_rows(version, name, batch, key):
    if key in CORRECTED.get((version, name), ()):
        return slice(0)
    is_zoomed = version == "0.1" and name.startswith("multiview") and key.removeprefix("nv_") in ZOOMED
    return batch["index"] < FIRST_ZOOMED if is_zoomed else slice(None)


def upgrade(version, name, monkeypatch):
    if name in BLENDED[version]:
        with pytest.raises(ValueError, match="split='all'"):
            batches_after(RELEASES[version].cases[name], SAVED[version][name])
        monkeypatch.setattr(vg, "open", functools.partial(vg.open, split="all"))
    if (version, name) in UPGRADED:
        recipe, options = UPGRADED[version, name]
        monkeypatch.setattr(vg.recipes, recipe, functools.partial(getattr(vg.recipes, recipe), **options))


def assert_like_the_release(actual, expected, key, grey_level):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), key
    if grey_level:
        mean, largest = POSE_CROP if key == "roi_img" else ANTIALIASED
        levels = abs(actual.astype(float) - expected) / grey_level
        assert levels.mean(axis=(-3, -2, -1)).max(initial=0) <= mean, key
        assert levels.max(initial=0) <= largest + 1e-3, key
    elif expected.dtype.kind == "f" and key != "moments":
        # Far below a grey level, so normalised pixels are still exact.
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5, err_msg=key)
    else:
        np.testing.assert_array_equal(actual, expected, key)


@pytest.mark.parametrize(("version", "name"), [(version, name) for version in RELEASES for name in SAVED[version]])
def test_a_state_of_the_release_resumes_on_its_batches(version, name, monkeypatch):
    upgrade(version, name, monkeypatch)
    case, saved = RELEASES[version].cases[name], SAVED[version][name]
    first, state = first_batch_and_state(case)
    assert state["step"] == saved["step"]
    for batch, expected in zip([first, *batches_after(case, saved)], RELEASES[version].batches(name), strict=True):
        assert batch.keys() == expected.keys() >= case.resampled.keys()
        for key in expected:
            rows = unchanged_rows(version, name, expected, key)
            assert batch[key].shape == expected[key].shape, key
            assert_like_the_release(batch[key][rows], expected[key][rows], key, case.resampled.get(key))


@pytest.mark.parametrize("version", RELEASES)
def test_no_recorded_case_is_left_out(version):
    folder, cases = RELEASES[version]
    assert cases.keys() == SAVED[version].keys() == {path.stem for path in (folder / "batches").iterdir()}
