"""The fixtures `aws`, `gcp` and `own`. An emulator is slow to import, so only a test that uses it does."""

import contextlib
import fnmatch
import json
import re

import pytest

from tests.support.mirror import CHECKOUT
from tests.support.own_hosts import OwnHosts


def documented_actions():
    policy = json.loads(re.search(r"```json\n(.*?)```", (CHECKOUT / "docs/guides/aws.md").read_text(), re.DOTALL)[1])
    return [action for statement in policy["Statement"] for action in statement["Action"]]


@pytest.fixture
def aws(lab, monkeypatch):
    """An empty account. Afterwards, every call must have been on loopback, well formed and in the documented policy."""
    from tests.support.aws.emulator import Emulator

    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    with contextlib.closing(Emulator(lab.root)) as emulator:
        lab.env |= emulator.environment(lab.env["PATH"])

        def spec(resources=(), network=(), **keys):
            wanted = {"cloud": "aws", "region": "us-east-1", **dict(resources)}
            lab.spec(resources=wanted, network={"ssh_proxy_command": emulator.proxy_command, **dict(network)}, **keys)

        emulator.spec = spec
        yield emulator
    assert emulator.mistakes == []
    used = {f"{c.service}:{c.action}" for c in emulator.calls if c.is_ours and c.service not in ("s3", "sts")}
    allowed = documented_actions()
    assert [action for action in sorted(used) if not any(fnmatch.fnmatchcase(action, a) for a in allowed)] == []


@pytest.fixture
def gcp(lab, monkeypatch):
    """An empty project. Afterwards, every call must have been on loopback, and true to Google's documents."""
    from tests.support.gcp.emulator import Emulator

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


@pytest.fixture
def own(lab, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    hosts = OwnHosts(lab)
    # With this cache and channel, a muster that wanted Pulumi could neither find nor fetch it.
    lab.env |= {"XDG_CACHE_HOME": str(lab.root / "cache"), "MUSTER_CONDA_CHANNEL": (lab.root / "nothing").as_uri()}
    return hosts
