"""The client reaches the other nodes through the head, and goes round it when it must."""

import hashlib
import random
import time

import psutil
import pytest

from muster.engine.nodes import routes
from tests.support.faults.trial_size import sized
from tests.support.lab import command_line, eventually, read_until
from tests.support.local_links import MeteredLink, behind_links

NODES = 3
SIZE = 8 << 20


def write_data(lab, seed, size=SIZE):
    (lab.project / "data").write_bytes(data := random.Random(seed).randbytes(size))
    return f"{hashlib.md5(data).hexdigest()}  data"


def on_every_rank(*lines):
    return {rank: list(lines) for rank in range(NODES)}


@pytest.mark.unit
def test_every_rank_but_the_head_is_the_child_of_its_parent():
    size = 2000
    children = {rank: routes.children_of(rank, size) for rank in range(size)}
    assert [child for rank in range(size) for child in children[rank]] == list(range(1, size))
    assert all(routes.parent_of(child) == rank for rank in range(size) for child in children[rank])


def test_files_cross_the_wide_network_once_and_later_commands_log_in_to_the_head_alone(lab):
    lab.spec(num_nodes=NODES)
    lab.apply()
    with behind_links(lab, MeteredLink) as links:
        lab.edit(workdir=".", run="md5sum data")
        for seed in (1, 2):  # the first finds new addresses, and so logs in to each node
            for link in links:
                link.sent, link.connections = 0, []
            digest = write_data(lab, seed)
            assert lab.apply().by_rank() == on_every_rank(digest)
            assert SIZE < sum(link.sent for link in links) < 1.2 * SIZE
        assert lab.shell("echo here").by_rank() == on_every_rank("here")
        assert [len(link.connections) for link in links] == [2, 0, 0]


@pytest.mark.slow
def test_a_dead_relay_is_named_and_gone_round(lab):
    lab.spec(num_nodes=NODES, envs={"MUSTER_SSH_TIMEOUT": 5})
    lab.apply()
    with behind_links(lab) as (head, *_):
        lab.edit(run="echo ran")
        lab.apply()
        head.close()
        for words in (["exec", "train", "--rank", "2", "--", "echo", "ran"], ["logs", "train", "--rank", "2"]):
            result = lab.run(*words)
            assert ("ran" in result.out, result.err.count("The relay on rank 0 does not answer")) == (True, 1)
        lab.edit(setup="echo set up")
        failed = lab.apply(code=1)
        assert failed.by_rank() == {1: ["set up"], 2: ["set up"]}
        assert ("The relay on rank 0 does not answer" in failed.err, failed.err.count("cannot be reached")) == (True, 1)


@pytest.mark.slow
def test_nodes_that_the_head_cannot_reach_are_dialled_directly(lab):
    lab.spec(num_nodes=NODES, run="echo ran")
    lab.apply()
    (lab.node(0).root / ".node/bin/ssh").write_text("#!/bin/sh\necho 'No route to host' >&2; exit 255\n")
    kill_all(links_between_nodes(lab))
    result = lab.apply("--rerun", "run")
    assert result.by_rank() == on_every_rank("ran")
    assert result.all.count("No route to host") == 1


def agents(lab):
    return [process for process in lab.node_processes("resident.serve") if "muster-agent" in command_line(process)]


def links_between_nodes(lab):
    return list(lab.node_processes("BatchMode=yes"))


def kill_all(processes):
    for process in processes:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


@pytest.mark.slow
def test_kills_of_agents_and_relays_lose_and_repeat_nothing(lab):
    seeded, lines, kills = random.Random(1), 3000, 0
    printing = f"for n in {{1..{lines}}}; do echo $n; ((n % 100)) || sleep 0.05; done"
    lab.spec(num_nodes=NODES, workdir=".")
    lab.apply()
    for trial in range(sized(1, 12)):
        digest = write_data(lab, trial)
        lab.edit(setup=f"echo setup {trial} >> ~/count", run=f"echo run {trial} >> ~/count; md5sum data; {printing}")
        applying = lab.start("apply", "train.yaml", "-y")
        for _ in range(8):
            time.sleep(seeded.uniform(0, 0.8))
            victims = sorted([*agents(lab), *links_between_nodes(lab)], key=lambda process: process.pid)
            if applying.poll() is None and victims:
                kill_all([seeded.choice(victims)])
                kills += 1
        assert lab.finish(applying).by_rank() == on_every_rank(digest, *map(str, range(1, lines + 1)))
        counted = "".join(f"setup {number}\nrun {number}\n" for number in range(trial + 1))
        assert [(lab.home(rank) / "count").read_text() for rank in range(NODES)] == [counted] * NODES
    print(f"{kills} kills of an agent or of a relay's link, in {trial + 1} applies")
    assert kills


@pytest.mark.slow
def test_with_no_client_a_gang_is_still_watched_after_every_agent_was_killed(lab):
    waiting = "echo up; until [[ -e ~/go ]]; do sleep 0.1; done; exit 3"
    lab.spec(num_nodes=NODES, run=f"((MUSTER_NODE_RANK == 2)) || {{ echo up; exec sleep 999; }}; {waiting}")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] up", times=NODES)
    applying.kill()
    applying.communicate()
    sleepers = lab.sleepers(2)
    kill_all(killed := agents(lab))
    eventually(lambda: len(set(agents(lab)) - set(killed)) >= NODES)
    assert lab.sleepers(2) == sleepers
    (lab.home(2) / "go").touch()
    eventually(lambda: not lab.node_processes("999"))
    job = lab.status()["job"]
    assert (job["status"], job["exit_code"]) == ("failed", 3)
