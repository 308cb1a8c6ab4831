import pytest

from muster.schemas import validation


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    """So that no test depends on what an earlier one validated."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    validation._passed.cache_clear()
