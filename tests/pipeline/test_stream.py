import dataclasses
import sys

import grain
import numpy as np
import pytest
from scipy.stats import chisquare

import viewgrain as vg
from support import take


@dataclasses.dataclass(frozen=True)
class Draw(grain.transforms.RandomMap):
    key: str

    def random_map(self, sample, rng):
        return sample | {self.key: rng.random(), f"{self.key} child": rng.spawn(1)[0].random()}


class Other(Draw):
    pass


def epochs(length, count, seed=0):
    (batch,) = take(vg.batches(vg.stream(range(length), [], seed=seed), length * count, threads=0), 1)
    return batch["data"].reshape(count, length)


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 1000, 4096, 4097, 65_537])
def test_each_record_comes_once_an_epoch(length):
    orders = epochs(length, 3)
    np.testing.assert_array_equal(np.sort(orders), np.tile(np.arange(length), (3, 1)))
    stream, positions = vg.stream(range(length), []), range(0, 3 * length, 1 + length // 3000)
    assert [stream[p] for p in positions] == orders.ravel()[positions].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("length", [1000, 20_000])
def test_epochs_and_seeds_are_unrelated(length):
    orders = np.concatenate([[np.arange(length)], epochs(length, 2), epochs(length, 2, seed=1)])
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 4 / length**0.5
    # Neighbours in the stream come from unrelated parts of a dataset that is sorted by class.
    tenth = orders[1] * 10 // length
    assert chisquare(np.bincount(tenth[::2] * 10 + tenth[1::2])).pvalue > 0.001


def test_small_sets_reach_every_permutation_evenly():
    _, counts = np.unique(epochs(4, 2400), axis=0, return_counts=True)
    assert len(counts) == 24
    assert chisquare(counts).pvalue > 0.001


def test_lengths_and_slices():
    assert len(vg.stream(range(5), [])) == sys.maxsize
    finite = vg.stream(range(5), [lambda x: x * 2], train=False)
    assert (list(finite), list(finite[1::2]), finite[-1]) == ([0, 2, 4, 6, 8], [2, 6], 8)
    assert list(finite.repeat(2))[4:7] == [8, 0, 2]


def test_draws_differ_by_step_position_and_seed_and_survive_an_added_step():
    records = [{}] * 3
    stream = vg.stream(records, [Draw("a"), Draw("b")])
    draws = [s[p][key] for s in (stream, vg.stream(records, stream.steps, seed=1)) for p in range(6) for key in "ab"]
    assert len(set(draws)) == 24
    longer = vg.stream(records, [dict, Other("c"), Draw("a"), Draw("b")])[4]
    assert stream[4].items() <= longer.items()
    assert stream[4]["a"] != stream[4]["a child"]


def test_an_order_repeats_and_leaves_out_records():
    stream = vg.stream([{}] * 9, [], order=[7, 7, 7, 2])
    assert sorted(stream[p]["index"] for p in range(4, 8)) == [2, 7, 7, 7]
    assert take(vg.batches(stream, 4), 2)[1]["index"].tolist() == [stream[p]["index"] for p in range(4, 8)]
    with pytest.raises(ValueError, match="0 to 8"):
        vg.stream([{}] * 9, [], order=[9])


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: vg.stream("photos", []), "vg.open"),
        (lambda: vg.stream([], []), "no records"),
        (lambda: vg.stream([1], [vg.transforms.Render]), r"Render\(\.\.\.\)"),
        (lambda: vg.stream([1], [lambda x: None])[0], "returned None"),
    ],
)
def test_mistakes_name_their_remedy(mistake, remedy):
    with pytest.raises((ValueError, TypeError), match=remedy):
        mistake()


def test_the_order_and_the_draws_are_pinned():
    """Saved states rest on these values. A change to any of them needs a new state version."""
    assert [vg.stream(range(10), [], seed=7)[p] for p in range(12)] == [2, 8, 7, 1, 3, 9, 4, 6, 0, 5, 3, 4]
    assert [vg.stream(range(1_281_167), [], seed=7)[p] for p in (0, 1, 10**15)] == [170766, 607461, 360571]
    assert vg.stream([{}], [Draw("a")], seed=7)[3]["a"] == 0.8342552079037501
