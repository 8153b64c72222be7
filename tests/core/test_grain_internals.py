"""What we read from Grain's private attributes. A failure here means that a new Grain has renamed one."""

import re
import subprocess
from pathlib import Path

import grain
import pytest

import viewgrain as vg
from viewgrain.core import grain_internals

NUMBERS = grain.MapDataset.range(10)


def test_the_parts_of_datasets():
    records = [3, 4]
    assert (grain_internals.source_of(grain.MapDataset.source(records)), grain_internals.source_of(NUMBERS)) == (
        records,
        None,
    )
    assert grain_internals.function_of(NUMBERS.map(abs)) is abs
    assert grain_internals.start_and_step(NUMBERS[2::3]) == (2, 3)
    parents = NUMBERS.repeat(), NUMBERS.map(lambda n: -n).repeat()
    mixed = grain.MapDataset.mix(parents, [1, 2])
    places = [grain_internals.selected(mixed, position) for position in range(9)]
    assert [parents[number][inner] for number, inner in places] == [mixed[position] for position in range(9)]
    assert [grain_internals.repeats_for_ever(ds) for ds in (NUMBERS.repeat(), NUMBERS.repeat(2), NUMBERS)] == [
        True,
        False,
        False,
    ]
    assert (type(mixed), type(NUMBERS[1:])) == (grain_internals.kinds().mixed, grain_internals.kinds().sliced)


def test_the_settings_tell_datasets_apart():
    def made(n):
        return [
            *(NUMBERS.shuffle(n), NUMBERS.seed(n), NUMBERS.repeat(n), NUMBERS.repeat(reseed_each_epoch=n == 2)),
            *(NUMBERS[n:], NUMBERS[:n], NUMBERS[::n], grain.MapDataset.range(n), NUMBERS.batch(n)),
            *(NUMBERS.map([abs, int][n % 2]), NUMBERS.filter([abs, int][n % 2]), NUMBERS.random_map(max, seed=n)),
        ]

    for one, other in zip(made(2), made(3), strict=True):
        assert grain_internals.settings(one) != grain_internals.settings(other), one


def test_a_state_knows_the_proportions_of_grains_mix_unless_it_was_saved_without():
    def iterator(weights):
        return iter(vg.batches(grain.MapDataset.mix([NUMBERS.repeat(), NUMBERS.repeat()], weights), 2))

    next(first := iterator([1, 2]))
    with pytest.raises(ValueError, match="proportions was 100:200 and is 100:300"):
        iterator([1, 3]).set_state(state := first.get_state())
    del state["fingerprint"]["proportions"]
    (resumed := iterator([1, 2])).set_state(state)
    assert next(resumed)["data"].tolist() == next(first)["data"].tolist()


def test_chained_batches_draw_as_grains_own_do():
    def noisy(ds):
        return ds.seed(3).map(lambda batch: batch).random_map(lambda _, rng: rng.random())

    ours = noisy(vg.batches(NUMBERS, 2))
    assert list(iterator := iter(ours)) == list(noisy(grain.MapDataset.range(5).to_iter_dataset()))
    assert (len(ours), iterator.stats()["batches"]) == (5, 5)


def test_no_other_module_reads_them():
    root = Path(__file__).parents[2]
    names = set(re.findall(r'"(_[a-z_]+)"', (root / "core/grain_internals.py").read_text()))
    command = ["grep", "-rlE", "--include=*.py", "|".join(f'"{name}"' for name in names), "api", "conversion", "core"]
    found = subprocess.check_output([*command, "grain_sources", "pipeline", "transforms"], cwd=root, text=True)
    assert found.split() == ["core/grain_internals.py"]
