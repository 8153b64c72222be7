import collections
import contextlib
import pickle

import numpy as np
import pytest

import viewgrain as vg
from datasets import write_lmdb
from viewgrain.core.errors import Undecodable
from viewgrain.grain_sources.records import pickles

BLOCK = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = [BLOCK, BLOCK.T, BLOCK.transpose(1, 0, 2), BLOCK[:, ::2], BLOCK > 3, BLOCK[:0], np.array("é"), np.int64(999)]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_plain_values_load(protocol):
    data = pickle.dumps({"arrays": ARRAYS, "big": BLOCK.astype(">f2"), "plain": (1, "x", b"\xff", b"", None)}, protocol)
    loaded = pickles.load(data)
    for actual, expected in zip(loaded["arrays"], ARRAYS, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(loaded["big"], BLOCK.astype("f2"), strict=True)
    assert loaded["plain"] == (1, "x", b"\xff", b"", None)


def test_numpy_1_spells_its_module_differently():
    data = pickle.dumps(BLOCK, 2).replace(b"numpy._core", b"numpy.core")
    np.testing.assert_array_equal(pickles.load(data), BLOCK)


def test_nothing_is_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(vg.DataError, match=r"db: 0: the pickle refers to _?io\.open"):
        vg.open(write_lmdb(tmp_path / "db", {"0": pickle.dumps((Touch(), 1))}))[0]
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("value", [np.array([None]), np.zeros(1, "i4,O"), collections.Counter(), np.dtype, np.load])
def test_anything_else_is_refused(value):
    with pytest.raises(Undecodable):
        pickles.load(pickle.dumps(value))


def test_a_few_bytes_cannot_claim_all_memory():
    nested = []
    for _ in range(60):
        nested = [nested, nested]
    for data in (pickle.dumps(nested), b"\x80\x04Nr\xff\xff\xff\xff.", b"\x80\x05\x96" + b"\xff" * 5 + bytes(3) + b"."):
        with pytest.raises(Undecodable):
            pickles.load(data)


def test_damage_gives_a_value_or_an_error():
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(3000):
        data = bytearray(pickle.dumps((BLOCK[0, 0], np.int64(3)), rng.integers(2, 6).item()))
        data[rng.integers(len(data))] = rng.integers(256)
        with contextlib.suppress(Undecodable):
            pickles.load(bytes(data))
            loaded += 1
    assert 0 < loaded < 3000
