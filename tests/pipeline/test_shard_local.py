import pickle

import numpy as np
import pytest

import viewgrain as vg
from support import assert_same, take


def convert(path, count, shard_size):
    records = [{"value": np.int32(i), "label": np.int32(i % 7 == 0)} for i in range(count)]
    return vg.convert(records, path, "lmdb", shard_size=shard_size, workers=0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Forty shards of 10 records, and one of 3."""
    return convert(tmp_path_factory.mktemp("data") / "numbers", 403, 10)


def records(ds, start, count):
    return ds.record_numbers(start + np.arange(count)).tolist()


def test_the_indices_are_pinned(source):
    ds = vg.shard_local(vg.stream(source, [], seed=3), 8, lanes=4)
    assert records(ds, 0, 16) == [20, 27, 150, 151, 401, 159, 296, 250, 25, 49, 152, 118, 155, 157, 294, 299]
    assert records(ds, 8 * 10**12, 8) == [48, 216, 383, 196, 77, 37, 261, 89]
    assert [ds[p]["value"] for p in range(16)] == records(pickle.loads(pickle.dumps(ds)), 0, 16)


@pytest.mark.parametrize(("batch", "lanes", "window"), [(8, None, 2), (12, 4, 1), (6, 6, 3), (512, 512, 2), (5, 1, 99)])
def test_every_epoch_has_the_records_that_it_had(source, batch, lanes, window):
    for order in (None, [7, 400, 7, 13, 250], vg.repeat_factors(source, 0.5)):
        usual = vg.stream(source, [], order=order)
        ds, length = vg.shard_local(usual, batch, lanes=lanes, window=window), usual.epoch_length
        for epoch in (0, 1, 10**13):
            assert sorted(records(ds, epoch * length, length)) == sorted(records(usual, epoch * length, length))
    assert records(ds, 0, length) != records(ds, length, length)


def most_open(shards):
    """The most shards that are between their first and last use at one time."""
    spans = [np.flatnonzero(shards == shard)[[0, -1]] for shard in np.unique(shards)]
    return max(sum(first <= at <= last for first, last in spans) for at in range(len(shards)))


@pytest.mark.parametrize("window", [1, 3])
def test_a_lane_mixes_a_window_of_its_own_shards(source, window):
    ds = vg.shard_local(vg.stream(source, []), 8, lanes=4, window=window)
    lanes = np.reshape(records(ds, 0, 400), (50, 4, 2)).transpose(1, 0, 2).reshape(4, -1)
    assert [most_open(lane // 10) for lane in lanes] == [window] * 4
    assert sum(len(set(lane // 10)) for lane in lanes) <= 41 + 3
    assert (np.abs(np.diff(lanes)) == 1).mean() < 0.3


def test_parts_subsets_and_mirrors_keep_their_shards(pictures, tmp_path):
    for name in "ab":
        vg.convert(pictures, tmp_path / name, shard_size=5, workers=0)
    source = vg.open([tmp_path / "a", tmp_path / "b"], first=40, xflip=True)
    part, inner = np.divmod(np.array(records(vg.shard_local(vg.stream(source, []), 4, window=1), 0, 80)) % 40, 23)
    assert most_open(part * 5 + inner // 5) == 1


def test_any_host_count_gives_one_stream_and_other_settings_are_refused(source, tmp_path):
    ds = vg.shard_local(vg.stream(source, []), 8, lanes=2)
    whole = take(vg.batches(ds, 8, start_step=48), 5)
    hosts = [take(vg.batches(ds, 8, shard=(host, 4), start_step=48), 5) for host in range(4)]
    assert_same(
        [{k: np.concatenate([b[k] for b in step]) for k in step[0]} for step in zip(*hosts, strict=True)], whole
    )

    state = iter(vg.batches(ds, 8)).get_state()
    resharded = vg.stream(convert(tmp_path / "other", 403, 20), [])
    usual = vg.stream(source, [])
    for other in (usual, vg.shard_local(usual, 8, lanes=4), vg.shard_local(resharded, 8, lanes=2)):
        with pytest.raises(ValueError, match="another stream: order was shuffled ShardLocal"):
            iter(vg.batches(other, 8)).set_state(state)
    with pytest.raises(ValueError, match="batch size of 8, not 16"):
        vg.batches(ds, 16)
    with pytest.raises(ValueError, match="lanes must divide"):
        vg.shard_local(usual, 8, lanes=3)
    with pytest.raises(TypeError, match="train=True"):
        vg.shard_local(vg.stream(source, [], train=False), 8)


def test_another_batch_size_is_refused_behind_a_map_too(tmp_path):
    usual = vg.stream(convert(tmp_path / "data", 40, 10), [])
    for ds in (vg.shard_local(usual, 8), vg.repeated_augmentation(usual, 8)):
        for mapped in (ds.map(dict), ds.random_map(lambda view, rng: view, seed=1).map(dict)):
            with pytest.raises(ValueError, match="batch size of 8, not 16"):
                vg.batches(mapped, 16)


@pytest.mark.slow
def test_it_serves_the_recipes(scenes, poses, tmp_path):
    views = vg.convert(scenes, tmp_path / "views", shard_size=12, workers=0)
    for usual in (vg.recipes.multiview(views, 16, 16, novel_view=True), vg.recipes.view_sets(views, 16, 2, 1)):
        indices = np.concatenate(
            [b["index"] for b in take(vg.batches(vg.shard_local(usual, 6, window=1), 6, workers=0), 3)]
        )
        assert most_open(indices // 12) == 1
    instances = vg.convert(poses, tmp_path / "poses", shard_size=1, workers=0)
    usual = vg.recipes.pose(instances, repeat_threshold=2.0)
    ds = vg.shard_local(usual, 2, window=1)
    assert most_open(instances.groups[records(ds, 0, usual.epoch_length)]) == 1
    assert take(vg.batches(ds, 2), 1)[0]["index"].tolist() == records(ds, 0, 2)
