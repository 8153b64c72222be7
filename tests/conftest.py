import os

import pytest

import servers
from viewgrain.grain_sources.layouts import registry

# Before JAX starts. Worker processes and subprocesses inherit these.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
os.environ.update(servers.OFFLINE)  # No test may ask a cloud for credentials.

from support import write_class_folders
from viewgrain.conversion.samples.poses import write_poses
from viewgrain.conversion.samples.scenes import write_scenes


@pytest.fixture(scope="session", autouse=True)
def _private_index_cache(tmp_path_factory):
    os.environ["VIEWGRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _no_layout_outlives_its_test(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})


@pytest.fixture(autouse=True)
def _load_starts_no_workers(monkeypatch):
    """Other tests take cores away, which the gauge cannot tell from a queue for the GIL."""
    monkeypatch.setattr("viewgrain.pipeline.loading.gauge._SPELLS", float("inf"))


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Three class folders with 23 pictures. Tests must not change it."""
    return write_class_folders(tmp_path_factory.mktemp("data") / "pictures")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Three generated objects with 12 views each, as ShapeNet renders. Tests must not change it."""
    folder = tmp_path_factory.mktemp("data") / "scenes"
    write_scenes(folder, objects=3, views=12, size=96)
    return folder


@pytest.fixture(scope="session")
def poses(tmp_path_factory):
    """A generated BOP dataset: objects 1, 2 and 5 in `train` (6 frames) and `test` (3). Tests must not change it."""
    folder = tmp_path_factory.mktemp("data") / "poses"
    write_poses(folder, frames=6)
    write_poses(folder, frames=3, split="test", seed=1)
    return folder


@pytest.fixture
def large_host(monkeypatch):
    """Five cores, with memory for two workers."""
    monkeypatch.setattr("viewgrain.processes.machine.usable_cores", lambda: 5)
    monkeypatch.setattr("viewgrain.processes.machine.usable_memory", lambda: 5 * 2**30)
