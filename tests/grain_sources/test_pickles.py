import collections
import contextlib
import pickle
import pickletools

import numpy as np
import pytest

import torch_files
import viewgrain as vg
from examples import write_lmdb
from support import write_files
from viewgrain.core.errors import Undecodable
from viewgrain.grain_sources.records import pickles

BLOCK = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ARRAYS = [BLOCK, BLOCK.T, BLOCK.transpose(1, 0, 2), BLOCK[:, ::2], BLOCK > 3, BLOCK[:0], np.array("é"), np.int64(999)]


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_and_plain_values_load(protocol):
    data = pickle.dumps({"arrays": ARRAYS, "big": BLOCK.astype(">f2"), "plain": (1, "x", b"\xff", b"", None)}, protocol)
    loaded = pickles.load(data)
    for actual, expected in zip(loaded["arrays"], ARRAYS, strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(loaded["big"], BLOCK.astype("f2"), strict=True)
    assert loaded["plain"] == (1, "x", b"\xff", b"", None)


@pytest.mark.parametrize("protocol", range(6))
def test_every_protocol_gives_the_same_containers(protocol):
    value = [collections.OrderedDict(a=1), {1}, frozenset("a"), bytearray(b"\xff"), np.str_(""), [[0] * 99] * 99]
    loaded = pickles.load(pickle.dumps(value, protocol))
    assert loaded == value
    assert list(map(type, loaded)) == [dict, set, frozenset, bytes, np.str_, list]


def test_python_2_wrote_bytes_and_text_as_one_type():
    data = pickle.dumps({"text": "é".encode(), "file": b"\xff\xd8", "pixels": np.array([1, 200], np.uint8)}, 3)
    for opcode, _, at in pickletools.genops(data):
        data = data[:at] + b"U" + data[at + 1 :] if opcode.name == "SHORT_BINBYTES" else data
    loaded = pickles.load(data)
    assert (loaded["text"], loaded["file"], loaded["pixels"].tolist()) == ("é", b"\xff\xd8", [1, 200])


@pytest.mark.parametrize("text", ["No.", ".", "A dog.", "(a) cat.", "I am.", "cats\nand\ndogs."])
def test_a_sentence_is_no_pickle(text):
    assert not pickles.looks_pickled(text.encode())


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


@pytest.mark.parametrize(
    "value",
    [
        np.array([None]),
        np.zeros(1, "i4,O"),
        np.array([2**30], "u4").view("U1"),
        collections.Counter(),
        np.dtype,
        np.load,
    ],
)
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


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: {0: x}])
def test_nesting_is_read_up_to_its_limit(protocol, wrap):
    levels = [1]
    for _ in range(101):
        levels.append(wrap(levels[-1]))
    assert pickles.load(pickle.dumps(levels[100], protocol)) == levels[100]
    for deeper in (levels[101], levels[:101]):  # In the second, each level is a reference to the one before.
        with pytest.raises(Undecodable, match="more than 100 levels"):
            pickles.load(pickle.dumps(deeper, protocol))


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        (b")" + b"\x85" * 10**6, "more than 100 levels"),
        (b"Nq\0" + b"h\0\x86q\0" * 90, "references repeat over"),
        (b"]q\0h\0a", "contains itself"),
        (b"N" + b"2\x86" * 90, "contains itself"),
        (b"\x95\3\0\0\0\0\0\0\0C\4abcd", "cut short"),
    ],
    ids=["deep", "doubling", "circular", "duplicating", "over the end of a frame"],
)
def test_a_key_is_measured_before_it_is_hashed(tmp_path, key, cause):
    with pytest.raises(vg.DataError, match=rf"0\.torch: .*{cause}"):
        vg.open(write_files(tmp_path, {"0.torch": torch_files.saved({torch_files.Raw(key): 1})}))


def test_a_pickle_cannot_index_an_array():
    """With lists that broadcast, one assignment would never end."""
    with pytest.raises(Undecodable, match="item assignment"):
        pickles.load(pickle.dumps(BLOCK, 5)[11:-1] + b"K\0K\0s.")


def test_damage_gives_a_value_or_an_error():
    rng, loaded = np.random.default_rng(0), 0
    for _ in range(3000):
        data = bytearray(pickle.dumps((BLOCK[0, 0], np.int64(3)), rng.integers(2, 6).item()))
        data[rng.integers(len(data))] = rng.integers(256)
        with contextlib.suppress(Undecodable):
            pickles.load(bytes(data))
            loaded += 1
    assert 0 < loaded < 3000
