"""Real nodes that are full, locked, odd, noisy, rebooted or dead."""

import contextlib
import hashlib
import os
import random
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.faults.trial_size import sized
from tests.support.faulty_link import Fault
from tests.support.lab import eventually
from tests.support.own_hosts import OwnHosts

UNTIL_TOLD = "until [[ -e ~/go ]]; do sleep 0.1; done"
FILL = "cat /dev/zero > ~/ballast"


@pytest.fixture
def own(lab, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    return OwnHosts(lab)


def on_hosts(lab, hosts="a", **keys):
    lab.spec(resources={"cloud": "ssh"}, hosts=list(hosts), **keys)


def small_home(megabytes=4):
    return ("--size", str(megabytes << 20), "--tmpfs", "/home/muster")


def test_a_reboot_repeats_a_setup_within_the_same_apply_and_loses_a_job(lab, own):
    def reboot_when_asleep():
        eventually(lambda: "sleep 999" in own.commands("a"))
        endpoint = own.boot("a").endpoint()
        link.target = (endpoint.address, endpoint.port)

    with own.add_behind_link("a") as link:
        lab.write("cfg", "back")
        setup = "echo >> ~/tries; (($(wc -l < ~/tries) > 1)) || exec sleep 999; cat /tmp/cfg"
        on_hosts(
            lab, file_mounts={"/tmp/cfg": "cfg"}, setup=setup, run="echo >> ~/runs; touch ~/running; exec sleep 999"
        )
        applying = lab.start("apply", "train.yaml", "-y")
        reboot_when_asleep()
        eventually((own.home("a") / "running").exists)
        reboot_when_asleep()
        result = lab.finish(applying, code=1)
    assert result.by_rank() == {0: ["back"]}
    assert "Rank 0 of train was lost" in result.err
    assert [(own.home("a") / name).read_text() for name in ("tries", "runs")] == ["\n\n", "\n"]


def test_a_full_disk_is_named_repeats_nothing_and_can_be_fixed(lab, own):
    own.add("a", mounts=small_home())
    count = own.home("a").parent / "count"
    lab.write("code/big", "x" * (5 << 20))
    on_hosts(
        lab, workdir="code", setup=f"echo ran >> /home/count; [[ -e /home/once ]] || {{ touch /home/once; {FILL}; }}"
    )
    assert "No space left on device" in lab.apply(code=1).err

    lab.write("code/big", "smaller")
    failed = lab.apply(code=1).err
    assert "setup exited 1" in failed and "disk was full" in failed
    assert "No space left on device" in lab.apply(code=1).err
    assert "No space left on device" in lab.shell("echo", code=1).err
    assert count.read_text() == "ran\n"

    lab.run("ssh", "train", "--", "rm ~/ballast")
    lab.edit(run=f"cat big; echo; {FILL}; exit 0")
    result = lab.apply()
    assert (result.by_rank()[0][0], "job 1 succeeded" in result.out) == ("smaller", True)


@pytest.mark.slow
def test_with_no_client_a_rank_that_filled_its_disk_still_stops_its_gang(lab, own):
    own.add("a")
    own.add("b", mounts=small_home())
    on_hosts(lab, "ab", detach=True, run=f"((MUSTER_NODE_RANK)) || sleep 999; {UNTIL_TOLD.replace('~', '')}; {FILL}")
    lab.apply()
    eventually(lambda: "sleep 999" in own.commands("a"))
    (own.home("b").parent.parent / "go").touch()
    eventually(lambda: "sleep 999" not in own.commands("a"))
    job = lab.status()["job"]
    assert (job["status"], job["exit_code"]) == ("failed", 1)


@pytest.mark.slow
def test_a_read_only_target_with_no_sudo_is_named_and_what_needs_no_rights_works(lab, own):
    own.add("a", mounts=("--tmpfs", "/frozen", "--remount-ro", "/frozen"))
    lab.write("f", "content")
    for target, said in {"/frozen/f": "/frozen is not writable", "/frozen/new/f": "Cannot make /frozen/new"}.items():
        on_hosts(lab, file_mounts={target: "f"}, run="echo ran")
        failed = lab.apply(code=1)
        assert (said in failed.err, "sudo does not help" in failed.err, failed.by_rank()) == (True, True, {})
    on_hosts(lab, file_mounts={"~/f": "f"}, run="sudo -n true 2>/dev/null || cat ~/f")
    assert lab.apply().by_rank() == {0: ["content"]}


def test_login_shells_that_are_noisy_or_not_bash(lab, own):
    noise = "printf 'Welcome\\0\\36'; echo motd >&2; sleep 444 &\ntrap 'echo Bye; echo Bye >&2' EXIT\n"
    own.add("a", shell="/home/noisy")
    noisy = own.home("a").parent / "noisy"
    noisy.write_text(f'#!/bin/sh\n{noise}sh "$@"\n')
    noisy.chmod(0o755)
    others = [shutil.which(name) for name in ("sh", "zsh", "tcsh", "fish")]
    others = {os.path.basename(shell): shell for shell in others if shell}  # noqa: PTH119
    for name, shell in others.items():
        own.add(name, shell=shell, mounts=("--ro-bind", shell, shell))
    own.add("b")
    (own.home("b") / ".bashrc").write_text("echo Welcome; echo motd >&2; set -C; alias cat=cat; cd /\n")
    lab.write("code/f", "content")
    on_hosts(lab, ["a", *others, "b"], workdir="code", setup="true", run="[[ -f f ]] && cat f")
    result = lab.apply()
    assert result.by_rank() == {rank: ["content"] for rank in range(len(others) + 2)}
    assert "Welcome" not in result.all and "Bye" not in result.all and "motd" not in result.all


@pytest.mark.slow
def test_a_small_sync_on_a_slow_link_is_not_taken_for_silence(lab, own):
    with own.add_behind_link("a") as link:
        on_hosts(lab, envs={"MUSTER_SILENCE_TIMEOUT": 12})
        lab.apply()
        (lab.project / "data").write_bytes(data := random.Random(1).randbytes(1_000_000))
        lab.edit(file_mounts={"~/data": "data"})
        link.bandwidth = 70e3
        link.faults.append(unsent := Fault("reset", "up", 2 * len(data)))  # which a second try would reach
        lab.apply()
    assert ((own.home("a") / "data").read_bytes(), link.faults) == (data, [unsent])


@pytest.mark.slow
def test_a_login_shell_that_refuses_is_quoted(lab, own):
    own.add("a")
    on_hosts(lab, envs={"MUSTER_SSH_TIMEOUT": 1})
    lab.apply()
    (own.home("a") / ".bashrc").write_text("echo Please log in as ubuntu; exit 142\n")
    assert "It said: Please log in as ubuntu" in lab.shell("true", code=1).err


@pytest.mark.slow
def test_a_script_that_uses_apt_waits_for_its_lock(lab, own):
    own.add("a")
    (own.home("a").parent.parent / "var/cache/apt/archives/partial").mkdir(parents=True)
    take = "import fcntl; fcntl.lockf(f := open('/var/cache/apt/archives/lock', 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    hold = f"{take}; print(flush=True); input()"
    command = [shutil.which("ssh"), "-F", own.folder / "config", "-i", own.key]
    command += ["-o", f"UserKnownHostsFile={own.folder}/known_hosts", "a", f'python3 -c "{hold}"']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        on_hosts(lab, setup=f'/usr/bin/python3 -c "{take}" && echo as apt-get does')
        applying = lab.start("apply", "train.yaml", "-y", bufsize=0)
        assert any(b"waiting up to 300 seconds for another apt" in line for line in iter(applying.stdout.readline, b""))
        holder.communicate(b"\n")
    assert lab.finish(applying).by_rank() == {0: ["as apt-get does"]}


@pytest.mark.slow
def test_scripts_that_read_stdin_leave_daemons_or_print_bytes_that_are_no_text(lab, own):
    own.add("a")
    daemon = "(while sleep 0.1; do echo chatter; done) &"
    every_byte = bytes(range(256)) * 64
    (lab.project / "bytes").write_bytes(every_byte)
    setup = "read -r line; cat; echo setup read ${line:-nothing}\nsleep 444 &"
    run = "cat\nprintf 'a\\377\\0b \\342\\202\\254\\n'; cat ~/bytes; echo; echo end\nsleep 555 &"
    on_hosts(lab, file_mounts={"~/bytes": "bytes"}, setup=setup, run=run)
    lines = lab.apply().by_rank()[0]
    assert [*lines[:2], lines[-1]] == ["setup read nothing", "a\ufffd\0b €", "end"]
    assert {"sleep 444", "sleep 555"} <= set(own.commands("a"))
    assert "[rank 0] end\n" in lab.run("logs", "train", env={"PYTHONIOENCODING": "latin-1"}).out

    script = f"cat; cat ~/bytes; cat ~/bytes | tr -d '\\0' >&2; {daemon} exit 255"
    with lab.start("exec", "train", "--", "bash", "-c", script) as executing:
        out, err = executing.communicate(timeout=120)
    assert (executing.returncode, out.replace(b"chatter\n", b"")) == (1, every_byte)
    assert b"exited 255" in err
    assert every_byte.replace(b"\0", b"") in err


@pytest.mark.slow
def test_a_flood_of_output_arrives_whole_in_bounded_memory(lab):
    def digest_and_peak(*words):
        digest, peak, size = hashlib.md5(), 0, 0
        with lab.start(*words, stderr=subprocess.DEVNULL) as process:
            watched = psutil.Process(process.pid)
            for line in process.stdout:
                if line.startswith(b"[rank 0] "):
                    digest.update(payload := line[9:-1])
                    if (size + len(payload)) >> 20 > size >> 20:
                        with contextlib.suppress(psutil.Error):
                            peak = max(peak, watched.memory_info().rss)
                    size += len(payload)
        print(f"{words[0]}: {size} bytes, peak {peak >> 20} MiB")
        assert (process.returncode, size) == (0, total)
        return digest.hexdigest(), peak

    block = random.Random(1).randbytes(1 << 19).hex().encode()
    (lab.project / "block").write_bytes(block)
    blocks = sized(64, 512)
    total, expected = 2 * blocks * len(block), hashlib.md5()
    for _ in range(2 * blocks):
        expected.update(block)
    many = f"for n in $(seq {blocks}); do cat block; done"
    flood = f"((MUSTER_NODE_RANK)) || {{ {many} | fold -b -w 4096; echo; {many}; }}"  # in lines, and then in one
    lab.spec(num_nodes=2, workdir=".", run=flood)
    for words in (["apply", "train.yaml", "-y"], ["exec", "train", "--", "bash", "-c", flood]):
        digest, peak = digest_and_peak(*words)
        assert (digest, peak < 150 << 20) == (expected.hexdigest(), True)


@pytest.mark.slow
def test_one_dead_node_is_named_while_the_others_finish_their_setup(lab, own):
    names = [f"h{number}" for number in range(sized(3, 32))]
    for name in names:
        own.add(name)
    lab.write("code/f", "1")
    on_hosts(lab, names, workdir="code", envs={"MUSTER_SSH_TIMEOUT": sized(2, 30)})
    lab.apply()
    lab.write("code/f", "2")
    lab.edit(setup="cat f", run="echo ran")
    with own.frozen(names[1]):
        failed = lab.apply(code=1)
    assert failed.by_rank() == {rank: ["2"] for rank in range(len(names)) if rank != 1}
    assert (failed.err.count("cannot be reached"), "Rank 1 (h1" in failed.err) == (1, True)
    assert lab.apply().by_rank() == {rank: ["2", "ran"] if rank == 1 else ["ran"] for rank in range(len(names))}


@pytest.mark.slow
def test_odd_text_stays_text_and_a_mount_writes_only_in_its_target(lab, own):
    own.add("a")
    home, outside = own.home("a"), own.home("a") / "outside"
    outside.mkdir()
    names = ["-rf", "back\\slash", "new\nline", "cr\r", "* ?", "$(touch pwned)", "a'b\"c", "数据", "]=1 [x"]
    for name in (*names, "linked", "hard"):
        (lab.project / "code").mkdir(exist_ok=True)
        (lab.project / "code" / name).write_bytes(f"{name}\r\n".encode())
    text = "$(touch ~/pwned) `touch ~/pwned` '\"\\\n!x"
    mounts = {"/tmp/it's $(touch pwned) -x": "code", "~/-a b": "code"}
    run = 'printf %s "$TEXT" > ~/env; printf %s "$SECRET" > ~/secret'
    on_hosts(lab, file_mounts=mounts, envs={"TEXT": text}, secrets={"SECRET": None}, run=run)
    lab.env["SECRET"] = text
    lab.apply()
    assert [(home / name).read_text() for name in ("env", "secret")] == [text, text]
    targets = [home / "-a b", home.parent.parent / "tmp/it's $(touch pwned) -x"]
    assert all((target / name).read_bytes() == f"{name}\r\n".encode() for name in names for target in targets)

    for name in ("linked", "hard"):
        (outside / name).write_text("untouched")
        (home / "-a b" / name).unlink()
        lab.write(f"code/{name}", "changed")
    (home / "-a b/linked").symlink_to("../outside/linked")
    (home / "-a b/hard").hardlink_to(outside / "hard")
    (lab.project / "code/door").symlink_to("../outside")
    assert "own version of ~/-a b/hard, ~/-a b/linked." in lab.apply(code=1).err
    lab.apply("--allow-overwrite")
    assert (home / "-a b/linked").read_text() == "changed"

    lab.write("more/planted", "")
    lab.edit(file_mounts=mounts | {"~/-a b/door/deeper": "more"})
    lab.apply()
    assert (home / "-a b/door/deeper/planted").exists()
    assert {path.name: path.is_file() and path.read_text() for path in outside.iterdir()} == {
        "linked": "untouched",
        "hard": "untouched",
    }
    assert not list(home.parent.parent.rglob("pwned"))


def test_a_node_without_python_is_sent_one_which_the_job_does_not_see(lab, own):
    pythons = {path.resolve() for folder in ("/usr/bin", "/usr/local/bin") for path in Path(folder).glob("python3*")}
    hidden = [path for path in pythons if path.exists() and path.is_relative_to("/usr")]
    own.add("a", mounts=tuple(word for path in hidden for word in ("--ro-bind", "/dev/null", str(path))))
    lab.write("cfg", "arrived")
    run = "cat ~/cfg; echo; readlink ~/.muster/*/*/agent/v*/muster-agent; [[ $PATH != */agent/* ]]"
    on_hosts(lab, file_mounts={"~/cfg": "cfg"}, run=run)
    arrived, interpreter = lab.run("apply", "train.yaml", "-y").by_rank()[0]
    assert arrived == "arrived" and "/agent/python/bin/python3" in interpreter
    lab.run("destroy", "train", "-y")
    eventually(lambda: own.commands("a") == [])
    assert not (own.home("a") / ".muster").exists()
