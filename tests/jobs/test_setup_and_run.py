"""Setup, the gang run, and their logs. The tests share four nodes."""

import contextlib
import signal

import psutil
import pytest

from tests.support.lab import command_line, eventually, is_alive, read_until

pytestmark = pytest.mark.xdist_group("jobs")
UNTIL_TOLD = "until [[ -e ~/go ]]; do sleep 0.1; done; rm ~/go"


@pytest.fixture
def lab(shared_lab):
    shared_lab.spec(num_nodes=4)
    shared_lab.apply("--allow-interrupt")
    return shared_lab


def tell(lab, *ranks):
    for rank in ranks or range(4):
        (lab.home(rank) / "go").touch()


def test_values_reach_the_node_as_typed(lab):
    envs = "envs: {PY: 3.10, COUNTRY: NO, ID: 007, TEXT: '$(exit 1) \"a''b\" `x`'}"
    run = 'run: |\n  echo $PY $COUNTRY $ID\n  false\n  echo "$TEXT"\n'
    (lab.project / "train.yaml").write_text(f"num_nodes: 4\n{envs}\n{run}", newline="\r\n")
    assert lab.apply().by_rank()[3] == ["3.10 NO 007", '$(exit 1) "a\'b" `x`']


def test_when_one_rank_fails_the_others_are_stopped_and_the_run_stays_pending(lab):
    lab.edit(
        run=f"if [[ $SKYPILOT_NODE_RANK == 2 ]]; then {UNTIL_TOLD}; seq 100; exit 7; fi; setsid sleep 999 & sleep 999"
    )
    applying = lab.start("apply", "train.yaml", "-y")
    others = lab.sleepers(6)
    tell(lab, 2)
    err = lab.finish(applying, code=1).err
    assert "Rank 2 of train exited 7" in err and "  | 99\n  | 100\n" in err and "| 1\n" not in err
    assert not any(map(is_alive, others))
    assert lab.planned() == {"train.run": "run"}
    job = lab.status()["job"]
    assert (job["status"], job["failed_rank"], job["exit_code"]) == ("failed", 2, 7)
    assert "rank 2 exited 7" in lab.run("logs", "train", "--status", code=1).out


def test_a_detached_job_goes_on_through_an_unrelated_change(lab):
    lab.write("src/notes.md", "old")
    lab.edit(workdir="src", detach=True, setup="true", run="sleep 999")
    lab.apply()
    ranks = lab.sleepers(4)
    lab.write("src/notes.md", "new")
    assert "1 changed file held" in lab.apply().err
    assert lab.json("plan", "train.yaml", "--detailed-exitcode")["clusters"][0]["held"] == ["notes.md"]
    assert "--allow-interrupt" in lab.apply("--rerun", "run", code=1).err
    assert all(map(is_alive, ranks))
    assert lab.shell("cat notes.md", "--ranks", "0").out == "old"

    lab.apply("--rerun", "run", "--allow-interrupt")
    assert not any(map(is_alive, ranks))
    assert lab.shell("cat notes.md", "--ranks", "0").out == "new"


@pytest.mark.slow
@pytest.mark.parametrize("failing", [0, 2])
def test_with_no_client_one_ranks_failure_still_stops_the_others(lab, failing):
    script = f"case $MUSTER_NODE_RANK in {failing}) {UNTIL_TOLD}; exit 3;; 1) exit 0;; esac; sleep 999"
    lab.edit(run=script)
    lab.apply("--detach")
    others, home = lab.sleepers(2), lab.home(failing)
    assert not lab.client_processes()
    (home / "go").touch()
    eventually(lambda: not any(map(is_alive, others)))
    assert lab.planned() == {}
    assert lab.status()["job"]["failed_rank"] == failing
    assert lab.planned() == {"train.run": "run"}


@pytest.mark.slow
def test_every_descendant_is_gone_before_the_next_run_and_nothing_else(lab):
    stubborn = "setsid sleep 999 & (env -i setsid sleep 999 &); (trap '' TERM; exec sleep 999) &>/dev/null & sleep 999"
    lab.edit(setup="setsid sleep 888 &", run=stubborn)
    lab.apply("--detach")
    lab.sleepers(16)
    lab.edit(run="grep -las '^sleep.99[9]' /proc/*/cmdline | wc -l")
    assert lab.apply("--allow-interrupt").by_rank() == {rank: ["0"] for rank in range(4)}
    assert len(lab.node_processes("888")) == 4


def test_cancel_gives_a_grace_period_and_the_job_does_not_run_again(lab):
    lab.edit(run="trap 'sleep 1; echo saved; exit' TERM; echo up; sleep 999 & wait")
    applying = lab.start("apply", "train.yaml", "-y")
    read_until(applying, "] up", times=4)  # which it shows once it has freed the lock
    lab.sleepers(4)
    assert "cancelled" in lab.run("cancel", "train").out
    assert "Job cancelled" in lab.finish(applying, code=1).err
    assert lab.run("logs", "train", "--rank", "1").out == "[rank 1] up\n[rank 1] saved\n"
    assert (lab.status()["job"]["status"], lab.planned()) == ("cancelled", {})
    assert "no running job" in lab.run("cancel", "train").out


def test_a_failed_setup_runs_again_only_where_it_failed(lab):
    lab.edit(setup="echo trying; [[ $SKYPILOT_SETUP_NODE_RANK != 1 ]] || rm ~/go", run="echo ran")
    result = lab.apply(code=1)
    assert "Rank 1: setup exited 1" in result.err and "] ran" not in result.out
    assert lab.run("logs", "train", "--setup", "--rank", "0").out == "[rank 0] trying\n"
    tell(lab, 1)
    assert lab.apply().by_rank() == {0: ["ran"], 1: ["trying", "ran"], 2: ["ran"], 3: ["ran"]}


@pytest.mark.slow
def test_scripts_get_what_setup_put_in_an_interactive_bashrc(lab):
    bashrc = "echo a banner\ncase $- in *i*) ;; *) return;; esac\nPATH=~/bin:$PATH\nactivate() { echo active; }\n"
    lab.edit(setup=f"cat > ~/.bashrc <<'END'\n{bashrc}END", run="activate; cat; echo ${PATH%%:*}")
    assert lab.apply().by_rank()[0] == ["active", "/home/muster/bin"]
    assert lab.shell("echo ${PATH%%:*}", "--ranks", "0").out == "/home/muster/bin\n"
    assert lab.run("ssh", "train", "--", "echo ${PATH%%:*}").out.endswith("/home/muster/bin\n")


@pytest.mark.slow
def test_progress_bars_show_while_the_job_runs_and_a_long_line_arrives_whole(lab):
    bar = "until [[ -e ~/go ]]; do printf '\\rstep %s' $((++n)); sleep 0.2; done; rm ~/go"
    lab.edit(run=f"(($MUSTER_NODE_RANK)) && exit 0; {bar}; echo; head -c 1000000 /dev/zero | tr '\\0' x")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "[rank 0] step", times=2)
    tell(lab, 0)
    assert lab.finish(applying).by_rank()[0][-1] == "x" * 1_000_000


@pytest.mark.slow
def test_a_dropped_connection_loses_and_doubles_nothing(lab):
    lab.edit(run=f"seq 1 3; {UNTIL_TOLD}; seq 4 6")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    early = read_until(applying, "] 3\n", times=4)
    sessions = [p for p in lab.node_processes() if command_line(p).startswith("sshd-session")]
    assert len(sessions) >= 4
    for session in sessions:
        with contextlib.suppress(psutil.NoSuchProcess):
            session.kill()
    tell(lab)
    result = lab.finish(applying)
    result.out = early + result.out
    assert result.by_rank() == {rank: list("123456") for rank in range(4)}


def test_of_two_applies_one_runs_and_the_other_names_the_holder(lab):
    lab.edit(setup=f"echo waiting; {UNTIL_TOLD}", run="echo ran")
    applies = [lab.start("apply", "train.yaml", "-y") for _ in range(2)]
    loser = eventually(lambda: next((process for process in applies if process.poll() is not None), None))
    (winner,) = set(applies) - {loser}
    assert f"(pid {winner.pid}), for apply" in lab.finish(loser, code=1).err
    assert f"pid {winner.pid}" in lab.status()["locked_by"]
    tell(lab)
    assert lab.finish(winner).by_rank()[0] == ["waiting", "ran"]


@pytest.mark.slow
def test_force_unlock_stops_the_holder_before_its_next_write(lab):
    lab.edit(setup=f"echo blocked; {UNTIL_TOLD}", run="echo ran")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] blocked")
    lab.run("force-unlock", lab.status()["locked_by"].split()[-1])
    tell(lab)
    result = lab.finish(applying, code=1)
    assert "Lock lost" in result.err and "] ran" not in result.out


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("step", ["setup", "run"])
def test_the_next_apply_resumes_a_step_that_outlived_its_client(lab, step, how):
    lab.edit(**{step: f"echo x >> ~/{step}{how}; echo began; {UNTIL_TOLD}; wc -l < ~/{step}{how}"})
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] began", times=4)
    applying.send_signal(how)
    err = lab.finish(applying, code=1 if how == signal.SIGTERM else -how).err
    assert ("train is still up" in err) == (how == signal.SIGTERM)
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "] began", times=4)
    tell(lab)
    assert lab.finish(applying).by_rank() == {rank: ["1"] for rank in range(4)}
    assert lab.planned() == {}


def test_a_secret_is_in_no_plan_state_output_or_process_list(lab):
    given, written = "env-s3cret-value", "file-s3cret-value"
    lab.edit(
        secrets={"TOKEN": None, "OTHER": written},
        setup="echo $TOKEN",
        run=f"echo $TOKEN $OTHER ${{#TOKEN}}; {UNTIL_TOLD}; exit 1",
    )
    shown = lab.run("plan", "train.yaml", "--out", "saved", env={"TOKEN": given}).all
    assert "needs TOKEN" in lab.run("apply", "saved", code=1).err
    applying = lab.start("apply", "saved", env={"TOKEN": given})
    command_lines = set()

    def sample_until_running():
        command_lines.update(" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
        return (lab.status()["job"] or {}).get("status") == "running"

    eventually(sample_until_running)
    tell(lab, 0)
    result = lab.finish(applying, code=1)
    assert result.by_rank()[0] == ["***", f"*** *** {len(given)}"]
    later = [
        lab.run("logs", "train").all,
        lab.shell("echo $TOKEN; echo $OTHER >&2").all,
        lab.run("state", "pull", "train").all,
    ]
    assert later[1].count("***") == 8
    stored = [
        path.read_bytes().decode(errors="replace")
        for path in lab.project.rglob("*")
        if path.is_file() and path.name != "train.yaml"
    ]
    assert not [text for text in (shown, result.all, *later, *stored, *command_lines) if "s3cret" in text]
    (private,) = (lab.home(0) / ".muster").glob("*/*")
    assert private.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_what_a_launcher_starts_over_ssh_ends_with_the_job_even_if_ssh_files_are_mounted(lab):
    lab.write("config", "# the user's own\n")
    lab.edit(file_mounts={"~/.ssh/config": "config"}, run="(($MUSTER_NODE_RANK)) || ssh train-1 sleep 999")
    lab.apply("--detach")
    eventually(lambda: [process for process in lab.node_processes("999") if command_line(process) == "sleep 999"])
    lab.run("cancel", "train")
    assert not lab.node_processes("999")


@pytest.mark.slow
def test_a_plan_made_after_an_unattended_failure_does_not_go_stale_by_itself(lab):
    lab.edit(run="[[ -e ~/failed ]] || { touch ~/failed; exit 3; }")
    lab.apply("--detach")
    eventually(lambda: lab.planned("--refresh", "--out", "saved"))
    lab.shell("touch ~/failed; sleep 1.1")
    assert "succeeded" in lab.run("apply", "saved").out


@pytest.mark.slow
def test_cancel_ends_a_setup_that_outlived_its_client(lab):
    lab.edit(setup="[[ -e ~/again ]] || { touch ~/again; sleep 999; }; echo done")
    applying = lab.start("apply", "train.yaml", "-y")
    lab.sleepers(4)
    applying.terminate()
    lab.finish(applying, code=1)
    assert lab.run("cancel", "train").out == "The setup of train is cancelled. The next apply runs it again.\n"
    assert not lab.node_processes("999")
    assert "no running job" in lab.run("cancel", "train").out
    assert lab.apply().by_rank()[0][-1] == "done"


def test_cancel_ends_a_setup_that_an_apply_waits_for_and_both_say_so(lab):
    lab.edit(setup="((MUSTER_NODE_RANK == 0)) || rm ~/go 2>/dev/null || sleep 999; echo done", run="echo ran")
    applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
    read_until(applying, "[rank 0] done")
    lab.sleepers(3)
    assert "The setup of train is cancelled." in lab.run("cancel", "train").out
    assert not lab.node_processes("999")
    cancelled = lab.finish(applying, code=1)
    assert (cancelled.err.count("Setup cancelled"), "] ran" in cancelled.out) == (1, False)
    tell(lab, 1, 2, 3)
    assert lab.apply().by_rank()[3] == ["done", "ran"]


@pytest.mark.slow
def test_the_run_still_follows_a_rerun_setup_that_failed_at_first(lab):
    lab.edit(setup="! rm ~/go 2>/dev/null", run="echo $PWD", envs={"PATH": "/opt/bin:/bin"})
    assert lab.apply().by_rank()[0] == ["/home/muster/sky_workdir"]
    tell(lab, 1)
    lab.apply("--rerun", "setup", code=1)
    assert lab.planned() == {"train.setup": "setup", "train.run": "run"}
