"""A real sshd behind a link that resets, stalls and lags, reached through Paramiko and through OpenSSH."""

import base64
import contextlib
import hashlib
import os
import random
import shlex
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from muster.engine.nodes import footprint, node_scripts
from muster.engine.nodes.access import Access, Unreachable
from muster.engine.nodes.logins import Logins
from muster.engine.nodes.node import Node
from muster.engine.state.model import Host, Machine, Member
from muster.schemas.diagnostics import MusterError
from muster.schemas.spec import SshHost
from muster.stacks.machines import Endpoint, Shape, SshRoute
from muster.stacks.provider import Capabilities
from muster.stacks.transport.fabric_connection import FabricConnection
from muster.stacks.transport.link import ConnectionFailed
from tests.support.faults.trial_size import sized
from tests.support.faulty_link import Fault, FaultyLink
from tests.support.lab import eventually
from tests.support.own_hosts import OwnHosts

SILENCE = 4  # for tests of stalls alone: on a busy machine, a healthy link can be silent for that long
both_clients = pytest.mark.parametrize("client", ["paramiko", "openssh"])


@pytest.fixture
def own(lab, monkeypatch):
    for name in ("XDG_CACHE_HOME", "HOME"):
        monkeypatch.setenv(name, lab.env[name])
    return OwnHosts(lab)


@pytest.fixture
def reach(own):
    with contextlib.ExitStack() as cleanup:

        def reach(client, login_timeout=60, silence=60, **quirks):
            link = cleanup.enter_context(own.add_behind_link("a", **quirks))
            route = SshRoute(SshHost("a")) if client == "openssh" else None
            host = Host(Endpoint("muster", link.address, link.port, link.address, route=route))
            member = Member(0, "a", Machine("node", 0, 1, Shape("any"), "running", (host,), "a"), host)
            shared = (lambda _: True, lambda _: "", Logins())
            access = Access("lineage", own.key.read_text(), login_timeout, silence, 60, *shared)
            node = Node(member, access, Capabilities())
            cleanup.callback(node.close)
            return node, link

        yield reach


def launch(node, script, step="run-1"):
    node.call("configure", "", "", "", "", "")
    node_scripts.launch(node, step, script, "", [])


def followed(node, step="run-1"):
    lines = []
    status = node_scripts.follow(node, step, lambda text, _: lines.append(text))
    return str(status), lines


def numbers(count):
    return [str(number) for number in range(1, count + 1)]


@pytest.mark.slow
@both_clients
def test_resets_lose_and_double_nothing_however_many_there_are(reach, own, client):
    node, link = reach(client)
    resets, seeded = sized(25, 200), random.Random(1)
    count = resets * 20_000
    link.faults += [Fault("reset", "up", seeded.randrange(150_000)) for _ in range(sized(3, 15))]
    while link.faults:  # in the login, in the script, and between it and the answer
        launch(node, f"echo ran >> ~/count; seq {count}")
    link.faults += [Fault("reset", "down", seeded.randrange(40_000, 120_000)) for _ in range(resets)]
    assert followed(node) == ("exited 0", numbers(count))
    assert (link.faults, (own.home("a") / "count").read_text()) == ([], "ran\n")


@pytest.mark.slow
@both_clients
@pytest.mark.parametrize("kind", ["reset", "stall"])
def test_an_exit_status_that_overtakes_the_output_does_not_pass_for_its_end(reach, client, kind):
    node, link = reach(client, silence=SILENCE)
    launch(node, "head -c 3000000 /dev/zero")
    followed(node)
    chunks = []

    def slowly(chunk):
        """With the window full, the log's end waits in sshd, which sends the status ahead of it."""
        chunks.append(chunk)
        time.sleep(0.02)

    link.faults.append(Fault(kind, "down", 2_985_000))
    with pytest.raises(ConnectionFailed):
        node.stream("follow", "run-1", "0", "", on_stdout=slowly, on_stderr=len)
    assert 0 < len(b"".join(chunks)) < 3_000_000


@pytest.mark.slow
@both_clients
def test_a_silent_stall_in_a_log_is_followed_on_from_the_same_byte(reach, client):
    node, link = reach(client, silence=SILENCE)
    launch(node, "seq 100000")
    link.faults += [Fault("stall", "down", 200_000) for _ in range(sized(1, 2))]
    assert (followed(node), link.faults) == (("exited 0", numbers(100_000)), [])


@pytest.mark.slow
@pytest.mark.parametrize("after", [0, 100, 100_000], ids=["opening a session", "exec", "writing"])
def test_no_wait_of_paramikos_outlasts_a_stall(reach, after):
    node, link = reach("paramiko", silence=SILENCE)
    node.call("configure", "", "", "", "", "")  # which ends its shell
    # With buffers smaller than the window, it is the socket that blocks.
    node._connection.link._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    link.connections[0]._ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    payload = random.Random(1).randbytes(8 << 20)
    link.faults.append(Fault("stall", "up", after))
    digest = node.call("pipe", "md5sum", stdin=[payload])
    assert (digest.split()[0].decode(), link.struck) == (hashlib.md5(payload).hexdigest(), 1)


@pytest.mark.slow
def test_a_login_that_stalls_or_breaks_is_not_taken_for_a_denied_key(reach, own):
    node, link = reach("paramiko")

    def outcome(fault):
        link.faults[:] = [fault]
        try:
            FabricConnection(node.member.host.endpoint, own.key.read_text(), None, timeout=5, silence=1).close()
        except ConnectionFailed as problem:
            return problem.summary
        return "in"

    outcomes = [outcome(Fault("hang_up", "up", after)) for after in range(0, 4000, sized(100, 10))]
    assert outcomes[-1] == "in"
    assert "SSH connection dropped" in outcomes and "SSH key denied" not in outcomes
    link.faults[:] = [counting := Fault("reset", "up", 1 << 20)]
    with socket.create_connection((link.address, link.port)) as probe, probe.makefile("rb") as answer:
        probe.sendall(b"SSH-2.0-probe\r\n")
        greeting = len(answer.readline()) + 4 + int.from_bytes(answer.read(4))
    assert counting.after < 1 << 20
    assert outcome(Fault("stall", "down", greeting + 10)) == "SSH timed out"  # in the key exchange


def test_a_call_that_was_cut_short_does_not_run(reach, own):
    node, link = reach("paramiko")
    node.connect()
    shell = node._connection._idle
    real = shell.exchange

    def cutting(chunks, *rest, last):
        real([b"".join(chunks).removesuffix(b"2 </dev/null")], *rest, last=True)

    shell.exchange = cutting
    node.call("stop_step", "run-1", "cancelled-2")
    assert node.call("step_status", "run-1").split()[0] == b"cancelled-2"
    assert len(link.connections) == 2


def test_a_list_of_wanted_files_that_was_cut_short_removes_none(reach, own):
    node, link = reach("paramiko")
    paths = [f"/home/muster/{number:0200}" for number in range(1000)]
    footprint._claim(node, dict.fromkeys(paths, "made"))
    for path in paths:
        (own.home("a") / path.rpartition("/")[2]).mkdir()
    link.faults.append(Fault("reset", "up", 150_000))
    footprint._call(node, "release_paths", paths)
    eventually(lambda: not own.commands("a"))
    assert (len(list(own.home("a").glob("0*"))), link.struck) == (1000, 1)


@pytest.mark.slow
def test_a_stalled_upload_that_wakes_up_later_spoils_no_file(reach, own, lab):
    node, link = reach("paramiko", silence=SILENCE)
    files = {f"f{number:02}": random.Random(number).randbytes(700_000) for number in range(12)}
    for name, content in files.items():
        (lab.project / name).write_bytes(content)
    own.tool("tar", "-cf", lab.root / "files.tar", "-C", lab.project, "--transform=s,^,home/muster/,", *files)
    node.call("sync_prepare", "id", "", "record=('{}')")
    link.faults.append(Fault("stall", "up", 1_000_000))
    node.call("sync_extract", "id", stdin=[(lab.root / "files.tar").read_bytes()])
    node.call("sync_commit", "id")
    node.close()
    link.resume()
    eventually(lambda: not own.commands("a"))
    assert [name for name, content in files.items() if (own.home("a") / name).read_bytes() != content] == []
    assert link.struck == 1


def test_a_whole_sync_that_arrives_after_a_later_one_changes_nothing(reach, own, lab):
    node, _ = reach("paramiko")

    def sync(own_id, last_id):
        lab.write("f", own_id)
        own.tool("tar", "-cf", lab.root / "f.tar", "-C", lab.project, "--transform=s,^,home/muster/,", "f")
        packed = base64.b64encode((lab.root / "f.tar").read_bytes()).decode()
        node.call("sync_at_once", own_id, last_id, "record=('{}')", packed)

    for own_id, last_id in (("first", ""), ("second", "first"), ("second", "first")):
        sync(own_id, last_id)
    with pytest.raises(MusterError) as refused:
        sync("first", "")
    assert ("overtaken" in refused.value.diagnostics[0].detail, (own.home("a") / "f").read_text()) == (True, "second")


@both_clients
def test_every_byte_of_an_argument_arrives_and_one_shell_serves_all_calls(reach, client):
    node, _ = reach(client)
    odd = os.fsdecode(bytes(range(1, 256)) + "é\N{SNOWMAN}'".encode())
    assert node.call("in_turn", shlex.join(["printf", "%s", odd])) == os.fsencode(odd)
    (shell,) = {node.call("in_turn", "echo $$") for _ in range(3)}
    node.call("step_status", "run-1")  # which is not among those that keep it
    assert node.call("in_turn", "echo $$") != shell


@pytest.mark.slow
@both_clients
def test_a_dead_link_ends_in_an_error_that_names_the_rank(reach, client):
    node, link = reach(client, login_timeout=1, silence=SILENCE)
    launch(node, "sleep 999")
    link.is_dead = True
    link.stall()
    with pytest.raises(Unreachable, match="SSH timed out") as gone:
        followed(node)
    assert "Rank 0" in gone.value.diagnostics[0].detail


@pytest.mark.slow
def test_a_reader_that_pauses_and_a_job_that_is_quiet_are_no_stall(reach):
    silence = 12
    node, link = reach("paramiko", silence=silence)
    launch(node, f"seq 500000; sleep {2 * silence + 2}")
    lines = []

    def on_line(text, _):
        lines.append(text)
        if text == "1":
            time.sleep(silence + 1)

    assert node_scripts.follow(node, "run-1", on_line).ok
    assert (lines, len(link.connections)) == (numbers(500_000), 1)


@pytest.mark.slow
@both_clients
def test_a_slow_banner_and_a_long_one(reach, own, client):
    node, link = reach(client, settings=["Banner /etc/services"])
    link.banner_delay = sized(2, 20 if client == "paramiko" else 10)  # OpenSSH's limit is the user's ConnectTimeout
    assert (node.facts.home, len(link.connections)) == ("/home/muster", 1)


@both_clients
def test_sshds_limit_on_logins_is_waited_out(reach, client):
    node, link = reach(client, settings=["MaxStartups 1"])

    def take_the_only_place():
        squatter = socket.create_connection(link.target)
        return squatter if squatter.recv(4) == b"SSH-" else squatter.close()

    with ThreadPoolExecutor() as pool, eventually(take_the_only_place) as squatter:
        facts = pool.submit(lambda: node.facts)
        eventually(lambda: len(link.connections) >= 3)
        squatter.close()
        assert facts.result().home == "/home/muster"


@both_clients
def test_with_one_session_allowed_a_job_is_stopped_while_it_is_followed(reach, client):
    node, link = reach(client, settings=["MaxSessions 1"])
    launch(node, "echo up; sleep 999")
    with ThreadPoolExecutor() as pool:
        is_up = threading.Event()
        status = pool.submit(node_scripts.follow, node, "run-1", lambda *_: is_up.set())
        assert is_up.wait(120)
        before = len(link.connections)
        node.call("stop_step", "run-1", "cancelled")
        assert status.result().kind == "cancelled"
    assert len(link.connections) == before + 1


@both_clients
def test_another_stage_neither_breaks_a_busy_connection_nor_fails_on_a_closed_one(reach, own, client):
    node, link = reach(client, settings=["MaxSessions 1"])
    other_stage = Node(node.member, node._access, node.capabilities)
    output, is_up = [], threading.Event()

    def run(script):
        return node.stream("pipe", script, on_stdout=output.append, on_stderr=lambda data: data and is_up.set())

    with ThreadPoolExecutor() as pool:
        status = pool.submit(run, "echo up >&2; until [[ -e ~/go ]]; do sleep 0.1; done; printf done")
        try:
            assert is_up.wait(120)
            other_stage.connect()
            other_stage.release()
        finally:
            (own.home("a") / "go").touch()
        assert (status.result(), b"".join(output)) == (0, b"done")
    other_stage.disconnect()
    before = len(link.connections)
    assert (run("true"), len(link.connections)) == (0, before + 1)


@pytest.mark.slow
@pytest.mark.parametrize("quirk", [":", "flock() { return 127; }"], ids=["with flock", "without flock"])
def test_a_second_stop_leaves_the_grace_period_to_the_first(reach, own, quirk):
    """`cancel`, an apply that follows the job, and the gang itself all stop each rank."""
    node, _ = reach("paramiko")
    saving = "(: >~/saving; sleep 2) && echo saved"
    launch(node, f"trap '{saving}; exit' TERM; (: >~/up; exec sleep 999) & wait")
    eventually((own.home("a") / "up").exists)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(node.call, "in_turn", quirk, "stop_step run-1 cancelled")
        eventually((own.home("a") / "saving").exists)
        node.call("in_turn", quirk, "stop_step run-1 stopped")
        first.result()
    assert followed(node) == ("cancelled", ["saved"])


@pytest.mark.slow
def test_new_keys_in_mid_stream(reach):
    """sshd asks for them in the quick form. In the long one Paramiko does, as it will after each 512 MiB."""
    node, link = reach("paramiko", settings=[f"RekeyLimit {sized('256K', '4G')}", "ClientAliveInterval 5"])
    node.call("configure", "", "", "", "", "")
    payload = random.Random(1).randbytes(1 << 20) * sized(8, 600)
    echoed = node.call("pipe", "cat", stdin=[payload])
    assert hashlib.md5(echoed).digest() == hashlib.md5(payload).digest()
    assert len(link.connections) == 1


@pytest.mark.slow
def test_an_apply_through_200_ms_of_latency_with_resets_and_a_stall(lab):
    lab.spec(envs={"MUSTER_SILENCE_TIMEOUT": SILENCE})
    lab.apply()
    record = lab.node(0).folder / "boot.json"
    boot = msgspec.json.decode(record.read_bytes())
    real = (boot["endpoint"]["address"], boot["endpoint"]["port"])
    data = random.Random(1).randbytes(1 << 20)
    (lab.project / "data").write_bytes(data)
    lab.edit(workdir=".", setup="echo setup >> ~/count", run="echo run >> ~/count; md5sum data; seq 100000")
    with FaultyLink(real, round_trip=0.2, bandwidth=10e6) as link:
        boot["endpoint"] |= {"address": link.address, "port": link.port}
        record.write_bytes(msgspec.json.encode(boot))
        link.faults += [Fault("reset", "up", 800_000), Fault("stall", "down", 100_000), Fault("reset", "down", 200_000)]
        assert lab.apply().by_rank() == {0: [f"{hashlib.md5(data).hexdigest()}  data", *numbers(100_000)]}
        assert (link.faults, (lab.home(0) / "count").read_text()) == ([], "setup\nrun\n")
