"""Every public option that takes words, or True and False, refuses other words."""

import inspect
import re

import numpy as np
import pytest

import viewgrain as vg
from support import assert_same
from viewgrain import transforms as T
from viewgrain.grain_sources.detection.request import Request
from viewgrain.grain_sources.layouts import registry

# Read from the text, and not as the check reads them.
TAKES_WORDS = re.compile(r"bool( \| None)?$|(bool \| )?Literal\[|Interpolation|Channels|Intrinsics")


def public(module=vg):
    for name in module.__all__:
        value = getattr(module, name)
        yield from public(value) if inspect.ismodule(value) else [value]


def worded(function):
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if TAKES_WORDS.match(str(p.annotation)) or isinstance(p.default, bool)]


def test_public_functions_and_classes():
    # A catalog's flags are not public.
    cases = [(each, name) for each in public() if each is not vg.grain_sources.Catalog for name in worded(each)]
    assert {(vg.open, "xflip"), (vg.recipes.view_sets, "relative"), (T.pose.CropRoi, "bgr")} < set(cases)
    for function, name in [*cases, (vg.Batch([]).samples, "draw")]:
        with pytest.raises(ValueError, match=f"^{name} must be .*; got 'false'"):
            function(**{name: "false"})


def test_the_options_of_layouts(scenes):
    openers = [each.open for each in registry.built_in().values() if each.open]
    cases = [(opener, name) for opener in openers for name in worded(opener) if name != "targets"]  # Or a path.
    assert len(cases) > 20
    for opener, name in cases:
        with pytest.raises(ValueError, match=f"^{name} must be .*; got 'false'"):
            Request({}, None, {name: "false"}, None, None, None).call(opener, None, "it")
    with pytest.raises(ValueError, match="near_plane must be True or False; got 'no'"):
        vg.open(scenes, "gobjaverse", near_plane="no")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.MaskFrom("Depth"), "kind must be 'depth', 'alpha' or 'opacity'; got 'Depth'"),
        (lambda: vg.by_scene([], "no"), "train must be True or False; got 'no'"),
        (lambda: vg.recipes.objects([], flip=0.2), "flip must be True or False; got 0.2"),
        (lambda: vg.recipes.objects([], flip=np.ones(2, bool)), "flip must be True or False; got array"),
        (lambda: vg.recipes.view_sets([], 8, 1, 1, scale=True), "scale must be 'baseline', 'distance' or None"),
        (lambda: vg.recipes.view_sets([], 8, 1, 1, depth="never"), "depth must be True, False or 'always'"),
        (lambda: vg.recipes.classification([], augment="rand"), "augment must be 'deit' or 'big_vision', or a list"),
    ],
)
def test_the_refusal_lists_the_choices(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(("yes", "no"), [(1, 0), (np.True_, np.False_), (np.array(True), np.int64(0))])
def test_numbers_and_numpys_bools_are_taken_as_bools(scenes, yes, no):
    def sample(yes, no):  # No scene has that many views, so the set is padded.
        return vg.recipes.view_sets(vg.open(scenes), 8, 2, 11, usable_only=no, relative=yes, mirror=yes, mask=yes)[0]

    assert_same([sample(yes, no)], [sample(True, False)])
    assert T.RandomFlip(direction=np.str_("vertical"), allow_posed=yes).allow_posed is True
