import errno
import json
import shutil
import subprocess
import sys
import time

import grain
import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import viewgrain as vg
from support import assert_same, complaints, take
from viewgrain.grain_sources.files import retries

B = 8


@pytest.fixture(scope="module")
def ds(pictures):
    return vg.recipes.classification(vg.open(pictures), size=24, seed=3)


@pytest.fixture(scope="module")
def expected(ds):
    """Seven steps by the definition: row r of step n is element n B + r."""
    steps = [[ds[n * B + r] for r in range(B)] for n in range(7)]
    dtypes = {"image": np.uint8, "label": np.int32, "index": np.int32}
    return [
        {key: np.array([row[key] for row in rows], dtype) for key, dtype in dtypes.items()}
        | {"valid": np.ones(B, bool)}
        for rows in steps
    ]


def joined(hosts):
    return [
        {key: np.concatenate([part[key] for part in parts]) for key in parts[0]} for parts in zip(*hosts, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "threads"), [(None, None), (0, 0), (0, 5), (2, None)])
@pytest.mark.parametrize("hosts", [1, 2, 4])
def test_the_global_batch_is_the_same_on_any_topology(ds, expected, hosts, workers, threads):
    parts = [take(vg.batches(ds, B, shard=(i, hosts), workers=workers, threads=threads), 7) for i in range(hosts)]
    assert_same(joined(parts), expected)
    assert type(parts[0][0]["image"]) is np.ndarray


def test_a_host_reads_only_its_rows():
    seen = []
    ds = grain.MapDataset.range(24).map(lambda i: seen.append(i) or i)
    take(vg.batches(ds, 8, shard=(1, 4)))
    assert sorted(seen) == [2, 3, 10, 11, 18, 19]


def test_resuming_at_any_step(ds, expected):
    iterator = iter(vg.batches(ds, B))
    for step in range(7):
        state = json.loads(json.dumps(iterator.get_state()))
        assert state["step"] == step
        hosts = [iter(vg.batches(ds, B, shard=(i, 2))) for i in range(2)]
        for host in hosts:
            next(host)
            host.set_state(state)
        assert_same(joined([take(host, 7 - step) for host in hosts]), expected[step:])
        assert_same(take(vg.batches(ds, B, start_step=step), 1), [next(iterator)])


@pytest.mark.slow
def test_resuming_with_workers_and_devices(ds, expected):
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
    first = iter(vg.batches(ds, B, sharding=sharding))
    first.start_prefetch()
    assert_same([next(first) for _ in range(3)], expected[:3])
    second = iter(vg.batches(ds, B, sharding=sharding, workers=2))
    second.set_state(first.get_state())
    assert_same(take(second, 4), expected[3:])


def test_a_late_start_costs_nothing(ds):
    (batch,) = take(vg.batches(ds, B, start_step=10**12), 1)
    np.testing.assert_array_equal(batch["image"][5], ds[10**12 * B + 5]["image"])


def test_a_state_of_another_stream_is_refused(pictures, ds, tmp_path):
    state, source = iter(vg.batches(ds, B, start_step=5)).get_state(), vg.open(pictures)
    moved = shutil.copytree(pictures, tmp_path / "moved")
    iter(vg.batches(vg.recipes.classification(vg.open(moved), size=24, seed=3), B)).set_state(state)
    (moved / "bee/01.jpeg").unlink()
    for other, batch_size, change in [
        (vg.recipes.classification(source, size=24, seed=4), B, "seed was 3 and is 4"),
        (vg.recipes.classification(source, size=32, seed=3), B, r"was classification.size=24.*size=32"),
        (vg.recipes.classification(vg.open(moved), size=24, seed=3), B, "records was 23 and is 22"),
        (ds, 4, "batch_size was 8 and is 4"),
    ]:
        with pytest.raises(ValueError, match=f"{change}.*start_step={5 * B // batch_size} "):
            iter(vg.batches(other, batch_size)).set_state(state)
    with pytest.raises(ValueError, match="not the state"):
        iter(vg.batches(ds, B)).set_state({"next_index": 3})


def test_a_foreign_dataset_is_batched_and_fingerprinted():
    def make(seed, values=range(10)):
        ds = grain.MapDataset.source(list(values)).shuffle(seed).repeat()
        return ds.map(lambda x: {"x": x / 2, "pair": {"big": np.array([x, 1], ">i8")}})

    iterator = iter(vg.batches(make(0), 4))
    batch = next(iterator)
    assert_same([batch["pair"]], [{"big": np.array([make(0)[i]["pair"]["big"] for i in range(4)], np.int32)}])
    assert batch["x"].dtype == np.float32
    iter(vg.batches(make(0), 4)).set_state(iterator.get_state())
    for other in (make(1), make(0, range(1, 11))):
        with pytest.raises(ValueError, match="another stream"):
            iter(vg.batches(other, 4)).set_state(iterator.get_state())


@pytest.mark.parametrize("records", [1, 3, 8, 23])
def test_evaluation_sees_each_record_once_with_equal_steps_and_shapes(pictures, records):
    source = vg.open(pictures)
    ds = vg.recipes.classification([source[i] for i in range(records)], size=16, train=False)
    steps = joined([take(vg.batches(ds, B, shard=(i, 4))) for i in range(4)])
    assert [batch["image"].shape for batch in steps] == [(B, 16, 16, 3)] * -(-records // B)
    valid, index, image = (np.concatenate([batch[key] for batch in steps]) for key in ("valid", "index", "image"))
    assert index.tolist() == [*range(records), *[-1] * (-records % B)]
    np.testing.assert_array_equal(valid, index >= 0)
    assert (image[~valid] == ds[0]["image"]).all()
    assert take(vg.batches(ds, B, start_step=len(steps))) == []


@pytest.mark.slow
def test_evaluation_with_more_workers_than_steps():
    ds = vg.stream(range(5), [], train=False)
    assert [batch["data"].tolist() for batch in take(vg.batches(ds, 3, workers=3))] == [[0, 1, 2], [3, 4, 0]]


@pytest.mark.slow
def test_a_bad_first_record_does_not_stop_workers_that_start_after_it():
    views = [vg.View(image=vg.Image(data)) for data in (b"words", *[np.zeros((4, 6), np.uint8)] * 2)]
    (batch,) = take(vg.batches(vg.recipes.classification(views, 4, train=False), 2, start_step=1, workers=1))
    assert batch["index"].tolist() == [2, -1]


def test_the_settings_of_a_plain_transform_are_fingerprinted():
    class Add(grain.transforms.Map):
        def __init__(self, amount):
            self.amount = amount

        def map(self, x):
            return x + self.amount

    one, two = (iter(vg.batches(vg.stream(range(4), [Add(amount)]), 2)) for amount in (1, 2))
    with pytest.raises(ValueError, match=r"amount=1.*amount=2"):
        two.set_state(one.get_state())


@pytest.mark.parametrize(
    "spec", [P("data"), P(("data", "model")), P("model", None, None, None), P("data", "model"), P(None, "data"), P()]
)
def test_batches_arrive_with_the_sharding(ds, expected, spec):
    sharding = NamedSharding(Mesh(np.array(jax.devices()[::-1]).reshape(2, 2), ("data", "model")), spec)
    batches = take(vg.batches(ds, B, sharding=sharding), 3)
    assert_same(batches, expected[:3])
    assert batches[0]["image"].sharding == sharding
    assert jax.jit(lambda batch: batch["label"].sum())(batches[1]) == expected[1]["label"].sum()


def test_each_key_takes_its_own_sharding(ds, expected):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("data", "model"))
    image, label = NamedSharding(mesh, P("data", None, "model")), NamedSharding(mesh, P())
    nested = ds.map(lambda sample: {"inputs": sample})
    (batch,) = take(vg.batches(nested, B, sharding={"inputs": {"image": image, "label": label}}), 1)
    assert_same([batch["inputs"] | {"valid": batch["valid"]}], expected[:1])
    assert (batch["inputs"]["image"].sharding, batch["inputs"]["label"].sharding) == (image, label)
    assert batch["inputs"]["index"].sharding == batch["valid"].sharding == NamedSharding(mesh, P("data"))
    with pytest.raises(ValueError, match=r"names \['img'\].*'image'"):
        take(vg.batches(ds, B, sharding={"img": image}), 1)
    with pytest.raises(ValueError, match="This is 'image'"):
        take(vg.batches(ds, B, sharding=NamedSharding(mesh, P("data", None, None, "model"))), 1)


def test_a_single_device_and_an_explicit_mesh(ds, expected):
    for sharding in (
        jax.sharding.SingleDeviceSharding(jax.devices()[1]),
        NamedSharding(jax.make_mesh((4,), "x"), P("x")),
    ):
        assert_same(take(vg.batches(ds, B, sharding=sharding), 1), expected[:1])


def test_an_indivisible_batch_size_is_explained(ds):
    with pytest.raises(ValueError, match=r"10 is not divisible by the 4 hosts\. Use 8 or 12"):
        vg.batches(ds, 10, shard=(0, 4))
    with pytest.raises(ValueError, match="2 is not divisible by the 4 devices"):
        vg.batches(ds, 2, sharding=NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data")))


@pytest.mark.parametrize(
    ("element", "remedy"),
    [
        (lambda i: {"name": "text"}, "'name' is a str.*Select"),
        (lambda i: {"x": np.zeros(i + 1)}, r"'x' is float32 \(1,\) in one sample and float32 \(2,\)"),
        (lambda i: {"x": 0.5 if i else 0}, "'x' is int32.*float32"),
        (lambda i: {"x": 2**40}, "32 bits"),
        (lambda i: {str(i): 0}, "different fields"),
        (lambda i: {"valid": [1, 2]}, "Rename"),
        (lambda i: vg.View(boxes=vg.Boxes([])), "Render"),
        (lambda i: None, "filter"),
        (lambda i: next(iter(())), "StopIteration"),
    ],
)
def test_what_cannot_be_batched_is_explained(element, remedy):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=remedy):
        take(vg.batches(grain.MapDataset.range(4).map(element), 2))


@pytest.fixture
def damaged(pictures, tmp_path):
    """Record 9 is truncated."""
    root = shutil.copytree(pictures, tmp_path / "damaged")
    (root / "bee/04.jpeg").write_bytes((pictures / "bee/04.jpeg").read_bytes()[:2000])
    return root


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_bad_record_stops_the_step_and_nothing_is_skipped(pictures, damaged, workers):
    iterator = iter(vg.batches(vg.recipes.classification(vg.open(damaged), size=16, train=False), B, workers=workers))
    next(iterator)
    with pytest.raises(vg.DataError, match=r"bee/04\.jpeg.*truncated"):
        next(iterator)
    shutil.copy(pictures / "bee/04.jpeg", damaged / "bee")
    assert take(iterator, 1)[0]["index"].tolist() == list(range(8, 16))


@pytest.mark.slow
def test_replacing_a_bad_record_is_the_same_on_any_topology(damaged, expected, caplog):
    ds = vg.recipes.classification(vg.open(damaged), size=24, seed=3)
    whole = take(vg.batches(ds, B, on_error="replace"), 7)
    assert caplog.text.count("bee/04.jpeg") == 1
    halves = [take(vg.batches(ds, B, on_error="replace", shard=(i, 2), workers=i), 7) for i in range(2)]
    assert_same(joined(halves), whole)
    for batch, clean in zip(whole, expected, strict=True):
        assert 9 not in batch["index"]
        assert batch["valid"].all()
        np.testing.assert_array_equal(batch["image"][clean["index"] != 9], clean["image"][clean["index"] != 9])


def test_evaluation_marks_a_bad_record_invalid(damaged):
    ds = vg.recipes.classification(vg.open(damaged), size=16, train=False)
    assert take(vg.batches(ds, B, on_error="replace"))[1]["valid"].tolist() == [True, False, *[True] * 6]


def test_replacement_gives_up_on_a_broken_dataset():
    ds = vg.recipes.classification([vg.View(image=vg.Image(b"words"))])
    with pytest.raises(vg.DataError, match="in a row"):
        take(vg.batches(ds, 2, on_error="replace"), 1)


def test_bad_records_are_counted_and_stop_at_the_limit(caplog):
    def read(i):
        if i % 10 == 0:
            raise vg.DataError(f"file {i}", "it is bad", "Replace it.")
        return i

    ds = vg.stream(range(40), [read])
    iterator = iter(vg.batches(ds, 40, on_error="replace", max_bad_records=4))
    assert all((next(iterator)["data"] % 10).all() for _ in range(3))
    assert iterator.stats()["bad_records"] == len(caplog.records) == 4
    with pytest.raises(vg.DataError, match=r"over 3 records.*max_bad_records"):
        take(vg.batches(ds, 40, on_error="replace", max_bad_records=3), 1)


class Flaky:
    """Twelve arrays. Reading record 5 fails as often as `failures` says."""

    def __init__(self, failures):
        self.failures = failures

    def __len__(self):
        return 12

    def __getitem__(self, index):
        if index == 5 and self.failures:
            self.failures -= 1
            raise OSError(errno.EIO, "Input/output error")
        return {"x": np.full(2, index)}


class FlakySource(Flaky, vg.grain_sources.Source):
    def read(self, index):
        return vg.View(self[index])


@pytest.mark.parametrize("kind", [Flaky, FlakySource], ids=["row by row", "batched"])
def test_a_passing_io_error_is_retried_then_raised_and_never_replaced(kind, monkeypatch):
    monkeypatch.setattr(retries, "_WAITS", (0, 0, 0))
    records = kind(failures=1 + 4 + 2)  # The rows are tried together, and then each by itself.
    iterator = iter(vg.batches(vg.stream(records, [], train=False), 6, threads=0, on_error="replace"))
    with pytest.raises(OSError, match=r"(?s)Input/output.*tried 4 times"):
        next(iterator)
    assert records.failures == 2
    batch = next(iterator)
    assert (batch["x"][:, 0].tolist(), batch["valid"].all()) == ([0, 1, 2, 3, 4, 5], True)
    assert (iterator.stats()["io_retries"], iterator.stats()["bad_records"]) == (2, 0)


def test_the_iterator_tells_waiting_from_training(monkeypatch):
    clock = [0.0]

    def spend(seconds):
        clock[0] += seconds
        return 0

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    iterator = iter(vg.batches(vg.stream(range(9), [lambda i: spend(0.25)]), 8, shard=(0, 2), threads=0))
    assert not any(iterator.stats().values())
    for _ in range(6):
        next(iterator)
        spend(3)
    assert json.loads(json.dumps(iterator.stats())) == {
        "batches": 6,
        "samples_per_second": 8 / (1 + 3),
        "first_batch_seconds": 1,
        "waiting_seconds": 5,
        "waiting_share": 1 / (1 + 3),
        "bad_records": 0,
        "io_retries": 0,
        "worker_restarts": 0,
        "incomplete_rows": 0,
    }


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_script_needs_no_main_guard_and_exits_quietly_mid_stream(pictures, tmp_path, workers):
    script = tmp_path / "train.py"
    script.write_text(f"""
import jax, viewgrain as vg
ds = vg.recipes.classification(vg.open({str(pictures)!r}), size=400).map(lambda sample: sample)
sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0])
iterator = iter(vg.batches(ds, 4, workers={workers}, sharding=sharding))
print(next(iterator)["image"].shape)
""")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout, complaints(result)) == (0, "(4, 400, 400, 3)\n", [])
