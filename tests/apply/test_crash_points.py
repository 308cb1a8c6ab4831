"""Particular moments, each held still, that seeded kills reach only by chance."""

import os
import signal
import sys

import psutil
import pytest

from muster.engine.state.blobs import STORE_MARKER
from muster.engine.state.lock import RECORDING
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.stacks.local.node import LocalNode
from tests.support.faults import lost_lock
from tests.support.lab import eventually, hold_file_lock, read_until


def test_an_interrupt_names_what_goes_on_and_the_next_apply_resumes_it(lab):
    waiting = "echo {0} >> ~/count; echo {0} waits; until [[ -e ~/{0} ]]; do sleep 0.0999; done; echo {0} ended"
    lab.spec(setup=waiting.format("setup"), run=waiting.format("run"))
    store = Store(str(lab.project / ".muster"))
    for step, number, advice in (("setup", signal.SIGTERM, "--setup -f"), ("run", signal.SIGINT, "-f")):
        applying = lab.start("apply", "train.yaml", "-y")
        read_until(applying, f"] {step} waits")
        applying.send_signal(number)
        applying.send_signal(number)
        said = lab.finish(applying, code=1).err
        assert "1 machine running" in said and f"`muster logs train {advice}`" in said and "muster cancel" in said
        assert not store.lock("train").holder()
        if step == "setup":
            (lab.home(0) / step).touch()
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    assert read_until(applying, "] run waits").startswith("No changes")
    (lab.home(0) / "run").touch()
    assert lab.finish(applying).by_rank() == {0: ["run ended"]}
    assert (lab.home(0) / "count").read_text() == "setup\nrun\n"


def test_an_interrupt_is_heard_whichever_thread_the_kernel_gives_it_to(lab):
    ticking = "while echo tick; do sleep 0.2; done"
    lab.spec(run=ticking)
    executing = ("exec", "train", "--", "bash", "-c", ticking)
    for words in (("apply", "train.yaml", "-y"), ("logs", "train", "-f"), executing):
        waiting = lab.start(*words)
        while waiting.stdout.readline() not in (b"[rank 0] tick\n", b"tick\n"):
            assert waiting.poll() is None
        worker = min({thread.id for thread in psutil.Process(waiting.pid).threads()} - {waiting.pid})
        os.kill(worker, signal.SIGTERM)  # Linux signals the whole process, and offers it to this thread first
        eventually(lambda waiting=waiting: waiting.poll() is not None)
        assert ("Interrupted" if words == executing else "No longer following") in lab.finish(waiting, code=1).err


@pytest.mark.slow
def test_machines_that_change_between_plan_and_apply_are_planned_again(lab):
    lab.env["https_proxy"] = "http://127.0.0.1:9"  # which Pulumi's talk with its own program must not go through
    lab.spec(setup="echo one")
    lab.apply()
    lab.edit(setup="echo two")
    with Transaction(Store(str(lab.project / ".muster")), "train", RECORDING):
        applying = lab.start("apply", "train.yaml", "-y")
        while not applying.stdout.readline().startswith(b"Plan:"):
            assert applying.poll() is None
        LocalNode(lab.node_folders()[0]).stop()
    result = lab.finish(applying)
    assert "Planning again" in result.err and result.by_rank() == {0: ["two"]}

    LocalNode(lab.node_folders()[0]).delete()  # and with it the last use of that setup's record
    assert "Planning again" not in lab.run("destroy", "train", "-y").err

    remains = lab.write(".muster/clusters/train/keys.json", "as a destroy leaves them that is killed at its very end")
    assert "Already destroyed" in lab.run("destroy", "train", "-y").err and not remains.exists()


@pytest.mark.slow
def test_a_holder_that_has_lost_its_lock_leaves_the_next_ones_machines_alone(lab):
    lab.spec()
    lab.apply()
    lab.edit(num_nodes=2)
    store = Store(str(lab.project / ".muster"))
    applying = lab.start("apply", "train.yaml", "-y")
    eventually(lambda: store.require("train").in_progress)
    with hold_file_lock(lab.project / ".muster" / STORE_MARKER):  # or it might be stopped in mid-write
        applying.send_signal(signal.SIGSTOP)
        os.waitpid(applying.pid, os.WUNTRACED)
    assert store.lock("train").force(store.lock("train").holder().id)
    theirs = lab.node_folders()[0].with_name("node-1-g9")
    theirs.mkdir()
    applying.send_signal(signal.SIGCONT)
    assert "Lock lost" in lab.finish(applying, code=1).err
    assert theirs.exists()


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_lost_lock_is_named_as_the_cause_of_pulumis_end(lab, moment):
    lab.spec()
    lab.apply()
    lab.edit(num_nodes=2)
    said = lab.apply(wrapper=(sys.executable, "-P", lost_lock.__file__, moment), code=1).err
    assert "Lock lost" in said and "Pulumi" not in said and "Interrupted" not in said
