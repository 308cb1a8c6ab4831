"""An emulated AWS account."""

import contextlib
import fnmatch
import json
import re

import pytest

from tests.support.aws.emulator import OUR_KEY, Emulator
from tests.support.mirror import CHECKOUT


def documented_actions():
    policy = json.loads(re.search(r"```json\n(.*?)```", (CHECKOUT / "docs/guides/aws.md").read_text(), re.DOTALL)[1])
    return [action for statement in policy["Statement"] for action in statement["Action"]]


@pytest.fixture
def aws(lab, monkeypatch):
    """An empty account. Afterwards, every call must have been on loopback, well formed and in the documented policy."""
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    with contextlib.closing(Emulator(lab.root)) as emulator:
        lab.env |= emulator.environment(lab.env["PATH"])

        def spec(resources=(), network=(), **keys):
            wanted = {"cloud": "aws", "region": "us-east-1", **dict(resources)}
            lab.spec(resources=wanted, network={"ssh_proxy_command": emulator.proxy_command, **dict(network)}, **keys)

        emulator.spec = spec
        yield emulator
    assert emulator.mistakes == []
    used = {f"{c.service}:{c.action}" for c in emulator.calls if c.key == OUR_KEY and c.service not in ("s3", "sts")}
    allowed = documented_actions()
    assert [action for action in sorted(used) if not any(fnmatch.fnmatchcase(action, a) for a in allowed)] == []
