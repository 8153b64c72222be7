"""Servers that ask for fewer requests, and whether a dataset is remote at all."""

import itertools
import os
import threading

import grain
import pytest

import viewgrain as vg
from examples import PNGS, class_folders, write_tar
from servers import opened
from support import assert_same, samples, take
from viewgrain.conversion import engines
from viewgrain.grain_sources.files import overlap, retries, throttle
from viewgrain.grain_sources.files.retries import _WAITS as REAL_WAITS
from viewgrain.grain_sources.files.session import Session
from viewgrain.pipeline.loading import loader, parallel
from viewgrain.pipeline.order import stream

pytestmark = pytest.mark.usefixtures("offline", "cache")
FILES, EXPECTED = class_folders()


@pytest.fixture(autouse=True)
def _a_tar_and_new_gates(root):
    write_tar(root / "data.tar", FILES)
    throttle.gate.cache_clear()
    yield
    throttle.gate.cache_clear()


@pytest.fixture
def slept(cache, monkeypatch):
    """The seconds that the real policy would have slept."""
    monkeypatch.setattr(retries, "_WAITS", REAL_WAITS)
    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": (slept := []).append}))
    return slept


@pytest.mark.parametrize(("scheme", "status"), [("http", 429), ("gs", 429), ("s3", 503)])
def test_minutes_of_throttling_do_not_end_a_job(web, slept, caplog, scheme, status):
    source = opened(web, scheme, "data.tar")
    web.fault = lambda path: status if sum(slept) < 400 else None
    assert_same(samples(source), EXPECTED)
    assert len(slept) < 36
    assert caplog.text.count("asks for fewer requests") == 1
    web.fault = lambda path: status
    with pytest.raises(OSError, match=rf"37 requests failed \(HTTP {status}"):
        samples(source)


def test_a_request_waits_for_as_long_as_others_are_served(web, monkeypatch):
    source, refusals = opened(web, "s3", "data.tar"), itertools.count()
    read = lambda index: source[index]["image"].stored.data()  # noqa: E731

    def read_another(seconds):
        web.fault = lambda path: None
        read(1)
        web.fault = lambda path: 503 if next(refusals) < 100 else None

    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": read_another}))
    web.fault = lambda path: 503
    assert read(0) == FILES[min(FILES)]


def test_a_ratelimit_header_holds_back_every_request(web, monkeypatch):
    source, during = opened(web, "http", "data.tar"), []
    other = threading.Thread(target=lambda: source[1]["image"].stored.data())

    def sleep(seconds):
        web.asked.clear()
        other.start()
        other.join(0.2)
        during.append((int(seconds), other.is_alive(), web.asked.total()))

    monkeypatch.setattr(retries, "time", type("Clock", (), {"sleep": sleep}))
    faults = iter([(429, {"RateLimit": '"api";r=9;t=200, "resolvers";r=0;t=55'})])
    web.fault = lambda path: next(faults, None)
    assert_same(samples(source), EXPECTED)
    other.join()
    assert during == [(55, True, 0)]


def test_closing_an_iterator_does_not_wait_out_the_throttling(web):
    """Another request is served between any two tries, so they would go on for ever."""
    iterator = iter(vg.batches(vg.recipes.classification(opened(web, "http", "data.tar"), size=8), 2, workers=0))
    gate, refused = throttle.gate(os.getpid(), web.url.removeprefix("http://")), threading.Event()
    earlier = threading.enumerate()

    def refuse(path):
        if any(thread.name == "viewgrain" and thread not in earlier for thread in threading.enumerate()):
            gate.served += 1
            refused.set()
            return 429
        return None

    web.fault = refuse
    iterator.start_prefetch()
    assert refused.wait(30)
    (closing := threading.Thread(target=iterator.close, daemon=True)).start()
    closing.join(30)
    assert not closing.is_alive()


@pytest.mark.parametrize("in_session", [False, True])
def test_an_error_or_ctrl_c_does_not_wait_for_reads_that_were_started_ahead(web, in_session):
    image, refused = opened(web, "http", "data.tar")[0]["image"], threading.Event()
    web.fault = lambda path: refused.set() or (429, {"Retry-After": "300"})

    def leave():
        if in_session:
            with Session(None) as session:
                session.submit(image.stored.data)
                refused.wait()
        else:
            next(overlap.overlapped(lambda call: call(), [refused.wait, image.stored.data]))

    (leaving := threading.Thread(target=leave, daemon=True)).start()
    leaving.join(30)
    assert not leaving.is_alive()


@pytest.mark.slow
def test_a_large_batch_is_fetched_in_parts_and_an_outage_ends_it(web, root, monkeypatch):
    write_tar(root / "many.tar", {f"{number % 2}/{number}.png": PNGS[0] for number in range(400)})
    ds = vg.recipes.classification(opened(web, "http", "many.tar"), size=8)
    iterator, read, held = iter(vg.batches(ds, 400, workers=0, threads=1)), stream.read_some, []
    monkeypatch.setattr(stream, "read_some", lambda *given: held.append(len(rows := read(*given))) or rows)
    assert len(next(iterator)["image"]) == 400
    iterator.close()
    assert max(held) <= 64
    assert sum(held[:7]) == 400
    asked = []
    web.fault = lambda path: asked.append(path) or 500
    with pytest.raises(OSError, match="7 requests failed"):
        next(iter(vg.batches(ds, 400, workers=0, threads=1)))
    assert len(asked) <= 7 * 64


class Crowd:
    """Counts the requests that a server holds at once."""

    def __init__(self, web):
        self.now, self.sizes, self._lock, web.delay = 0, [], threading.Lock(), self._hold

    def _hold(self):
        with self._lock:
            self.now += 1
            self.sizes.append(self.now)
        threading.Event().wait(0.01)
        with self._lock:
            self.now -= 1


@pytest.mark.slow
def test_the_requests_in_flight_fall_to_what_a_server_takes(web):
    ds, crowd = vg.recipes.classification(opened(web, "s3", "data.tar"), size=8), Crowd(web)
    web.fault = lambda path: 503 if crowd.now >= 4 else None
    take(vg.batches(ds, 64, workers=0), 3)
    assert max(crowd.sizes[-50:]) <= 12


@pytest.mark.slow
def test_workers_share_the_hosts_limit(web, monkeypatch):
    """As one of 128 processes on a host, each with two workers, this has 4 of its 512 requests."""
    batches = vg.batches(vg.recipes.classification(opened(web, "http", "data.tar"), size=8), 32, workers=2)
    batches._sharers, iterator = lambda: 128, iter(batches)
    monkeypatch.setattr(parallel.machine, "usable_memory", lambda: 2**44)
    crowd = Crowd(web)
    take(iterator, 3)
    iterator.close()
    assert 2 <= max(crowd.sizes) <= 4 + 1  # This process reads a few samples too, one by one.


@pytest.mark.slow
def test_a_conversions_workers_share_the_hosts_limit(web, tmp_path, monkeypatch):
    """Each of two workers is told that there are 512."""
    source, start, crowds = opened(web, "http", "data.tar"), engines.Worker, []

    def worker(serve, workers):
        crowds.append(Crowd(web))
        return start(serve, 256 * workers)

    monkeypatch.setattr(engines, "Worker", worker)
    assert_same(samples(vg.convert(source, tmp_path / "out", workers=2, shard_size=6)), EXPECTED)
    assert max(crowds[-1].sizes) <= 2


class Own:
    def __init__(self, source):
        self.source = source

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return {"bytes": len(self.source[index]["image"].stored.data())}


def test_being_remote_is_a_fact_of_each_dataset(web, root):
    remote, local = opened(web, "http", "data.tar"), vg.open(root / "data.tar")
    assert (remote.catalog.is_remote, local.catalog.is_remote) == (True, False)
    assert vg.grain_sources.Catalog.concat([local.catalog, remote.catalog]).is_remote
    for source, is_remote in [(remote, True), (local, False)]:
        for ds in (vg.stream(Own(source), []), grain.MapDataset.source(Own(source))):
            assert loader._is_remote(ds) == is_remote
    assert vg.batches(vg.stream(Own(remote), []), 2)._loader.reads_remotely(0)
