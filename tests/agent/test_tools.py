"""The links by which scripts find conda, uv, pip and python."""

import pytest

from muster.engine.agent import commands, tools
from muster.schemas.diagnostics import MusterError


@pytest.fixture
def run(agent):
    def run(script):
        output = []
        agent.node.stream(lambda _, data: output.append(data), commands.execute, script, "")
        return b"".join(output).decode()

    (agent.folder / "env").write_text("export MUSTER_CLUSTER=test MUSTER_CONDA_CHANNEL=file:///nowhere\n")
    agent.node.call(tools.lay_out, "file:///nowhere")
    return run


def test_the_users_own_programs_win_and_a_profile_that_looks_for_one_installs_nothing(agent, run):
    agent.stand_in(**dict.fromkeys(("python", "pip", "uv"), "echo own ${0##*/}"))
    (agent.home / ".bashrc").write_text(f"PATH=$PATH:{agent.bin}\nconda info 2>~/said\n")
    assert run("sh -c 'python; uv'") == "own python\nown uv\n"
    (agent.home / ".bashrc").write_text(f"PATH={agent.bin}:$PATH\n")
    assert run("sh -c pip") == "own pip\n"
    assert "download" not in (agent.home / "said").read_text() and not (agent.folder / "tools/venv").exists()


def test_a_profile_that_adds_a_tool_only_where_it_is_missing_finds_it_missing(agent, run):
    (agent.home / ".bashrc").write_text("command -v uv >~/found\n")
    assert run("command -v uv").endswith("/behind/uv\n") and (agent.home / "found").read_text() == ""


def test_a_link_leaves_the_callers_variables_alone(agent, run):
    agent.stand_in(uv='echo "$name $folder $tools $channel ${MUSTER_PROVIDING-}"')
    script = f"PATH=$PATH:{agent.bin}; set -eu; export SHELLOPTS name=a folder=b tools=c channel=d"
    assert run(f"{script}; $MUSTER_TOOLS/behind/uv") == "a b c d \n"


def test_a_users_link_to_a_link_works_and_changes_nothing_beside_it(agent, run):
    (agent.home / "venv").mkdir()
    (agent.home / "venv/own").touch()
    script = "mkdir ~/links; ln -s $MUSTER_TOOLS/ahead/python3 ~/links/py; ln -s py ~/links/python; PATH=~/links:$PATH"
    assert run(f"{script}; timeout 60 python -c 'print(1 + 1)'") == "2\n"
    assert [path.name for path in (agent.home / "venv").iterdir()] == ["own"] and not (agent.home / "lock").exists()


def test_a_script_that_looks_for_a_tool_does_without_one_that_could_not_be_provided(agent, run):
    lacking = agent.node.call(tools.find_lacking, ["uv", "bash"], "")
    assert lacking == tools.Lacking(["uv"], needs_download=True)
    with pytest.raises(MusterError, match="micromamba could not be downloaded"):
        agent.node.call(tools.provide, lacking, "")
    assert run("command -v uv") == ""
    agent.node.call(tools.lay_out, "file:///nowhere")
    assert run("command -v uv").endswith("/behind/uv\n")
