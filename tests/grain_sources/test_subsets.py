import pickle
import shutil

import numpy as np
import pytest

import viewgrain as vg
from examples import LATENTS, PNGS, latent_keys, splits, write_lmdb
from support import assert_same, encode, samples, take, texture, write_files
from viewgrain.core.codecs.png import Png


@pytest.mark.parametrize(("seed", "kept"), [(0, [2, 4, 8, 9]), (1, [2, 4, 6, 9]), (2**31 + 1, [2, 4, 6, 9])])
def test_max_size_follows_maskdit(tmp_path, seed, kept):
    path = write_lmdb(tmp_path / "db", latent_keys(10))
    assert_same(samples(vg.open(path, max_size=4, max_size_seed=seed)), [LATENTS[i] for i in kept])
    assert len(vg.open(path, max_size=99, first=99)) == 10


@pytest.mark.slow
def test_first_and_xflip_keep_labels_and_splits(tmp_path):
    files, expected = splits()
    source = vg.open(write_files(tmp_path / "data", files), first=10, xflip=True)
    expected = expected[:10] + [sample | {"image": sample["image"][:, ::-1]} for sample in expected[:10]]
    for copy in (source, vg.convert(source, tmp_path / "out")):
        assert_same(samples(copy), expected)
        assert copy.labels.tolist() == [sample["label"] for sample in expected]
        assert copy.splits == {"train": [range(9), range(10, 19)], "val": [range(9, 10), range(19, 20)]}
    options = [{}, {"first": 10}, {"max_size": 10}, {"xflip": True}, {"split": "val"}]
    assert len({vg.open(tmp_path / "data", **other).fingerprint for other in options}) == len(options)


def test_stored_flips_are_chosen_with_their_originals(tmp_path):
    labels = [5, 6, 7, 8, 9, 300] * 2
    path = write_lmdb(tmp_path / "latents/train", latent_keys(12, labels)).parent
    stored = [sample | {"label": np.int32(label)} for sample, label in zip(LATENTS, labels, strict=True)]
    assert len(vg.open(path)) == 12
    assert_same(samples(vg.open(path, stored_flips=True)), stored[:6])
    source = vg.open(path, stored_flips=True, xflip=True, max_size=2)
    assert_same(samples(source), [stored[i] for i in (2, 5, 8, 11)])
    (batch,) = take(vg.batches(vg.recipes.latents(source, train=False), 4))
    np.testing.assert_array_equal(batch["moments"], [stored[i]["moments"] for i in (2, 5, 8, 11)])
    with pytest.raises(ValueError, match="stored_flips=True"):
        vg.open(path, xflip=True)
    with pytest.raises(vg.DataError, match="holds no flips"):
        vg.open(write_lmdb(tmp_path / "other", latent_keys()), stored_flips=True)


@pytest.mark.parametrize("cache", ["encoded", "decoded"])
def test_a_cache_reads_once_and_changes_no_batch(tmp_path, monkeypatch, cache):
    root = write_files(tmp_path / "data", {"a/large.jpg": encode(texture(600, 900), "JPEG"), "b/0.png": PNGS[0]})
    plain, cached = (vg.batches(vg.recipes.classification(vg.open(root, cache=c), 64), 16) for c in (None, cache))
    expected = take(plain, 2)
    assert_same(take(cached, 2), expected)
    assert iter(cached).get_state() == iter(plain).get_state()
    assert len(pickle.dumps(cached)) < 10_000
    shutil.rmtree(root)
    if cache == "decoded":
        monkeypatch.setattr(Png, "decode", None)
    assert_same(take(cached, 2), expected)
