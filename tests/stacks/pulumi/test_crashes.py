"""The Pulumi CLI panics or is killed, through no fault of the cloud or the spec."""

import signal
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
KILLED_AS_IT_MAKES_THE_STACK = """\
#!/bin/sh
if echo " $* " | grep -q " stack init " && mkdir {mark} 2>/dev/null; then
    locks=.muster/clusters/train/pulumi/.pulumi/locks/organization/muster/cluster
    cd {project} && mkdir -p $locks && echo '{{}}' > $locks/killed.json && kill -9 {victims}
fi
exec {pulumi} "$@"
"""


def put_before_pulumi(lab, script, **blanks):
    find = "from muster.stacks import toolchain; print(toolchain.require('pulumi'))"
    pulumi = subprocess.check_output([sys.executable, "-c", find], env=lab.env, text=True).strip()
    shim = lab.write("bin/pulumi", script.format(mark=lab.root / "struck", pulumi=pulumi, **blanks), mode=0o755)
    lab.env["PATH"] = f"{shim.parent}:{lab.env['PATH']}"


@pytest.mark.slow
def test_a_run_that_panics_is_tried_again(lab):
    put_before_pulumi(lab, PANICS_ONCE)
    lab.spec(run="echo up")
    applied = lab.apply()
    assert "Pulumi crashed: trying again" in applied.err
    assert (applied.by_rank(), len(lab.node_folders())) == ({0: ["up"]}, 1)


@pytest.mark.slow
@pytest.mark.parametrize("with_muster", [False, True])
def test_a_lock_without_a_stack_is_cleared(lab, with_muster):
    victims = "$PPID $$" if with_muster else "$$"
    put_before_pulumi(lab, KILLED_AS_IT_MAKES_THE_STACK, project=lab.project, victims=victims)
    lab.spec(run="echo up")
    if with_muster:
        lab.apply(code=-signal.SIGKILL)
    applied = lab.apply()
    assert with_muster or "Pulumi was killed: trying again" in applied.err
    assert (applied.by_rank(), len(lab.node_folders())) == ({0: ["up"]}, 1)
