"""The download of Pulumi, OpenSSH and bubblewrap."""

import subprocess
import sys

from tests.support.lab import hold_file_lock


def test_a_muster_that_waits_for_anothers_download_of_the_tools_says_so(lab):
    tools = lab.root / "cache/muster/tools"
    tools.mkdir(parents=True)
    command = [sys.executable, "-c", "from muster.stacks import toolchain; toolchain.require('pulumi')"]
    with hold_file_lock(tools.with_suffix(".lock")):
        env = lab.env | {"XDG_CACHE_HOME": str(lab.root / "cache"), "PATH": ""}
        waiting = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        assert waiting.stderr.readline().startswith(b"Waiting for another muster")
        (tools / ".complete").touch()
    assert lab.finish(waiting).all == ""
