import pytest

import servers
from viewgrain.grain_sources.files import retries


@pytest.fixture(scope="module")
def offline():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in servers.OFFLINE.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIEWGRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(retries, "_WAITS", (0.001,) * 6)
    return tmp_path / "cache"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "served").mkdir()
    return tmp_path / "served"


@pytest.fixture
def web(root):
    with servers.serving(root) as server:
        yield server


@pytest.fixture(scope="module")
def s3_server(offline):
    with servers.moto() as started:
        yield started
