"""The Pulumi CLI panics, through no fault of the cloud or the spec."""

import subprocess
import sys

import pytest

PANICS_ONCE = """\
#!/bin/sh
if echo " $* " | grep -q " up " && mkdir {mark} 2>/dev/null; then
    echo 'panic: runtime error: invalid memory address or nil pointer dereference' >&2
    exit 2
fi
exec {pulumi} "$@"
"""


@pytest.mark.slow
def test_a_run_that_panics_is_tried_again(lab):
    find = "from muster.stacks import toolchain; print(toolchain.require('pulumi'))"
    pulumi = subprocess.check_output([sys.executable, "-c", find], env=lab.env, text=True).strip()
    shim = lab.write("bin/pulumi", PANICS_ONCE.format(mark=lab.root / "panicked", pulumi=pulumi), mode=0o755)
    lab.spec(run="echo up")
    applied = lab.apply(env={"PATH": f"{shim.parent}:{lab.env['PATH']}"})
    assert "Pulumi crashed: trying again" in applied.err
    assert (applied.by_rank(), len(lab.node_folders())) == ({0: ["up"]}, 1)
