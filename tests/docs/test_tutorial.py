"""The tutorial's commands, run as written, print what it shows."""

import itertools
import subprocess
from pathlib import Path

from tests.support.lab import MUSTER
from tests.support.tutorial import tutorial_steps

END_OF_STEP = "--- end of step ---"


def in_rank_order(text):
    """Returns the lines, with each run of the ranks' lines sorted: nodes print in any order."""
    runs = itertools.groupby(text.splitlines(), lambda line: line.startswith("[rank "))
    return [line for from_ranks, lines in runs for line in (sorted(lines) if from_ranks else lines)]


def test_the_tutorial_prints_what_it_shows(lab):
    _, *steps = tutorial_steps()  # the test of a fresh install runs the first
    script = "".join(f"{step.commands}echo '{END_OF_STEP}'\n" for step in steps)
    env = lab.env | {"PATH": f"{lab.env['PATH']}:{Path(MUSTER).parent}"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    result = lab.finish(subprocess.Popen(["bash", "-ec", script], cwd=lab.project, env=env, **pipes))

    *outputs, _ = result.out.split(f"{END_OF_STEP}\n")
    for step, output in zip(steps, outputs, strict=True):
        shown, printed = step.output.splitlines(), in_rank_order(output)
        if shown[:1] == ["..."]:
            shown = shown[1:]
            printed = printed[-len(shown) :]
        assert printed == shown, step.commands
    assert "job 2 succeeded" in result.out and "warning" not in result.err
    assert lab.node_folders() == []
