"""A repeated `vg.precompute` gives what a fresh one would, or is refused. Bad records never end one that skips."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import servers
import viewgrain as vg
from support import FORMATS, encode, read_files, texture, write_files
from viewgrain import transforms as T

WEIGHTS = np.linspace(0.5, 1, 96, dtype=np.float32).reshape(3, 32)


class Killed(BaseException):
    pass


def encoder(factor=1.0, stop_at=None, calls=None):
    def function(batch):
        if batch["index"][0] == stop_at:
            raise Killed
        if calls is not None:
            calls.append(int(batch["index"][0]))
        return batch["image"].mean((1, 2), dtype=np.float32) @ WEIGHTS * np.float32(factor)

    return function


def run(source, function, destination, **options):
    ds = vg.recipes.classification(source, 8, train=False)
    return vg.precompute(ds, function, destination, 4, **{"progress": False, "shard_size": 8, "workers": 0} | options)


def kill(source, factor, destination, at=40, **options):
    with pytest.raises(Killed):
        run(source, encoder(factor, at), destination, **options)


def latents(source):
    return np.array([record["latent"] for record in source])


@pytest.fixture
def records():
    return [vg.View(image=vg.Image(encode(texture(12, 16, n))), txt=f"photo {n}", label=n % 3) for n in range(64)]


@pytest.fixture(params=["disk", "bucket"])
def place(request, tmp_path, monkeypatch):
    """A destination whose files lie in `tmp_path / "out"`, and its options."""
    if request.param == "disk":
        yield {"destination": tmp_path / "out"}
        return
    for name, value in servers.OFFLINE.items():
        monkeypatch.setenv(name, value)
    with servers.serving(tmp_path) as web:
        yield {"destination": "s3://bucket/out", "storage_options": servers.s3_options(web.url)}


def assert_as_fresh(source, function, tmp_path, **options):
    run(source, function, tmp_path / "fresh", overwrite=True, **options)
    assert read_files(tmp_path / "out") == read_files(tmp_path / "fresh")


def test_overwrite_keeps_nothing_even_if_no_probe_tells(records, place, tmp_path):
    def later(batch):
        return encoder()(batch) + (batch["index"] == 13)[:, None].astype(np.float32)

    kill(records, 1, **place)
    run(records, later, overwrite=True, **place)
    assert_as_fresh(records, later, tmp_path)
    run(records, encoder(), overwrite=True, **place)
    assert_as_fresh(records, encoder(), tmp_path)


def test_a_killed_overwrite_has_discarded_the_run_before_it(records, place, tmp_path):
    kill(records, 1, **place)
    with pytest.raises(vg.DataError, match="other results for 'latent'"):
        run(records, encoder(1.001), **place)
    kill(records, 1.001, at=16, overwrite=True, **place)
    run(records, encoder(1.001, calls=(calls := [])), **place)
    assert calls == [0, 28, 60, *range(16, 64, 4)]
    assert_as_fresh(records, encoder(1.001), tmp_path)


@pytest.mark.parametrize("field", ["image", "txt", "label"])
def test_one_changed_record_is_noticed(records, place, tmp_path, field):
    options = {"keep": "txt"}
    kill(records, 1, **options, **place)
    changed = list(records)
    changed[13] = records[13].replace({field: records[14][field]})
    run(changed, encoder(calls=(calls := [])), **options, **place)
    assert calls == [0, 28, 60, 8, 12, *range(40, 64, 4)]
    assert_as_fresh(changed, encoder(), tmp_path, **options)
    assert len(run(changed, encoder(), **options, **place)) == 64
    with pytest.raises(vg.DataError, match=r"the records.*overwrite=True"):
        run(records, encoder(), **options, **place)


def test_a_finished_dataset_with_other_classes_or_splits_is_not_returned(pictures, tmp_path):
    source = vg.open(pictures)
    run(source, encoder(), tmp_path)
    for changes in ({"class_names": ("a", "b", "c")}, {"splits": {"train": [range(20)], "val": [range(20, 23)]}}):
        with pytest.raises(vg.DataError, match="classes, splits or groups"):
            run(source.amended(**changes), encoder(), tmp_path)
    with pytest.raises(vg.DataError, match="keep"):
        run(source, encoder(), tmp_path, keep="image")


def test_labels_that_a_function_gave_do_not_pass_for_the_sources(records, tmp_path):
    run(records, lambda batch: {"latent": encoder()(batch), "label": batch["label"] + 1}, tmp_path)
    with pytest.raises(vg.DataError, match="results' names"):
        run(records, encoder(), tmp_path)


@pytest.mark.parametrize("field", ["image", "txt", "label"])
def test_without_a_hash_of_its_input_a_dataset_is_compared_by_all_that_it_kept(records, tmp_path, field):
    records, options = broken(records, [5]), {"keep": ["image", "txt"], "on_error": "skip"}
    run(records, encoder(), tmp_path, **options)
    listed = json.loads((tmp_path / "manifest.json").read_text())
    listed["about"]["made_by"] = {"settings": "0123456789abcdef", "values": {}}
    (tmp_path / "manifest.json").write_text(json.dumps(listed))
    assert len(run(records, encoder(), tmp_path, **options)) == 63
    records[13] = records[13].replace({field: records[14][field]})
    with pytest.raises(vg.DataError, match=f"its '{field}' differs for 13"):
        run(records, encoder(), tmp_path, **options)


def test_a_function_that_draws_fresh_noise_resumes_and_another_does_not(records, tmp_path):
    rng = np.random.default_rng(0)

    def sampling(factor=1, stop_at=None):
        return lambda batch: encoder(factor, stop_at)(batch) + rng.standard_normal((4, 32), np.float32)

    with pytest.raises(Killed):
        run(records, sampling(stop_at=40), tmp_path)
    for _ in ("unfinished", "finished"):
        with pytest.raises(vg.DataError, match="'latent'"):
            run(records, sampling(1.015), tmp_path)
        assert len(run(records, sampling(), tmp_path)) == 64


def test_the_first_host_publishes_nothing_stale_of_a_host_that_has_not_restarted(records, tmp_path):
    out = tmp_path / "out"
    kill(records, 1, out, at=56)
    shutil.copy(out / ".unfinished/shard-00006.json", out / ".unfinished/shard-00007.json")  # All have receipts.
    records[41] = records[42]
    assert len(run(records, encoder(), out, shard=(0, 2))) == 64
    assert_as_fresh(records, encoder(), tmp_path)
    with pytest.raises(vg.DataError, match="another 'latent'"):
        run(records, encoder(1.001), out, shard=(1, 2))


def test_hosts_with_different_functions_are_not_blended(records, tmp_path):
    kill(records, 1.001, tmp_path, at=56, shard=(1, 2))
    with pytest.raises(vg.DataError, match="other results"):
        run(records, encoder(), tmp_path, shard=(0, 2))


def broken(records, numbers):
    return [each.replace(image=vg.Image(b"\xff\xd8")) if n in numbers else each for n, each in enumerate(records)]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("bad", [range(8, 24), range(60), [0, 1, 2, 3, 28, 29, 30, 31, 60, 61, 62, 63]])
def test_any_records_may_be_skipped(records, tmp_path, format, bad):
    expected = latents(run([each for n, each in enumerate(records) if n not in bad], encoder(), tmp_path / "good"))
    for _ in ("writing", "opening"):
        stored = run(broken(records, bad), encoder(), tmp_path / "out", format=format, on_error="skip")
        np.testing.assert_allclose(latents(stored), expected, 1e-6)
        assert [stored.name(n) for n in range(len(stored))] == [str(n) for n in range(64) if n not in bad]
    with pytest.raises(vg.DataError, match="another 'latent'"):
        run(broken(records, bad), encoder(1.001), tmp_path / "out", format=format, on_error="skip")


def test_thousands_may_be_skipped_but_not_all(tmp_path):
    def refusing(below):
        def step(sample):
            if sample["index"] < below:
                raise vg.DataError(f"record {sample['index']}", "it is bad", "Repair it.")
            return sample

        return vg.stream([{"x": n} for n in range(1300)], [step], train=False)

    options = {"on_error": "skip", "progress": False, "workers": 0}
    stored = vg.precompute(refusing(1200), lambda batch: batch["x"], tmp_path / "out", 128, **options)
    assert latents(stored).tolist() == list(range(1200, 1300))
    with pytest.raises(vg.DataError, match="it is bad"):
        vg.precompute(refusing(1300), lambda batch: batch["x"], tmp_path / "none", 128, **options)


def test_a_record_that_lacks_a_kept_field_is_skipped(records, tmp_path, caplog):
    lacking = [0, 1, 2, 3, 13]
    records = [vg.View(image=each["image"], label=0) if n in lacking else each for n, each in enumerate(records)]
    stored = run(records, encoder(), tmp_path / "out", keep="txt", on_error="skip")
    assert [each["txt"] for each in stored] == [f"photo {n}" for n in range(64) if n not in lacking]
    assert "record 13" in caplog.text
    with pytest.raises(vg.DataError, match=r"record 0 .*lacks 'txt'"):
        run(records, encoder(), tmp_path / "other", keep="txt")
    with pytest.raises(KeyError, match="no field 'caption'"):
        run(records, encoder(), tmp_path / "other", keep="caption", on_error="skip")


@pytest.mark.parametrize("hosts", [1, 2])
def test_the_mirrored_halves_stay_in_step_if_only_one_of_a_pair_is_bad(tmp_path, hosts):
    pixels = [texture(8, 12, n) for n in range(10)]
    source = vg.open(write_files(tmp_path / "in", {f"{n}.png": encode(p) for n, p in enumerate(pixels)}), xflip=True)

    def step(view):
        if view["index"] in (2, 17):
            raise vg.DataError(f"record {view['index']}", "it is bad", "Repair it.")
        return view

    def write(host):
        ds = vg.stream(source, [step, T.Render()], train=False)
        options = {"on_error": "skip", "progress": False, "workers": 0, "shard_size": 4, "shard": (host, hosts)}
        return len(vg.precompute(ds, lambda batch: batch["image"], tmp_path / "out", 4, **options))

    with ThreadPoolExecutor() as pool:
        assert [*pool.map(write, range(hosts)), write(0)] == [8] * (hosts + 1)
    good = np.delete(pixels, [2, 7], axis=0)
    np.testing.assert_array_equal(latents(vg.open(tmp_path / "out", xflip=True)), [*good, *good[:, :, ::-1]])
