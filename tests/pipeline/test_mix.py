import grain
import numpy as np
import pytest
from scipy.stats import chisquare

import viewgrain as vg
from support import assert_same, take
from viewgrain import transforms as T


def tagged(tag, length=50, seed=0):
    return vg.stream([{"tag": tag}] * length, [], seed=seed)


def counting(tag):
    """Its element p says p."""
    return grain.MapDataset.range(2**60).map(lambda p: {"tag": tag, "at": p % 2**31})


def first(ds, count, **options):
    return take(vg.batches(ds, count, threads=0, **options), 1)[0]


@pytest.mark.parametrize("weights", [(1, 1), (0.7, 0.2, 0.1), (5, 0, 0.002), (0, 3)])
def test_each_dataset_gets_its_share_and_is_walked_with_nothing_skipped(weights):
    batch = first(vg.mix([counting(tag) for tag in range(len(weights))], weights), 10_240)
    for tag, weight in enumerate(weights):
        drawn = batch["at"][batch["tag"] == tag]
        assert abs(len(drawn) - 10_240 * weight / sum(weights)) < len(weights)
        assert drawn.tolist() == list(range(len(drawn)))


def test_a_late_step_goes_on_where_each_dataset_was():
    batch = first(vg.mix([counting(0), counting(1)], [3, 1]), 4096, start_step=10**9)
    assert batch["at"][batch["tag"] == 1].tolist() == [(1024 * 10**9 + i) % 2**31 for i in range(1024)]


def test_every_host_and_every_row_sees_the_mixture():
    """Grain's own mix would give the even rows to one dataset."""
    ds = vg.mix([tagged(0), tagged(1)], [1, 1])
    hosts = [np.array([batch["tag"] for batch in take(vg.batches(ds, 4, shard=(i, 4)), 400)]) for i in range(4)]
    assert all(160 < host.sum() < 240 for host in hosts)
    assert chisquare(np.bincount(np.hstack(hosts) @ [1, 2, 4, 8])).pvalue > 0.001
    assert np.hstack(hosts).ravel().tolist() == [ds[p]["tag"] for p in range(1600)]
    assert (first(vg.mix([tagged(0), tagged(1)], [1, 1], seed=1), 64)["tag"] != first(ds, 64)["tag"]).any()


def test_whole_batches_may_differ_in_shape_and_keep_their_epochs():
    wide = vg.stream([{"tag": [1, 1]}] * 12, [])
    batches = take(vg.batches(vg.mix([tagged(0), wide], [2, 1], block=4), 4), 60)
    drawn = np.concatenate([batch["index"] for batch in batches if batch["tag"].shape == (4, 2)])
    assert 40 < len(drawn) < 120
    assert drawn.tolist() == [wide[p]["index"] for p in range(len(drawn))]


def test_mixtures_nest_and_take_the_batched_path(tmp_path):
    def latents(sign):
        views = [vg.View(moments=np.full((2, 3, 8), sign * i, np.float32)) for i in range(1, 9)]
        return vg.recipes.latents(vg.convert(views, tmp_path / str(sign), workers=0, progress=False))

    ds = vg.mix([vg.mix([latents(1), latents(-1)], [1, 1]), latents(10)], [2, 1], seed=2)
    rows = [ds[p] for p in range(32)]
    expected = {"moments": np.stack([row["moments"] for row in rows]), "index": np.int32([r["index"] for r in rows])}
    assert_same([first(ds, 32)], [expected | {"valid": np.ones(32, bool)}])
    assert set(expected["moments"][:, 0, 0, 0] / (expected["index"] + 1)) == {1, -1, 10}


def test_a_bad_record_is_replaced_from_its_own_dataset():
    def read(sample):
        if sample["index"] < 10:
            raise vg.DataError(sample["index"], "it is bad", "Replace it.")
        return sample

    batch = first(vg.mix([tagged(0), vg.stream([{"tag": 1}] * 50, [read])], [1, 1]), 256, on_error="replace")
    clean = first(vg.mix([tagged(0), tagged(1)], [1, 1]), 256)
    np.testing.assert_array_equal(batch["tag"], clean["tag"])
    np.testing.assert_array_equal(batch["index"] != clean["index"], (clean["tag"] == 1) & (clean["index"] < 10))


def test_a_mixture_resumes_and_refuses_another():
    def iterator(second=None, weights=(1, 9), **options):
        return iter(vg.batches(vg.mix([tagged(0), second or tagged(1)], weights, **options), 8))

    original, resumed = iterator(), iterator(weights=(0.1, 0.9))
    next(original)
    state = original.get_state()
    resumed.set_state(state)
    assert_same(take(resumed, 3), take(original, 3))
    for other, change in [
        (iterator(weights=(1, 1)), "1/10:9/10.*1/2:1/2"),
        (iterator(block=8), "block 1.*block 8"),
        (iterator(seed=1), "seed 0.*seed 1"),
        (iterator(tagged(1, seed=5)), "dataset 1's seed was 0 and is 5"),
        (iterator(tagged(1, length=51)), "dataset 1's records was 50 and is 51"),
    ]:
        with pytest.raises(ValueError, match=change):
            other.set_state(state)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (([tagged(0)], [1, 1]), "each of the 1 datasets"),
        (([], []), "each of the 0 datasets"),
        (([tagged(0)] * 2, [2, -1]), "at least 0"),
        (([tagged(0)] * 2, [0, 0]), "not all 0"),
        (([tagged(0)] * 2, [1, float("nan")]), "at least 0"),
        (([tagged(0)], [1], 0, 0), "block"),
        (([vg.stream([1], [], train=False)], [1]), "train=True"),
        (([[1, 2]], [1]), "recipe"),
        ((tagged(0), [1]), "list"),
    ],
)
def test_mistakes_name_their_remedy(arguments, remedy):
    with pytest.raises((ValueError, TypeError), match=remedy):
        vg.mix(*arguments)


def test_the_draws_are_pinned():
    """Saved states rest on these values. A change to any of them needs a new state version."""
    ds = vg.mix([counting(0), counting(1), counting(2)], [0.5, 0.3, 0.2], seed=7)
    assert [ds[p]["tag"] for p in range(12)] == [0, 0, 1, 2, 2, 2, 0, 0, 1, 0, 1, 1]
    assert ds[10**9] == {"tag": 2, "at": 199999990}


def test_a_refused_state_quotes_only_what_changed_in_a_long_description(pictures):
    def iterator(side):
        steps = [*[T.RandomFlip(probability=0.25)] * 9, T.Resize(side), *[T.Flip(direction="vertical")] * 9, T.Render()]
        return iter(vg.batches(vg.mix([vg.stream(vg.open(pictures), steps)], [1], tag="dataset"), 4))

    with pytest.raises(ValueError, match=r"was .*Resize\(size=\(8, 8\)\).* and is .*Resize\(size=\(9, 9\)\)") as caught:
        iterator(9).set_state(iterator(8).get_state())
    assert len(str(caught.value)) < 350
