"""Launching, following and ending steps, and the scripts that a caller waits for."""

import errno
import fcntl
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from muster.engine.agent import commands, context, greeting, installation, login, masks, steps
from muster.engine.agent.supervisor import Command
from muster.engine.nodes import node_scripts
from muster.engine.nodes.sources import Source
from muster.schemas.diagnostics import MusterError
from muster.stacks.transport.link import ConnectionFailed
from tests.support.lab import command_line, eventually, is_alive

UNTIL_TOLD = "until [[ -e ~/go ]]; do sleep 0.02; done"


@pytest.fixture
def agent(agent):
    (agent.folder / "env").write_text("cd\n")
    return agent


def follow(node, step, **options):
    lines = []
    return str(node_scripts.follow(node, step, lambda text, _: lines.append(text), **options)), lines


def run(agent, step, script, variables="", secrets=()):
    node_scripts.launch(agent.node, step, script, variables, secrets, is_followed=True)
    return follow(agent.node, step)


def sleepers(agent, count):
    def find():
        return [process for process in agent.processes() if command_line(process) == "sleep 999"]

    eventually(lambda: len(find()) == count)
    return find()


def test_a_step_runs_once_and_each_of_its_commands_has_a_login_of_its_own(agent):
    first = Command("echo 'export A=1' >>~/.bashrc; echo $A $TOKEN # apt" + " " * 5000)
    script = [first, Command("echo $A; exit 3"), Command("echo never")]
    for _ in range(2):
        assert run(agent, "run-1", script, "export TOKEN=s3cret-value", ["s3cret-value"]) == ("exited 3", ["***", "1"])
    assert (agent.home / ".bashrc").read_text() == "export A=1\n"
    assert agent.new_client().facts.secrets == [b"s3cret-value"]
    assert agent.node.call(masks.last_secrets, ["TOKEN", "HOME"]) == {"TOKEN": "s3cret-value"}


def test_a_job_and_its_log_and_status_outlive_the_agent(agent):
    node_scripts.launch(agent.node, "run-1", f"echo before; {UNTIL_TOLD}; echo after; exit 7", "", [])
    lines = []

    def kill_the_agent(text, transient):
        lines.append(text)
        if text == "before":
            agent.residents()[0].kill()
            (agent.home / "go").touch()

    assert (node_scripts.follow(agent.node, "run-1", kill_the_agent).code, lines) == (7, ["before", "after"])


def test_the_end_of_a_log_begins_with_a_whole_line(agent):
    assert run(agent, "run-1", "seq 100000 109999")[0] == "exited 0"
    _, lines = follow(agent.node, "run-1", recent_only=True)
    assert 1000 < len(lines) < 10000 and lines == [str(number) for number in range(110000 - len(lines), 110000)]


def test_following_goes_on_after_a_script_has_truncated_its_log(agent):
    node_scripts.launch(agent.node, "run-1", f"echo a longer line; {UNTIL_TOLD}; echo short >/dev/stderr", "", [])
    lines = []
    node_scripts.follow(agent.node, "run-1", lambda text, _: (lines.append(text), (agent.home / "go").touch()))
    assert lines == ["a longer line", "short"]


def test_making_way_ends_all_that_the_last_run_left_and_spares_the_daemons_of_a_setup(agent):
    run(agent, "setup-1", "setsid sleep 999 &")
    (daemon,) = sleepers(agent, 1)
    hidden = "setsid sleep 999 &>/dev/null & (env -i MARK setsid sleep 999 &)"
    mark = next(f"{name}={value}" for name, value in agent.variables.items() if name.startswith("MUSTER"))
    script = f"trap 'echo saved; exit' TERM; {hidden.replace('MARK', mark)}; sleep 999 & wait"
    node_scripts.launch(agent.node, "run-1", script, "", [])
    sleepers(agent, 4)
    agent.node.call(steps.make_way, ["run-1"])
    assert agent.node.call(steps.status, "run-1").kind == "running"
    agent.node.call(steps.make_way, [])
    assert follow(agent.node, "run-1") == ("cancelled", ["saved"])
    assert sleepers(agent, 1) == [daemon]


def test_a_stop_forbids_a_launch_until_the_step_is_forgotten(agent):
    assert agent.node.call(steps.cancel_unfinished, "start-1").kind == "absent"
    assert run(agent, "start-1", "echo ran") == ("cancelled", [])
    assert agent.node.call(steps.forget, "start-1").kind == "cancelled"
    assert run(agent, "start-1", "echo ran; sleep 999 &") == ("exited 0", ["ran"])
    (daemon,) = sleepers(agent, 1)
    agent.node.call(steps.end_last_start)
    assert (is_alive(daemon), agent.node.call(steps.forget, "start-1").ok) == (False, True)


def test_a_step_whose_supervisor_has_gone_is_lost_even_after_its_gang_is_stopped(agent):
    node_scripts.launch(agent.node, "run-1", "sleep 999", "", [])
    (job,) = sleepers(agent, 1)
    os.kill(int(os.readlink(agent.folder / "steps/run-1/claim").split()[0]), signal.SIGKILL)  # noqa: PTH115
    assert follow(agent.node, "run-1") == ("lost", [])
    agent.node.call(steps.stop, "run-1", "stopped")
    assert (agent.node.call(steps.status, "run-1").kind, is_alive(job)) == ("lost", False)
    assert agent.node.call(steps.began_in_this_boot, "run-1")


@pytest.mark.unit
@pytest.mark.parametrize("has_locks", [True, False])
def test_a_second_stop_waits_for_the_first_and_not_for_one_that_a_reboot_has_ended(tmp_path, monkeypatch, has_locks):
    turns, polling = [], context.polling

    def counted(timeout):
        for turn in polling(timeout):
            turns.append(turn)
            yield

    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    def stop_again():
        with steps._one_stop_at_a_time(tmp_path):
            pass

    monkeypatch.setattr(context, "polling", counted)
    if not has_locks:
        monkeypatch.setattr(fcntl, "flock", refuse)
        (tmp_path / "stopping").symlink_to("1 an-earlier-boot")
    with ThreadPoolExecutor() as pool, steps._one_stop_at_a_time(tmp_path):
        turns.clear()
        second = pool.submit(stop_again)
        eventually(lambda: second.done() or len(turns) > 2)
        assert not second.done()
    second.result()
    assert not list(tmp_path.iterdir())


def test_a_step_that_was_stopped_with_only_its_uploads_left_succeeds_once_they_are_done(agent):
    run(agent, "run-1", "true")
    (agent.folder / "steps/run-1/stopped").write_text("cancelled 1.5")
    assert agent.node.call(steps.status, "run-1") == steps.Status("cancelled", None, 1.5)
    agent.node.call(steps.finish_uploaded, "run-1")
    assert agent.node.call(steps.status, "run-1").ok


def test_a_command_gives_its_output_and_status_and_ends_with_its_caller(agent):
    run(agent, "run-1", "true", "export A=1")
    output = {1: b"", 2: b""}

    def collect(descriptor, data):
        output[descriptor] += data

    script = "echo $A; echo err >&2; sleep 999 & exit 4"
    assert (agent.node.stream(collect, commands.execute, script, "run-1"), output) == (4, {1: b"1\n", 2: b"err\n"})
    (daemon,) = sleepers(agent, 1)

    def hang_up(descriptor, data):
        raise InterruptedError

    with pytest.raises(InterruptedError):
        agent.node.stream(hang_up, commands.execute, f"sleep 999 & echo up; {UNTIL_TOLD}", "")
    eventually(lambda: not list(agent.folder.glob("execute.*")))
    assert sleepers(agent, 1) == [daemon]


def test_a_command_ends_when_its_agent_is_killed(agent):
    def kill_the_agent(descriptor, data):
        sleepers(agent, 1)
        agent.residents()[0].kill()

    with pytest.raises(ConnectionFailed):
        agent.node.stream(kill_the_agent, commands.execute, "echo; sleep 999", "")
    agent.node.connect()
    sleepers(agent, 0)


def test_a_pipe_takes_input_and_a_check_is_killed_at_its_timeout(agent):
    agent.node.call(commands.pipe, "cat >~/got", agent.node.offer(Source.of_bytes(b"\0\xff")))
    assert (agent.home / "got").read_bytes() == b"\0\xff"
    with pytest.raises(MusterError, match="no good"):
        agent.node.call(commands.pipe, "echo no good >&2; false", None)
    assert agent.node.call(commands.attempt, "echo up", 60) == commands.Attempt(True, b"up\n")
    assert agent.node.call(commands.attempt, "sleep 999", 0.1) == commands.Attempt(False, b"")
    sleepers(agent, 0)


def test_credentials_among_an_earlier_release_s_envs_are_masked_and_kept(agent):
    (agent.folder / "env").write_text("export TOKEN='it'\"'\"'s\nsecret'\nexport SHORT=abc\n")
    for _ in range(2):
        assert agent.node.call(greeting.hello, ["TOKEN", "SHORT"], False).secrets == [b"it's\nsecret"]
        (agent.folder / "env").write_text("")
    assert agent.node.call(masks.last_secrets, ["TOKEN"]) == {"TOKEN": "it's\nsecret"}


def test_ssh_gets_the_login_and_is_let_in_even_if_a_profile_ends_the_shell(agent):
    agent.node.connect()
    installed = str(agent.folder / "agent" / installation.version())
    words = [word.replace(str(installation.AGENT), installed) for word in installation.command_line(login.shell)]
    for bashrc, printed in {"export A=1": b"1 in\n", "export A=1; kill -9 $$": b"in\n"}.items():
        (agent.home / ".bashrc").write_text(bashrc)
        done = subprocess.run([*words, "echo $A in"], env=agent.variables, capture_output=True, input=b"", check=True)
        assert (done.stdout, b".bashrc" in done.stderr) == (printed, "kill" in bashrc)


@pytest.mark.parametrize("python", [pytest.param(None, marks=pytest.mark.unit)])
def test_what_setup_exports_arrives_past_a_line_that_ends_the_shell_or_else_the_file_is_named(agent):
    (agent.home / ".profile").write_text(". ~/.bashrc\n")
    harmless = ["exec dash", "set -e; false", "set -eu; f() { false; echo $UNSET; }; f", "dash; exit"]
    for number, line in enumerate([*harmless, "builtin exec dash", "while :; do exit; done", "kill -9 $$"]):
        (agent.home / ".bashrc").write_text(f"export A=1\n{line}\nexport B=2\n")
        status, lines = run(agent, f"run-{number}", "echo $A $B; exit 0; echo not ended")
        if line in harmless:
            assert (line, status, lines) == (line, "exited 0", ["1 2"])
        else:
            assert (status, len(lines), f"{agent.home}/.bashrc ends the shell" in lines[0]) == ("exited 1", 1, True)
