"""What someone who types a command of `sky` or `ray` is told."""

import re
import sys

import pytest

from muster.engine.cli import commands, hints, options
from muster.engine.events import Detached
from muster.schemas.diagnostics import note

pytestmark = pytest.mark.unit


@pytest.fixture
def failing(here, monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(options, "chosen", {})
        monkeypatch.setattr(sys, "argv", ["muster", *line.split()])
        assert commands.run() == 1
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("launch -c dev task.yaml", "muster apply FILE"),
        ("--state other down dev", "muster destroy NAME"),
        ("jobs launch task.yaml", "muster apply FILE --down"),
        ("queue dev", "muster jobs NAME"),
        ("rsync_up cluster.yaml", "muster sync FILE"),
        ("cost-report", "muster cost"),
        ("logs dev 3", "muster logs dev --job 3"),
        ("cancel dev 3", "muster cancel dev --job 3"),
        ("exec dev task.yaml", "muster submit dev task.yaml"),
        ("exec dev --gpus 1 python x.py", "muster submit NAME"),
        ("aply", "apply"),
    ],
)
def test_another_tools_command_gets_musters_word(failing, line, advice):
    assert advice in failing(line)


@pytest.mark.parametrize("line", ["logs dev --rank 3 --nothing", "exec dev -- cat task.yaml", "cancel dev"])
def test_a_failure_of_another_kind_gets_no_hint(failing, line):
    assert "muster's words" not in failing(line)


def test_leaving_a_job_that_goes_on_is_not_called_an_error(failing, monkeypatch):
    def follow(*words, **keys):
        raise Detached(note("Job 3 goes on"))

    monkeypatch.setattr("muster.engine.api.jobs.logs", follow)
    assert failing("logs dev -f").strip() == "note: Job 3 goes on"


def test_every_hint_names_commands_that_exist():
    texts = " ".join([*hints._BY_COMMAND.values(), *hints._BY_JOBS_COMMAND.values()])
    known = set(commands.muster.list_commands(None))
    assert set(re.findall(r"`muster ([\w-]+)", texts)) <= known and known.isdisjoint(hints._BY_COMMAND)
