import pytest

from shmring.data._storage import retrying


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """The folder in which this test's indexes are cached."""
    home = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(home))
    return home / "shmring" / "index-1"


@pytest.fixture
def short_pauses(monkeypatch):
    monkeypatch.setattr(retrying, "_PAUSES", [0] * len(retrying._PAUSES))


@pytest.fixture
def pauses(monkeypatch):
    """The seconds that requests would have waited before their next try. They do not."""
    seconds = []
    monkeypatch.setattr(retrying, "_pause", seconds.append)
    return seconds
