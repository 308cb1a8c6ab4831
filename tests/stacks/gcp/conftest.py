"""An emulated Google Cloud project."""

import contextlib

import pytest

from tests.support.gcp.emulator import Emulator


@pytest.fixture
def gcp(lab, monkeypatch):
    """An empty project. Afterwards, every call must have been on loopback, and true to Google's documents."""
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    with contextlib.closing(Emulator(lab.root)) as emulator:
        lab.env |= emulator.environment(lab.env["PATH"])

        def spec(resources=(), network=(), **keys):
            wanted = {"cloud": "gcp", "region": "us-central1", **dict(resources)}
            network = {"ssh_proxy_command": emulator.proxy_command, **dict(network)}
            lab.spec(resources=wanted, network=network, **{"ready": [], "envs": {"MUSTER_SSH_TIMEOUT": 120}} | keys)

        emulator.spec = spec
        yield emulator
    assert emulator.mistakes == []
