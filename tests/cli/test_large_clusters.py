"""What a terminal, and what anything else, shows of an apply to many nodes."""

import json
import re
import sys

import pytest

from tests.support import replayed_events
from tests.support.terminal import on_a_terminal

NOTE = "Showing the output of rank 0 only"


def says(rank, text, cluster="train", transient=False):
    return ["Output", cluster, rank, text, transient]


def step(rank, name, status, detail="", cluster="train"):
    return ["Progress", cluster, rank, name, status, detail]


def greetings(nodes, cluster="train"):
    return [says(rank, "hello", cluster) for rank in range(nodes)]


def replayed(lab, nodes, events, *words, **options):
    """Plans a real spec, and returns the terminal's text, without its control sequences, after these events."""
    lab.spec(num_nodes=nodes, run="true")
    wrapper = (sys.executable, "-P", replayed_events.__file__, lab.write("events.json", json.dumps(events)))
    code, screen = on_a_terminal(lab, "apply", "train.yaml", *words, "-y", wrapper=wrapper, **options)
    assert code == 0, screen
    return plain(screen)


def plain(screen):
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|\r", "", screen)


def lines_of(text):
    return [(int(rank), line) for rank, line in re.findall(r"\[rank (\d+)\] (.*)", text)]


@pytest.mark.parametrize(("nodes", "shown", "notes"), [(16, 16, 0), (17, 1, 1)])
@pytest.mark.parametrize("kind", ["xterm", "dumb"])
def test_above_16_nodes_a_terminal_shows_rank_0_and_says_so_once(lab, nodes, shown, notes, kind):
    screen = replayed(lab, nodes, greetings(nodes) * 2, env={"TERM": kind})
    assert lines_of(screen) == [(rank, "hello") for rank in range(shown)] * 2
    assert screen.count(NOTE) == screen.count("muster logs train") == notes


def test_a_rank_that_fails_shows_its_last_lines_and_those_that_it_stopped_show_none(lab):
    events = [says(5, "of setup"), step(5, "setup", "done"), *greetings(40)]
    events += [*(says(9, f"line {number}") for number in range(100)), says(9, "50%", transient=True)]
    events += [step(9, "run", "failed", "exited 3"), says(9, "late"), step(5, "run", "failed", "lost")]
    events += [step(6, "run", "failed", "stopped"), step(7, "run", "failed", "cancelled"), step(8, "run", "done")]
    last_lines = [(9, f"line {number}") for number in range(80, 100)]
    assert lines_of(replayed(lab, 40, events)) == [(0, "hello"), *last_lines, (9, "late"), (5, "hello")]


def test_a_small_cluster_beside_a_large_one_shows_every_rank(lab):
    lab.write("small.yaml", "{num_nodes: 2, resources: {cloud: local}}")
    screen = replayed(lab, 17, [*greetings(17), *greetings(2, "small")], "small.yaml")
    assert re.findall(r"\[(\w+ rank \d+)\] hello", screen) == ["train rank 0", "small rank 0", "small rank 1"]


@pytest.mark.parametrize(("words", "env"), [(("--format", "json"), {}), ((), {"CI": "true"})], ids=["json", "ci"])
def test_json_and_ci_get_every_line_even_on_a_terminal(lab, words, env):
    screen = replayed(lab, 17, greetings(17), *words, env=env)
    assert lines_of(screen) == [(rank, "hello") for rank in range(17)] and NOTE not in screen


def test_redirected_output_has_every_line_while_progress_is_on_a_terminal(lab):
    with (lab.root / "out").open("w") as out:
        screen = replayed(lab, 17, [step(0, "run", "started"), *greetings(17)], stdout=out)
    assert lines_of((lab.root / "out").read_text()) == [(rank, "hello") for rank in range(17)] and NOTE not in screen


def test_hundreds_of_nodes_are_counted_in_one_row_and_the_one_at_fault_is_listed(lab):
    events = [step(rank, name, "done") for name in ("connect", "setup") for rank in range(640)]
    events += [step(rank, "run", "failed", "stopped") for rank in range(600)]
    events += [step(600, "run", "failed", "exited 3"), *(step(rank, "run", "started") for rank in range(601, 640))]
    table = replayed(lab, 640, events).rpartition("train: 640 nodes")[2].splitlines()
    assert table[0].split() == ["640✓", "640✓", "601✗", "39…"]
    assert [row.split()[1] for row in table[1:]] == ["0", "1", "2", "3", "600"] and "exited 3" in table[-1]


@pytest.mark.slow
def test_a_real_job_on_17_nodes(lab):
    fails = 'echo "I am $MUSTER_NODE_RANK"; if [ "$MUSTER_NODE_RANK" = 11 ]; then exit 3; fi; sleep 999'
    lab.spec(num_nodes=17, setup="echo set up", run=fails)
    code, screen = on_a_terminal(lab, "apply", "train.yaml", "-y")
    shown = lines_of(plain(screen))
    assert code != 0 and {(0, "set up"), (11, "I am 11")} <= {*shown} and {rank for rank, _ in shown} == {0, 11}
    assert screen.count(NOTE) == 1
    assert lines_of(plain(on_a_terminal(lab, "logs", "train", "--setup")[1])) == [(r, "set up") for r in range(17)]
