import collections
import pickle
import re

import grain
import jax
import numpy as np
import pytest

import viewgrain as vg
from support import assert_same, take, warnings_of
from viewgrain import transforms as T

SHARDING = jax.NamedSharding(jax.make_mesh((4,), ("data",)), jax.P("data"))
ROWS = {"values": np.arange(46.0).reshape(23, 2), "label": np.arange(23) % 5}


def numbers(**options):
    return vg.stream(ROWS, [T.Render()], **options)


def indices(batches, count=None):
    return np.concatenate([np.ravel(batch["index"]) for batch in take(batches, count)])


def test_lengths():
    finite, endless = vg.batches(numbers(train=False), 4), vg.batches(numbers(), 4)
    assert (len(finite), len(list(finite)), finite.steps_per_epoch, endless.steps_per_epoch) == (6, 6, 6, 6)
    assert len(vg.batches(numbers(train=False), 4, start_step=4)) == 2
    assert endless
    with pytest.raises(TypeError, match="epochs="):
        len(endless)


def test_so_many_epochs():
    batches = vg.batches(numbers().random_map(lambda sample, _: sample, seed=0), 8, epochs=3)
    seen = take(batches)
    assert len(batches) == len(seen) == 9
    assert collections.Counter(np.concatenate([b["index"][b["valid"]] for b in seen]).tolist()) == dict.fromkeys(
        range(23), 3
    )
    assert seen[-1]["valid"].tolist() == [True] * 5 + [False] * 3
    assert take(vg.batches(numbers(), 8, epochs=3, shard=(1, 2)))[-1]["valid"].tolist() == [True, False, False, False]
    assert len(vg.batches(grain.MapDataset.range(10).repeat(), 4, epochs=0.5)) == 2

    shorter, longer = (iter(vg.batches(numbers(), 8, epochs=epochs)) for epochs in (1, 2))
    next(shorter)
    longer.set_state(shorter.get_state())
    assert len(list(longer)) == 5


@pytest.mark.parametrize(
    ("ds", "epochs", "message"),
    [(numbers(train=False), 2, "one epoch"), (vg.mix([numbers()], [1]), 1, "no epochs"), (numbers(), 0, "positive")],
)
def test_epochs_that_make_no_sense(ds, epochs, message):
    with pytest.raises(ValueError, match=message):
        vg.batches(ds, 4, epochs=epochs)


def test_reprs():
    ds = vg.shard_local(vg.stream(vg.open(ROWS), [T.Render(), dict], seed=4), 8)
    assert repr(ds) == "<Stream(Render, dict) of 23 records: endless, seed=4, order=ShardLocal>"
    batches = vg.batches(ds, 8, shard=(0, 2), epochs=2)
    assert repr(batches) == f"<6 batches of 8 as NumPy arrays, 4 rows on this host, from step 0, of {ds!r}>"
    assert all(repr(ds) in repr(each) for each in (iter(batches), batches.map(len), vg.mix([ds], [1])))


def test_microbatches_are_the_global_batch_cut_up_and_still_sharded():
    plain = take(vg.batches(numbers(train=False), 16))
    expected = [{key: array.reshape(2, 8, *array.shape[1:]) for key, array in batch.items()} for batch in plain]
    sharded = take(vg.batches(numbers(train=False), 16, sharding=SHARDING, microbatches=2))
    assert_same(sharded, expected)
    assert {shard.data.shape for shard in sharded[0]["values"].addressable_shards} == {(2, 2, 2)}
    total, _ = jax.jit(lambda batch: jax.lax.scan(lambda sum, x: (sum + x["values"].sum(), None), 0.0, batch))(
        sharded[0]
    )
    assert total == ROWS["values"][:16].sum()
    half = take(vg.batches(numbers(train=False), 16, shard=(1, 2), microbatches=2))
    assert_same(half, [{key: array[:, 4:] for key, array in batch.items()} for batch in expected])
    with pytest.raises(ValueError, match=r"4 devices along its first axis times 3 microbatches\. Use 12 or 24"):
        vg.batches(numbers(), 16, sharding=SHARDING, microbatches=3)


@pytest.mark.parametrize("sharding", [SHARDING, None])
def test_grains_batch_keeps_the_sharding(sharding):
    stacks = vg.batches(numbers(), 8, sharding=sharding, epochs=2).batch(4)
    first, last = stacks
    assert (len(stacks), first["values"].shape, last["values"].shape) == (2, (4, 8, 2), (2, 8, 2))
    np.testing.assert_array_equal(np.ravel(jax.device_get(first["index"])), indices(vg.batches(numbers(), 8), 4))
    assert first["values"].sharding.spec[:2] == (None, "data") if sharding else type(first["values"]) is np.ndarray


def test_what_follows_batches_keeps_stats_states_and_draws():
    def draws(batches):
        return batches.seed(3).map(lambda batch: batch["label"]).random_map(lambda labels, rng: labels + rng.random())

    batches = vg.batches(numbers(train=False), 4)
    iterator = iter(draws(batches))
    drawn = [next(iterator), next(iterator)]
    assert (iterator.stats()["batches"], len(draws(batches))) == (2, 6)
    np.testing.assert_array_equal(drawn, take(draws(grain.MapDataset.source(list(batches)).to_iter_dataset()), 2))
    assert len(pickle.loads(pickle.dumps(batches.map(len)))) == 6
    assert iter(batches.map(len)).get_state() == iter(batches).get_state()


@pytest.mark.parametrize(("size", "skipped"), [(4, 0), (16, 8), (5, 0), (3, 2)])
def test_the_advice_after_a_change_of_batch_size_replays_nothing(size, skipped):
    with pytest.raises(ValueError, match="batch_size was 8") as refusal:
        iter(vg.batches(numbers(), size)).set_state(iter(vg.batches(numbers(), 8, start_step=5)).get_state())
    step = int(re.search(r"start_step=(\d+)", str(refusal.value))[1])
    following = indices(vg.batches(numbers(), 1, start_step=40 + skipped), size)
    np.testing.assert_array_equal(indices(vg.batches(numbers(), size, start_step=step), 1), following)
    assert (f"skips {skipped} samples" in str(refusal.value)) == bool(skipped)


def test_a_records_copies_fall_in_one_batch_on_any_number_of_hosts(pictures):
    ds = vg.repeated_augmentation(vg.recipes.classification(vg.open(pictures), 16), 8)
    batches = take(vg.batches(ds, 8), 8)
    for batch in batches:
        assert batch["index"].tolist() == batch["index"][::3].repeat(3)[:8].tolist()
        assert len(np.unique(batch["image"], axis=0)) == 8
    assert sorted(np.concatenate([batch["index"][::3] for batch in batches])[:23]) == list(range(23))
    hosts = [take(vg.batches(ds, 8, shard=(index, 4), start_step=7), 1)[0] for index in range(4)]
    np.testing.assert_array_equal(np.concatenate([host["image"] for host in hosts]), batches[7]["image"])
    assert vg.batches(ds, 8).steps_per_epoch == 3
    with pytest.raises(ValueError, match="was given a batch size of 8"):
        vg.batches(ds, 16)


def test_the_advice_counts_records_where_they_are_repeated():
    small, large = (vg.batches(vg.repeated_augmentation(numbers(), size), size, start_step=6) for size in (4, 12))
    with pytest.raises(ValueError, match="start_step=3 "):  # Six steps of two records, and then four a step.
        iter(large).set_state(iter(small).get_state())


def test_copies_stay_in_their_lane_of_the_shard_local_order(tmp_path):
    source = vg.convert({"values": np.arange(64.0)}, tmp_path / "data", shard_size=4, workers=0)
    ds = vg.repeated_augmentation(vg.shard_local(vg.stream(source, [T.Render()]), 10, lanes=2), 10)
    first, second = (indices(vg.batches(ds, 10, shard=(host, 2)), 16).reshape(16, 5) for host in (0, 1))
    assert (first == first[:, [0, 0, 0, 3, 3]]).all()
    assert sorted(np.concatenate([first[:, ::3], second[:, ::3]]).ravel()) == list(range(64))
    assert not set(first.ravel() // 4) & set(second.ravel() // 4)
    with pytest.raises(ValueError, match="shard_local first"):
        vg.shard_local(ds, 10)


def test_slices_of_a_source(pictures):
    source = vg.open(pictures)
    for chosen in (slice(5), slice(-3, None), slice(None, None, -4), [7, 0, -1], source.labels == 1, slice(0)):
        part, numbers = source[chosen], np.arange(23)[chosen]
        assert [part.name(index) for index in range(len(part))] == list(map(source.name, numbers))
        assert part.class_names == source.class_names
    assert source[:5].fingerprint == vg.open(pictures, first=5).fingerprint
    assert source[4:][::2].labels.tolist() == source.labels[4::2].tolist()
    assert source[np.int64(3)]["label"] == source[np.array(3)]["label"] == 0
    with pytest.raises(IndexError):
        source[[23]]


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("train[:99%]", range(199)),
        ("train[99%:]", range(199, 201)),
        ("train[-10%:-2]", range(181, 199)),
        ("TRAIN[2.5%:7]", [5, 6]),
        ("test[:2] + train[-1:]", [201, 202, 200]),
        ("test+train", [201, 202, 203, *range(201)]),
        (["test", "train[:1]"], [201, 202, 203, 0]),
        ("[-1%:]", [202, 203]),
    ],
)
def test_parts_of_splits(split, expected):
    source = vg.open({"train_values": np.arange(201), "test_values": np.arange(201, 204)}, split=split)
    assert [view["values"] for view in source] == list(expected)


def test_a_part_that_is_empty_misspelt_or_of_few_classes(pictures, caplog):
    for split, message in {"[:1%]": "none of its 23", "[1:2:3]": "is written as", "val[:2]": "no split 'val'"}.items():
        with pytest.raises(vg.DataError, match=message):
            vg.open(pictures, split=split)
    assert "sorted by class, so '[90%:]' has only 1 of 3 classes" in warnings_of(caplog, pictures, split="[90%:]")[0]
    assert not warnings_of(caplog, pictures, split="[:90%]")
    assert not warnings_of(caplog, ROWS, split="[90%:]")
