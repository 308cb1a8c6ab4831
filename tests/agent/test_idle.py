"""The idle timer of one node, whose power switch makes a file."""

import os
import subprocess
import time
from dataclasses import replace

import pytest

from muster.engine.agent import idle, idleness
from muster.schemas.diagnostics import MusterError
from tests.support.agent import BASH
from tests.support.lab import eventually

ALONE = idle.Settings(limit=3600, patience=3600, waits_for="jobs", power_off="touch ~/off", head="", peers=[])


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_autostop_is_refused_where_it_could_not_work(agent):
    agent.variables["PATH"] = str(agent.bin)
    (agent.bin / "bash").symlink_to(BASH)
    with pytest.raises(MusterError, match="needs sudo"):
        agent.node.call(idle.set_autostop, replace(ALONE, power_off="sudo -n poweroff"))
    with pytest.raises(MusterError, match="needs an ssh client"):
        agent.node.call(idle.set_autostop, replace(ALONE, peers=["other"]))
    assert not (agent.folder / "idle").exists()


def test_a_hold_and_a_steps_end_are_work_and_a_lower_limit_counts_at_once(agent):
    agent.node.call(idle.hold, 600)
    age(agent.folder / "active", 900)
    assert agent.node.call(idleness.seconds, "none") == 0

    agent.node.call(idle.hold, 0)
    agent.node.call(idle.set_autostop, ALONE)
    (agent.folder / "steps/run-1").mkdir(parents=True)
    age(agent.folder / "steps/run-1", 1000)
    age(agent.folder / "active", 3000)
    assert 1000 <= agent.node.call(idleness.seconds, "jobs") < 3000 <= agent.node.call(idleness.seconds, "none")
    assert not (agent.home / "off").exists()
    agent.node.call(idle.set_autostop, replace(ALONE, limit=1000))
    eventually((agent.home / "off").exists, seconds=50)  # which is less than the pause that it was in


def test_a_node_without_a_timer_or_with_work_does_not_switch_off_for_a_peer(agent):
    agent.node.call(idle.set_autostop, ALONE)
    agent.node.call(idle.hold, 600)
    agent.node.call(idle.switch_off)
    agent.node.call(idle.hold, 0)
    agent.node.call(idle.set_autostop, None)
    agent.node.call(idle.switch_off)
    assert not (agent.home / "off").exists() and not agent.node.call(idle.answer, "jobs").has_timer


def test_a_node_whose_head_is_gone_decides_by_itself(agent):
    (agent.folder / "peer_key").write_text("key")
    agent.stand_in(ssh='echo >>~/asked; echo "Connection timed out" >&2; exit 255')
    agent.node.call(idle.set_autostop, replace(ALONE, limit=0, patience=1, head="head", peers=["head"]))
    eventually((agent.home / "off").exists)
    # As the head and as a peer, before and after the patience, and to switch it off.
    assert len((agent.home / "asked").read_text()) >= 5


def test_a_boot_resumes_the_timer_but_not_on_a_machine_made_from_its_disk(agent):
    agent.node.call(idle.set_autostop, ALONE)
    config, claim = agent.folder / "idle/config", agent.folder / "idle/claim"
    booting = {"args": ["sh", agent.folder / "idle/boot.sh"], "env": agent.variables | {"MUSTER_BOOT_ID": "next"}}
    age(agent.folder / "active", 3000)
    with subprocess.Popen(**booting) as timer:
        eventually(lambda: str(claim.readlink()) == f"{timer.pid} next")
        timer.kill()
    assert agent.node.call(idleness.seconds, "jobs") < 3000

    claim.unlink()
    (agent.folder / "idle/machine").write_text("another")
    assert subprocess.run(**booting, timeout=120).returncode == 0
    assert config.exists() and not claim.is_symlink()
