"""Lets a test call the agent with no node."""

import subprocess
from pathlib import Path

import pytest

from tests.support.mirror import CHECKOUT


@pytest.fixture
def call(tmp_path):
    """Calls one of the agent's functions, with `tmp_path` as the node's folder. Gives its status and its errors."""
    (tmp_path / "agent.sh").write_bytes(
        b'%s\nnode=$PWD\n"$@"' % b"".join(map(Path.read_bytes, CHECKOUT.glob("engine/agent/old_*.sh")))
    )

    def call(*words, stdin=b""):
        done = subprocess.run(["bash", "agent.sh", *words], input=stdin, cwd=tmp_path, capture_output=True, check=False)
        return done.returncode, done.stderr.decode().strip()

    return call
