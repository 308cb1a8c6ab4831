"""The trial of whether nodes can be confined."""

import os

from muster.stacks import toolchain
from muster.stacks.local import sandbox


def test_a_ctrl_c_does_not_reach_the_trial(tmp_path, monkeypatch):
    bwrap = tmp_path / "bwrap"
    bwrap.write_text(f"#!/bin/sh\ncut -d ' ' -f 5 /proc/$$/stat > {tmp_path}/group\n")
    bwrap.chmod(0o700)
    monkeypatch.setattr(toolchain, "find", lambda name: bwrap)
    assert sandbox.works()
    assert int((tmp_path / "group").read_text()) != os.getpgrp()
