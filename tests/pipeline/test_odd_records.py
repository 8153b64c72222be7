"""A record that lacks a field, or holds it in another type, is a bad record. A mistake in the program is not."""

import collections
import io
import re
import tarfile

import grain
import h5py
import numpy as np
import pyarrow.parquet
import pytest

import viewgrain as vg
from support import assert_same, encode, take, texture
from viewgrain import transforms as T
from viewgrain.commands.cli import main
from viewgrain.commands.info import describe
from viewgrain.grain_sources import Source
from viewgrain.grain_sources.wrappers import Rewritten

N, B = 12, 4
ABSENT = object()
PICTURES = [encode(texture(20, 30, i), "JPEG") for i in range(N)]


class Records(Source):
    """Captioned photos, or with `plain` only arrays. `changes` gives fields to replace, by record."""

    def __init__(self, changes=(), count=N, plain=False, splits=None):
        self.changes, self.count, self.plain, self.splits = dict(changes), count, plain, splits or {}
        self.reads = collections.Counter()

    def __len__(self):
        return self.count

    def name(self, index):
        return f"item-{index:02}"

    def read(self, index):
        self.reads[index] += 1
        fields = {"moments": np.full((2, 3, 8), index, np.float32), "label": np.int32(index % 3)}
        if not self.plain:
            fields |= {"image": vg.Image(PICTURES[index % N]), "txt": "a" * (index + 1), "json": {"score": 0.5}}
        fields |= self.changes.get(index, {})
        return vg.View({name: value for name, value in fields.items() if value is not ABSENT})


def photos(source, **options):
    return vg.recipes.classification(source, 8, **options)


def captioned(source, **options):
    return photos(source, keep="txt", steps=[T.Apply(len, "txt")], **options)


def own_function(source, **options):
    steps = [T.Resize(8), T.Render(), lambda sample: {"index": sample["index"], "score": sample["json"]["score"]}]
    return vg.stream(source, steps, **options)


def mapped(source, **options):
    return photos(source, keep="txt", **options).map(lambda sample: sample | {"txt": len(sample["txt"])})


def randomly_mapped(source, **options):
    ds = photos(source, keep="txt", **options).seed(1)
    return ds.random_map(lambda sample, rng: sample | {"txt": len(sample["txt"]) + rng.random()})


def one_hot(source, **options):
    return photos(source, steps=[T.OneHot(3)], **options)


latents = vg.recipes.latents
CASES = [
    (captioned, "txt", ABSENT),
    (captioned, "txt", None),
    (captioned, "txt", 7),
    (mapped, "txt", None),
    (randomly_mapped, "txt", 7),
    (own_function, "json", {}),
    (own_function, "json", {"score": "high"}),
    (photos, "label", ABSENT),
    (photos, "label", "cat"),
    (photos, "label", 0.5),
    (photos, "label", [1, 2]),
    (photos, "image", ABSENT),
    (photos, "image", 7),
    (photos, "image", texture(20, 30) / 255),
    (one_hot, "label", "cat"),
    (one_hot, "label", ABSENT),
    (latents, "label", ABSENT),
    (latents, "moments", np.zeros((2, 3, 8), np.float16)),
    (latents, "moments", np.zeros((3, 3, 8), np.float32)),
    (latents, "feature", np.zeros(2)),
]
each_case = pytest.mark.parametrize(("recipe", "field", "value"), CASES, ids=range(len(CASES)))


def on_hosts(ds, hosts, steps=None, **options):
    parts = [take(vg.batches(ds, B, shard=(i, hosts), threads=0, **options), steps) for i in range(hosts)]
    return [{key: np.concatenate([b[key] for b in step]) for key in step[0]} for step in zip(*parts, strict=True)]


@each_case
@pytest.mark.parametrize("odd", [0, 6])
def test_an_odd_record_is_named_and_invalid_whichever_rows_share_its_host(recipe, field, value, odd):
    ds = recipe(Records({odd: {field: value}}, N - 1, recipe is latents), train=False)
    clean = on_hosts(recipe(Records((), N - 1, recipe is latents), train=False), 1)
    for shard in ((0, 1), (odd % B, B)):
        with pytest.raises(vg.DataError, match=f"item-{odd:02}: .*'{field}"):
            take(vg.batches(ds, B, shard=shard, threads=0))
    batches = on_hosts(ds, 1, on_error="replace")
    assert_same(on_hosts(ds, B, on_error="replace"), batches)
    assert np.flatnonzero(~np.concatenate([batch["valid"] for batch in batches])).tolist() == [odd, N - 1]
    for batch, other in zip(batches, clean, strict=True):
        assert_same(*([{key: each[key][batch["valid"]] for key in each}] for each in (batch, other)))


@each_case
def test_an_odd_record_is_replaced_as_an_unreadable_one_is(recipe, field, value):
    class Unreadable(Records):
        def read(self, index):
            if index in self.changes:
                raise vg.DataError(index, "it is damaged", "Remove it.")
            return super().read(index)

    arguments = {odd: {field: value} for odd in ([5] if field in ("feature", "moments") else [1, 5, 8])}, N
    expected = on_hosts(recipe(Unreadable(*arguments, recipe is latents)), 1, 6, on_error="replace")
    for hosts in (1, B):
        assert_same(on_hosts(recipe(Records(*arguments, recipe is latents)), hosts, 6, on_error="replace"), expected)


def test_a_whole_batch_of_odd_records_is_still_odd():
    for recipe in (photos, latents):
        source = Records({i: {"label": ABSENT} for i in range(B)}, plain=recipe is latents)
        batches = on_hosts(recipe(source, train=False), 1, on_error="replace")
        assert [batch["valid"].sum() for batch in batches] == [0, B, B]


def test_an_element_names_its_record_without_a_loader():
    with pytest.raises(vg.DataError, match="item-03: it lacks 'txt'"):
        captioned(Records({3: {"txt": ABSENT, "label": ABSENT}}), train=False)[3]


@pytest.mark.slow
def test_workers_start_and_agree_although_the_first_records_are_odd():
    ds = mapped(Records({i: {"txt": None} for i in range(24)} | {24: {"label": ABSENT}}, 80), train=False)
    assert_same(take(vg.batches(ds, B, workers=2, on_error="replace")), on_hosts(ds, 1, on_error="replace"))


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_a_mistake_in_the_program_stays_what_it_is(on_error):
    def buggy(sample):
        return sample | {"share": 1 / (int(sample["index"]) - 2)}

    # Record 2 is odd, but in nothing that matters.
    changes = {0: {"txt": ABSENT}, 2: {"label": ABSENT, "note": "rare"}}
    for ds, error in [
        (photos(Records(changes), keep="text", train=False), KeyError),
        (photos(Records(changes), keep="json", steps=[T.Apply(np.sqrt, "json")], train=False), TypeError),
        (vg.stream(Records(changes), [T.Select("index"), dict, buggy], train=False), ZeroDivisionError),
        (vg.stream(Records(changes), [buggy_view, T.Select("index"), dict], train=False), ZeroDivisionError),
        (photos(Records(), keep="txt", train=False), TypeError),
    ]:
        with pytest.raises(error):
            take(vg.batches(ds, B, threads=0, on_error=on_error))


def buggy_view(view):
    return view.replace(share=1 / (view["index"] - 2))


def test_what_the_steps_do_not_need_or_fill_in_makes_no_record_bad():
    source = Records({2: {"txt": None, "json": 3, "label": ABSENT}, 4: {"label": ABSENT, "moments": ABSENT}})
    filled = photos(source, train=False).map_with_index(lambda _, sample: {"label": np.int32(9)} | sample)
    assert on_hosts(filled, B)[1]["label"].tolist() == [9, 2, 0, 1]
    chosen = vg.stream(source, [T.Select("index", optional="label"), dict], train=False, order=[2, 4])
    assert on_hosts(chosen, 1)[0].keys() == {"index", "valid"}


def test_an_unlabelled_split_is_not_bad():
    splits = {"train": [range(8)], "test": [range(8, N)]}
    source = vg.open(Records({i: {"label": ABSENT} for i in [1, *range(8, N)]}, splits=splits), split="all")
    batches = on_hosts(photos(source, train=False), 1, on_error="replace")
    assert [(batch["valid"].sum(), "label" in batch) for batch in batches] == [(3, True), (4, True), (4, False)]


def test_good_data_costs_a_few_reads_once():
    source = Records(count=1000)
    take(vg.batches(photos(source), B, threads=0), 20)
    assert source.reads.total() <= 20 * B + 5


def test_the_filler_is_found_once_however_many_records_are_bad():
    source = Records({i: {"txt": ABSENT} for i in range(120)}, 122)
    ds = captioned(source, train=False)
    batches = [take(vg.batches(ds, B, threads=0, on_error="replace", start_step=n), 1)[0] for n in range(31)]
    assert [batch["valid"].sum() for batch in batches] == [0] * 30 + [2]
    assert set(batches[0]["txt"]) == {121}
    assert np.median(list(source.reads.values())) < 15
    with pytest.raises(vg.DataError, match="all the other records"):
        take(vg.batches(photos([vg.View(image=vg.Image(b"words"))] * 30, train=False), B, on_error="replace"))


def part(number, size):
    """A stream that tells its number, and in which every third record is bad."""
    records = [{"own": number, "x": np.zeros(size)} | ({"txt": "a"} if i % 3 else {}) for i in range(30)]
    return vg.stream(records, [T.Apply(len, "txt")], seed=number)


@pytest.mark.parametrize(
    "behind",
    [
        lambda ds: ds.map(dict),
        lambda ds: ds.seed(3).random_map(lambda sample, rng: sample),
        lambda ds: ds.map_with_index(lambda index, sample: sample)[B:],
        lambda ds: vg.mix([ds.map(dict), part(3, 4)], [3, 1], block=B).map_with_index(lambda index, sample: sample),
    ],
)
def test_a_replacement_stays_in_its_dataset_and_goes_through_the_maps(behind):
    inner = vg.mix([part(0, 1), part(1, 2)], [1, 1], block=B, tag="inner").map(T.Select(["own", "x", "index"]))
    ds = behind(vg.mix([inner, part(2, 3).map(T.Select(["own", "x", "index"]))], [1, 1], block=B))
    ds = ds.map(lambda sample: {key: sample[key] for key in ("own", "x", "index")} | {"mapped": True})
    batches = on_hosts(ds, 1, 20, on_error="replace")
    assert all((batch["own"] == batch["x"].shape[1] - 1).all() and (batch["index"] % 3).all() for batch in batches)
    assert len({batch["own"][0] for batch in batches}) >= 3
    assert_same(on_hosts(ds, B, 20, on_error="replace"), batches)


def test_a_replacement_stays_in_its_part_of_grains_mixture():
    ds = grain.MapDataset.mix([part(0, 1), part(1, 1)])
    assert all(batch["own"].tolist() == [0, 1, 0, 1] for batch in on_hosts(ds, 1, 10, on_error="replace"))


def test_a_replacement_has_the_batchs_shape():
    sizes = T.PerBatch({str(side): [T.Resize(side), T.Render()] for side in (8, 12)})
    ds = vg.stream(
        Records({1: {"label": ABSENT}, 7: {"image": 3}}), [T.Select(["image", "index"], optional="label"), sizes]
    )
    batches = on_hosts(ds.map(dict), B, 6, on_error="replace")
    assert {batch["image"].shape[1] for batch in batches} == {8, 12}
    assert not {1, 7} & {index for batch in batches for index in batch["index"]}


def test_a_records_own_index_is_kept(tmp_path):
    own = np.arange(70, 70 + N)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["index"], file["image"] = own, np.stack([texture(20, 30, i) for i in range(N)])
    table = pyarrow.table({"index": own, "image": [{"bytes": data, "path": None} for data in PICTURES]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    for ds in (
        vg.stream([{"index": i} for i in own], [], train=False),
        latents(Records({i: {"index": own[i]} for i in range(N)}, plain=True), keep="index_column", train=False),
        *(photos(vg.open(tmp_path / name), keep="index_column", train=False) for name in ("a.h5", "a.parquet")),
    ):
        (batch,) = take(vg.batches(ds, N))
        assert (batch["index"].tolist(), batch["index_column"].tolist()) == (list(range(N)), own.tolist())
    again = vg.stream(vg.stream([{"index": 70}, {"index": 71}], [], train=False, order=[1]), [], train=False)
    assert again[0] == {"index": 0, "index_column": 71, "index_column_column": 1}


class Posed(Records):
    groups = np.arange(N) // 6

    def read(self, index):
        pose = np.eye(4) + np.eye(4, k=3) * index
        fields = {"image": vg.Image(PICTURES[index]), "depth": vg.Depth(np.ones((20, 30))), "index": 70 + index}
        fields |= {"camera": vg.Camera(np.diag([30, 30, 1]), pose)} | self.changes.get(index, {})
        return vg.View({name: value for name, value in fields.items() if value is not ABSENT})


def pairs(source, **options):
    return vg.stream(source, [T.PairViews(source), T.EachView([T.Resize(8), T.Render()]), T.MergePair()], **options)


def sets(source, **options):
    return vg.recipes.view_sets(source, 8, 1, 2, **options)


@pytest.mark.parametrize("recipe", [pairs, sets])
@pytest.mark.parametrize("change", [{"depth": ABSENT}, {"camera": ABSENT}, {"image": 7}], ids=min)
def test_an_odd_partner_is_the_record_that_is_named(recipe, change, caplog):
    def indices(batches):
        return np.concatenate(
            [np.c_[b["index"], b["nv_index"] if "nv_index" in b else b["target"]["index"]] for b in batches]
        )

    clean = indices(take(vg.batches(recipe(Posed()), 2), 24))
    assert (clean[:, 1:] == 4).any()
    ds = recipe(Posed({4: change}))
    whole = take(vg.batches(ds, 2, on_error="replace"), 24)
    assert 4 not in indices(whole)
    np.testing.assert_array_equal((indices(whole) != clean).any(axis=1), (clean == 4).any(axis=1))
    assert ["item-04: " in line and min(change) in line for line in caplog.messages] == [True]
    second_rows = take(vg.batches(ds, 2, shard=(1, 2), on_error="replace"), 24)
    np.testing.assert_array_equal(indices(second_rows), indices(whole)[1::2])


def test_a_partners_own_index_is_kept():
    pair = pairs(Posed())[0]
    assert (pair["index_column"], pair["nv_index_column"]) == (70 + pair["index"], 70 + pair["nv_index"])


def test_a_plain_array_among_typed_fields_of_other_sizes():
    def view(i):
        heat = np.ones((20 + i, 30))
        return vg.View(image=vg.Image(texture(20 + i, 30)), heat=heat if i == 3 else vg.Depth(heat))

    with pytest.raises(vg.DataError, match="record 3: its 'heat' is a 2-D array"):
        take(vg.batches(photos([view(i) for i in range(8)], keep="heat", train=False), B))


def test_info_gives_a_fields_usual_type():
    assert describe(vg.open(Records({0: {"moments": "none"}})))["fields"]["moments"] == {
        "type": "float32",
        "shape": [2, 3, 8],
    }


def shard(path, lacks=(), extra=()):
    with tarfile.open(path, "w") as tar:
        for i in range(N):
            files = {"jpg": PICTURES[i]} | ({} if i in lacks else {"txt": b"a caption"})
            for kind, data in (files | ({"json": b"{}"} if i in extra else {})).items():
                member = tarfile.TarInfo(f"{i:03}.{kind}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return str(path)


def test_check_finds_them(tmp_path, capsys):
    assert main(["check", shard(tmp_path / "a.tar", lacks=[0, 7], extra=[3]), "--layout", "webdataset"]) == 1
    found = [line for line in capsys.readouterr().out.splitlines() if line.startswith("record")]
    assert [line.split("a.tar: ")[1][:23] for line in found] == [f"00{i}.jpg: it lacks 'txt'" for i in (0, 7)]
    assert main(["check", shard(tmp_path / "b.tar", extra=[0, 3]), "--layout", "webdataset"]) == 0


@pytest.mark.parametrize(
    ("changes", "bad"),
    [
        ({2: {"label": "cat"}, 5: {"txt": None}, 6: {"image": PICTURES[0]}, 7: {"json": {}}}, [2, 5, 6, 7]),
        ({i: {"label": ABSENT} for i in range(10, N)}, []),
        ({3: {"moments": np.zeros((5, 3, 8)), "label": 1, "json": {"score": 0.1, "rare": 1}}}, []),
    ],
)
def test_check_goes_by_each_splits_fields_and_types(changes, bad, tmp_path, capsys):
    source = Records(changes, splits={"train": [range(10)], "test": [range(10, N)]})
    vg.convert(source, tmp_path / "stored", workers=0, progress=False)
    assert main(["check", str(tmp_path / "stored")]) == bool(bad)
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[1][:-1]) for line in lines if line.startswith("record")] == bad


def test_check_tests_the_cameras_of_the_other_records(scenes, tmp_path, capsys):
    whole = vg.open(scenes)

    class WithoutACamera(Rewritten):
        def read(self, index):
            return whole[index] if index else T.Select("image").map(whole[0])

    vg.convert(WithoutACamera(whole), tmp_path / "stored", workers=0, progress=False)
    assert main(["check", str(tmp_path / "stored")]) == 1
    assert re.search(r"(?s)lacks 'camera'.*1 of \d+ records are bad.*Geometry: good", capsys.readouterr().out)
