"""Local nodes, wherever this machine keeps its bash."""

import shutil
import subprocess

import pytest

from muster import MusterError
from muster.stacks.local import sandbox, sshd
from tests.support.mirror import CACHE


def test_nodes_take_logins_when_the_first_bash_on_the_path_is_a_shim_of_the_users(lab):
    shim = lab.write("shims/bash", f'#!/bin/sh\nexec {shutil.which("bash")} "$@"\n', mode=0o755)
    lab.spec(run="bash -c 'echo ran'", envs={"MUSTER_SSH_TIMEOUT": "1m"})
    assert lab.apply(env={"PATH": f"{shim.parent}:{lab.env['PATH']}"}).by_rank() == {0: ["ran"]}


@pytest.mark.parametrize("is_linked", [False, True], ids=["only on the user's PATH", "linked from the system's"])
def test_a_node_sees_a_bash_that_lies_outside_the_systems_folders(tmp_path, monkeypatch, is_linked):
    bash, system, root = tmp_path / "opt/bin/bash", tmp_path / "system", tmp_path / "root"
    for folder in (bash.parent, system):
        folder.mkdir(parents=True)
    shutil.copy(shutil.which("bash"), bash)
    if is_linked:
        (system / "bash").symlink_to(bash)
    monkeypatch.setattr(sandbox, "SYSTEM_PATH", str(system))
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    monkeypatch.setenv("PATH", f"{bash.parent}:/usr/bin:/bin")
    sshd.lay_out(root, root.parents[-1], "no key")
    login = f"IFS=: read -r _ _ _ _ _ _ shell </etc/passwd; \"$shell\" -c 'echo $BASH'; ls {sandbox.CONFIG}/bin"
    shell, *programs = subprocess.check_output(
        [*sandbox.command(root, "n", [], {}), "sh", "-c", login], text=True
    ).split()
    assert shell == str(bash) and ("bash" in programs) != is_linked


def test_a_machine_without_bash_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "SYSTEM_PATH", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(MusterError, match="No bash"):
        sandbox.find_bash()
