"""Commands are killed or interrupted at seeded moments, and the next one must put everything right."""

import collections
import contextlib
import itertools
import random
import sys

import pytest

from tests.support.faults import late_kill
from tests.support.faults.cluster_lives import APPLY, DESTROY, STEPS, World
from tests.support.faults.interrupter import INTERRUPTS, KILLS, interrupt
from tests.support.faults.trial_size import sized
from tests.support.lab import eventually, is_alive

pytestmark = pytest.mark.slow
_FIRST_GUESS = {"local": 16, "aws": 24}


def interrupt_lives(world, cloud, kinds, count, seed):
    """Yields each interruption, before the recovery from it. Lives follow each other until there are enough."""
    chance, lab = random.Random(seed), world.lab
    spans = dict.fromkeys((step.name for step in STEPS), _FIRST_GUESS[cloud])
    next_kinds, struck = itertools.cycle(kinds), collections.Counter()
    while struck.total() < count:
        for step in STEPS:
            world.prepare(step)
            command, ends = step.command, step.command == DESTROY
            # A recovery is interrupted in its turn, some of the time.
            while struck.total() < count:
                moment, delay = chance.randint(1, spans[step.name]), chance.uniform(0, 0.03)
                kind = next(next_kinds)
                print(f"{step.name}: {kind} at moment {moment} of {command[0]}")
                outcome = interrupt(lab, command, world.activity, kind, moment, delay)
                if outcome.seconds_to_exit is None:
                    assert outcome.result.code == 0, outcome.result.all
                    if command == step.command:
                        spans[step.name] = max(outcome.moments, 1)
                    command = None
                    break
                spans[step.name] += spans[step.name] // 5 + 1  # until a miss shows where the step ends
                struck[step.name] += 1
                yield kind, outcome
                ends = ends or chance.random() < 0.08
                command = DESTROY if ends else APPLY
                if chance.random() < (0.3 if step.name == "create" else 0.6):  # which has the failover
                    break
            if command:
                destroyed_before_it_began = command == DESTROY and not world.store.history("train")
                lab.run(*command, code=int(destroyed_before_it_began))
            if ends:
                break
            world.check_converged()
            if struck.total() >= count:
                lab.run(*DESTROY)
                break
        world.check_gone()
    print(f"\nfigures: {cloud}, {world.store.bucket or 'folder'}: struck in {dict(struck)}")


def trials(*rows):
    return [pytest.param(*row, id="-".join(map(str, row))) for row in rows]


@pytest.mark.parametrize(
    ("cloud", "store", "count", "seed"),
    sized(
        trials(("local", "folder", 3, 1), ("local", "s3", 1, 2)),
        trials(
            *(("aws", store, 12, seed) for seed, store in enumerate(["folder", "s3"])),
            *(("local", store, 20, seed) for seed, store in enumerate(["folder"] * 5 + ["s3", "gs"] * 2)),
        ),
    ),
)
def test_after_a_kill_the_next_command_converges(lab, monkeypatch, cloud, store, count, seed):
    with contextlib.closing(World(lab, cloud, store, monkeypatch)) as world:
        for kind, outcome in interrupt_lives(world, cloud, KILLS, count, seed):
            assert kind != "engine" or outcome.result.code == 0, outcome.result.all


def test_nodes_outlive_the_pulumi_that_made_them(lab):
    lab.spec(num_nodes=late_kill.NODES, run="true")
    assert "Pulumi was killed: trying again" in lab.apply(wrapper=(sys.executable, "-P", late_kill.__file__)).all
    assert (lab.status()["job"]["status"], lab.planned()) == ("succeeded", {})


@pytest.mark.parametrize(
    ("cloud", "store", "count", "seed"),
    sized(trials(("local", "folder", 3, 1)), trials(("local", "folder", 20, 1), ("local", "s3", 10, 2))),
)
def test_an_interrupt_frees_the_lock_and_says_how_to_go_on(lab, monkeypatch, cloud, store, count, seed):
    seconds = []
    with contextlib.closing(World(lab, cloud, store, monkeypatch)) as world:
        for _, outcome in interrupt_lives(world, cloud, INTERRUPTS, count, seed):
            assert not world.store.lock("train").holder()
            if outcome.result.code:  # or it had finished its work by then
                was_heard = any(words in outcome.result.err for words in ("Interrupted", "No longer following"))
                assert (outcome.result.code, was_heard) == (1, True), outcome.result.all
                seconds.append(outcome.seconds_to_exit)
    assert len(seconds) > count // 2
    print(f"figures: {len(seconds)} interrupts, the slowest exit after {max(seconds):.1f} s")


@pytest.mark.parametrize("then", ["apply", "destroy"])
def test_pulumi_dies_with_muster_and_the_next_command_converges(lab, then):
    lab.spec(num_nodes=6, run="echo ran")
    applying = lab.start("apply", "train.yaml", "-y")
    eventually(lab.node_folders)
    applying.kill()
    applying.wait()
    eventually(lambda: not lab.client_processes())
    lab.finish(applying, code=None)
    before = lab.node_processes()
    if then == "apply":
        assert lab.apply().by_rank() == {rank: ["ran"] for rank in range(6)}
        assert (len(lab.node_folders()), lab.planned()) == (6, {})
        assert not [*lab.project.rglob("*.attrs")]  # which a kill can leave empty, and the checkpoint unreadable
    lab.run("destroy", "train", "-y")
    assert not lab.node_folders()
    assert not any(map(is_alive, before))
