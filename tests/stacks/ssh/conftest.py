"""Static hosts, for a muster that has no Pulumi."""

import pytest

from tests.support.own_hosts import OwnHosts


@pytest.fixture
def own(lab, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    hosts = OwnHosts(lab)
    # With this cache and channel, a muster that wanted Pulumi could neither find nor fetch it.
    lab.env |= {"XDG_CACHE_HOME": str(lab.root / "cache"), "MUSTER_CONDA_CHANNEL": (lab.root / "nothing").as_uri()}
    return hosts
