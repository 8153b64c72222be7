"""`vg.open` goes by a few records, so one that is odd or bad does not keep a dataset from opening."""

import io
import json

import numpy as np
import pytest

import viewgrain as vg
from support import texture, write_files


class FirstIsOdd(vg.grain_sources.Source):
    def __init__(self, is_bad):
        self.is_bad = is_bad

    def __len__(self):
        return 10

    def read(self, index):
        if self.is_bad and not index:
            raise vg.DataError("first", "it is damaged", "Remove it.")
        more = {"depth": vg.Depth(np.ones((20, 30))), "label": 1} if 0 < index < 9 else {}
        return vg.View(more, image=vg.Image(texture(20, 30)))


@pytest.mark.parametrize("is_bad", [False, True])
def test_options_are_checked_on_other_records(is_bad):
    source = vg.open(FirstIsOdd(is_bad), depth_scale=2, xflip=True)
    assert (source[11]["depth"].whole() == 2).all()


def test_labels_are_found_although_the_ends_have_none():
    assert FirstIsOdd(False).labels.tolist() == [-1, *[1] * 8, -1]


def test_latents_open_although_the_first_is_damaged(tmp_path):
    np.save(array := io.BytesIO(), np.ones((8, 4, 4), np.float32))
    files = {f"00000/img-mean-std-{i:08}.npy": array.getvalue() if i else b"cut" for i in range(4)}
    root = write_files(tmp_path, files | {"dataset.json": json.dumps({"labels": [[name, 0] for name in files]})})
    (batch,) = vg.batches(vg.recipes.latents(vg.open(root), train=False), 4, on_error="replace")
    assert batch["valid"].tolist() == [False, True, True, True]


def test_the_mirror_of_a_record_without_a_picture_is_a_bad_record():
    views = [vg.View({"image": vg.Image(texture(20, 30))} if i else {}, label=i) for i in range(4)]
    ds = vg.recipes.classification(vg.open(vg.grain_sources.as_source(views), xflip=True), 8, train=False)
    (batch,) = vg.batches(ds, 8, on_error="replace")
    assert batch["valid"].tolist() == [False, True, True, True] * 2
