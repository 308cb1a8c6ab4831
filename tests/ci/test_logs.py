"""In GitHub Actions, nothing that muster prints is a workflow command. Elsewhere, output stays as it is."""

import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.engine.events import Output
from muster.engine.views.inert import defused
from muster.engine.views.progress import PlainProgress
from tests.support.github.runner import workflow_commands

IN_ACTIONS = {"GITHUB_ACTIONS": "true"}
EXEC = """
from muster.engine.views.command_output import CommandOutput
output = CommandOutput(live=False)
output.expect([0])
for piece in (b"\\xff\\n :", b":error::a\\n#", b"#[error]b", b""):
    output(0, 1, piece)
"""
SENT = b"\xff\n ::error::a\n##[error]b"
fragments = st.lists(st.sampled_from([*":#[ \t\r\n\xa0\\", "::error::", "##[error]", "a"])).map("".join)


@given(fragments)
def test_defused_text_holds_no_command_and_defused_json_means_the_same(text):
    assert workflow_commands(defused(text)) == []
    assert json.loads(defused(json.dumps([text], indent=2, ensure_ascii=False))) == [text]


@pytest.mark.unit
def test_ordinary_colons_and_hashes_are_left_alone():
    text = "std::vector at fe80::1\n## [a] heading"
    assert defused(text) == text


@pytest.mark.unit
@pytest.mark.parametrize("text", ["##[error]x", "a\r ::error::x", "#\x1b[0m#[error]x", "a\r\x1b[1m::error::x"])
def test_a_scripts_output_is_defused_only_in_actions(text, monkeypatch, capsys):
    for value, count in (("", 1), ("true", 0)):
        monkeypatch.setenv("GITHUB_ACTIONS", value)
        PlainProgress(several_clusters=False)(Output("train", 0, text))
        assert len(workflow_commands(capsys.readouterr().out)) == count


@pytest.mark.unit
def test_exec_is_defused_across_chunks_but_not_elsewhere_or_into_a_file(tmp_path):
    def run(env, stdout=subprocess.PIPE):
        return subprocess.run([sys.executable, "-c", EXEC], env=env, stdout=stdout, check=True).stdout

    assert run(IN_ACTIONS) == b"\xff\n \\u003a:error::a\n##\\u005berror]b"
    assert run({}) == SENT
    with (tmp_path / "data").open("wb") as file:
        run(IN_ACTIONS, file)
    assert (tmp_path / "data").read_bytes() == SENT


def test_a_plan_and_an_error_issue_no_command(lab):
    lab.spec(run="##[error]a", envs={"A": "##[error]b"})
    assert len(workflow_commands(lab.run("plan", "train.yaml").all)) == 2
    assert workflow_commands(lab.run("plan", "train.yaml", env=IN_ACTIONS).all) == []
    lab.write("::error::a.yaml", "'##[error]b': 1")
    assert workflow_commands(lab.run("validate", "::error::a.yaml", code=1).all)
    assert workflow_commands(lab.run("validate", "::error::a.yaml", env=IN_ACTIONS, code=1).all) == []
