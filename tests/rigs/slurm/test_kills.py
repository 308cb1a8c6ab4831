"""The seeded kill trial: whenever a command dies, no job runs twice and no allocation is left."""

import collections
import itertools
import random

import pytest

from tests.support.faults.cluster_lives import APPLY, DESTROY
from tests.support.faults.interrupter import KILLS, files_under, interrupt
from tests.support.faults.trial_size import sized
from tests.support.lab import eventually
from tests.support.slurm_jobs import await_empty_queue, home, spec

pytestmark = pytest.mark.rig
# About how many changes each command makes.
SPANS = {"create": 22, "replace": 26, "destroy": 10}


def wrap_sbatch(rig, once):
    """Has the first sbatch that is no test run this line of shell, in which $real is the one that it stands for."""
    script = f"""#!/bin/bash
        real=/usr/bin/sbatch
        [[ $1 != --test-only ]] && mkdir ~/struck 2>/dev/null || exec $real "$@"
        {once}
    """
    rig.write("/etc/wrappers/sbatch", script, 0o755)
    rig.write("/home/alice/.bashrc", "PATH=/etc/wrappers:$PATH\n")


@pytest.mark.parametrize(("count", "seed"), sized([(3, 1)], [(24, 1), (24, 2)]))
def test_after_a_kill_nothing_is_leaked(lab, rig, count, seed):
    chance, kinds, struck = random.Random(seed), itertools.cycle(KILLS), collections.Counter()
    lab.env["MUSTER_STATE"] = str(lab.root / "store")

    def activity():
        return files_under(lab.root / "store"), [*rig.home().glob(".muster/slurm/*/.muster/*/*")]

    while struck.total() < count:
        for number, (name, span) in enumerate(SPANS.items()):
            command = DESTROY if name == "destroy" else APPLY
            spec(lab, run=f"echo {number} >>starts", teardown="never", options={"time": 30 + number})
            kind, moment = next(kinds), chance.randint(1, span)
            print(f"{name}: {kind} at moment {moment}")
            outcome = interrupt(lab, command, activity, kind, moment, chance.uniform(0, 0.03))
            struck[name] += outcome.seconds_to_exit is not None
            if command == DESTROY or chance.random() < 0.2:
                lab.run(*DESTROY, code=0 if (lab.root / "store/clusters/train/state.json").exists() else None)
                break
            lab.run(*APPLY)
            assert rig.queue(fields="%i") == [lab.status()["nodes"][0]["machine_id"]] and lab.planned() == {}
            assert (home(rig) / "sky_workdir/starts").read_text().split() == ["0", "1"][: number + 1]
        assert rig.queue() == [] and not (rig.home() / ".muster").exists()
    print(f"\nfigures: slurm: struck in {dict(struck)}")


def test_a_lost_answer_of_sbatch_leaves_one_allocation(lab, rig):
    wrap_sbatch(rig, '$real "$@" >/dev/null; echo "sbatch: error: Socket timed out on send/recv operation" >&2; exit 1')
    spec(lab, run="echo ran >>starts", teardown="never")
    lab.apply()
    assert sorted(rig("squeue -h --states=all -o %T").split()) == ["CANCELLED", "RUNNING"]
    assert (home(rig) / "sky_workdir/starts").read_text() == "ran\n"


@pytest.mark.parametrize("moment", ["before", "after"])
def test_an_sbatch_that_outlives_its_client_leaves_nothing(lab, rig, moment):
    """Slurm gets the job before the destroy, or only after it, and nobody hears of its id."""
    waiting = "touch ~/hung; until [ -e ~/go ]; do sleep 0.1; done"
    submitting = '$real "$@"'
    wrap_sbatch(rig, f"{submitting}; {waiting}" if moment == "before" else f"{waiting}; {submitting}")
    spec(lab, run="touch $MUSTER_USER_HOME/ran")
    applying = lab.start(*APPLY)
    eventually((rig.home() / "hung").exists)
    KILLS["runner"](lab, applying)
    applying.communicate()
    assert len(rig.queue()) == (moment == "before")
    lab.run(*DESTROY)
    assert rig.queue() == []
    rig("touch go")
    eventually(lambda: rig("ps -u alice -o comm=", "root", code=None) == "")
    await_empty_queue(rig)
    assert sorted(path.name for path in rig.home().glob("[!.]*")) == ["go", "hung", "struck"]
    assert not (rig.home() / ".muster").exists()
