"""A mask's own fill, and its table of classes."""

import numpy as np
import pytest

import viewgrain as vg
from support import encode, render
from viewgrain import transforms as T
from viewgrain.core.serialising import content, deserialise, serialise

VALUES = np.random.default_rng(0).integers(0, 4, (9, 14), np.uint8)
TABLE = np.array([7, 255, 0, 3], np.uint8)


def drawn(mask, *steps):
    view = vg.View(mask=mask)
    for step in steps:
        view = step.map(view)
    return render(view)["mask"]


@pytest.mark.parametrize(
    "data", [VALUES, VALUES.astype(np.int64), encode(VALUES), encode(VALUES.astype(np.uint16))], ids=range(4)
)
@pytest.mark.parametrize("fill", [0, 255])
def test_padding_is_painted_after_the_table(data, fill):
    mask = vg.Mask(data, table=TABLE, fill=fill)
    np.testing.assert_array_equal(mask.samples(), TABLE[VALUES], strict=True)
    inner = np.pad(TABLE[VALUES], 1, constant_values=fill)
    np.testing.assert_array_equal(drawn(mask, T.Pad(1)), inner, strict=True)
    np.testing.assert_array_equal(drawn(mask, T.Pad(1), T.Pad(2, mask_fill=0)), np.pad(inner, 2))
    assert drawn(mask, T.Rotate(45))[0, 0] == fill


def test_each_mask_has_its_own_fill():
    sample = render(T.Pad(1).map(vg.View(mask=vg.Mask(VALUES, fill=255), other=vg.Mask(VALUES))))
    assert (sample["mask"][0, 0], sample["other"][0, 0]) == (255, 0)


def test_relabelling_keeps_ignored_pixels():
    for mask in (
        vg.Mask(np.array([[0, 255, 1]], np.uint8), fill=255),
        vg.Mask(np.array([[1, 0, 2]]), table=[255, 0, 1], fill=255),
    ):
        assert drawn(mask.relabelled([5, 4]), T.Pad(1))[1].tolist() == [255, 5, 255, 4, 255]
        assert drawn(mask.relabelled([255, 300], 65535), T.Pad(1))[1].tolist() == [65535, 255, 65535, 300, 65535]


@pytest.mark.parametrize("steps", [[], [T.Flip()], [T.Pad(1)]])
def test_the_table_is_stored_or_applied_once(steps):
    view = vg.View(mask=vg.Mask(encode(VALUES), table=TABLE, fill=255))
    for step in steps:
        view = step.map(view)
    np.testing.assert_array_equal(drawn(deserialise(serialise(view["mask"])), T.Pad(1)), drawn(view["mask"], T.Pad(1)))


def test_a_fill_changes_no_fingerprint_and_a_table_does():
    plain, filled, mapped = (content(vg.View(mask=vg.Mask(VALUES, **k))) for k in ({}, {"fill": 255}, {"table": TABLE}))
    assert plain == filled != mapped
    assert list(vg.Mask(VALUES).to_stored()) == ["data"]


def test_bad_masks_and_arguments():
    with pytest.raises(vg.DataError, match="holds 3, and only 0 to 2"):
        drawn(vg.Mask(encode(VALUES), table=TABLE[:3]))
    with pytest.raises(vg.DataError, match="whole numbers"):
        drawn(vg.Mask(VALUES / 2, table=TABLE))
    with pytest.raises(vg.DataError, match="no pixels"):
        drawn(vg.Mask(VALUES[:0]))
    for arguments in ({"fill": "white"}, {"fill": None}, {"table": [0.5]}, {"table": []}, {"table": {1: 2}}):
        with pytest.raises(ValueError, match=r"^(fill|table) must"):
            vg.Mask(VALUES, **arguments)
