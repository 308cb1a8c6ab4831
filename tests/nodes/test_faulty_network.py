"""A real sshd behind a link that resets, stalls and lags, reached through Paramiko and through OpenSSH."""

import contextlib
import hashlib
import os
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from muster.engine.agent import commands, configuration, installation, logs, steps
from muster.engine.nodes import node_scripts
from muster.engine.nodes.access import Access, Limits, Unreachable
from muster.engine.nodes.logins import Logins
from muster.engine.nodes.node import Node
from muster.engine.nodes.sources import Source
from muster.engine.state.model import Host, Machine, Member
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
            access = Access("lineage", own.key.read_text(), Limits(login_timeout, silence, 60, 300, 4 << 20), *shared)
            node = Node(member, access, Capabilities(), None, is_relay=False)
            cleanup.callback(node.close)
            return node, link

        yield reach


def configure(node):
    node.call(configuration.configure, "train", "", "", node.offer(Source.of_value([])))


def pipe(node, script, data):
    def once():
        chunks, sent = [], node.offer(Source.of_bytes(data))
        node.stream(lambda _, chunk: chunks.append(chunk), commands.pipe, script, sent)
        return b"".join(chunks)

    return node.persist(once)


def launch(node, script, step="run-1"):
    configure(node)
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
        launch(node, f"echo ran >> ~/count; seq {count} # {seeded.randbytes(1500).hex()}")
    link.faults += [Fault("reset", "down", seeded.randrange(40_000, 120_000)) for _ in range(resets)]
    assert followed(node) == ("exited 0", numbers(count))
    assert (link.faults, (own.home("a") / "count").read_text()) == ([], "ran\n")


@pytest.mark.slow
@both_clients
@pytest.mark.parametrize("kind", ["reset", "stall"])
def test_a_log_that_is_cut_just_before_its_end_does_not_pass_for_whole(reach, client, kind):
    node, link = reach(client, silence=SILENCE)
    launch(node, "head -c 3000000 /dev/zero")
    followed(node)
    chunks = []

    def slowly(_, chunk):
        chunks.append(chunk)
        time.sleep(0.02)

    link.faults.append(Fault(kind, "down", 2_985_000))
    with pytest.raises(ConnectionFailed):
        node.stream(slowly, logs.follow, "run-1", 0, False)
    assert 0 < len(b"".join(chunks)) < 3_000_000


@pytest.mark.slow
@both_clients
def test_a_silent_stall_in_a_log_is_followed_on_from_the_same_byte(reach, client):
    node, link = reach(client, silence=SILENCE)
    launch(node, "seq 100000")
    link.faults += [Fault("stall", "down", 200_000) for _ in range(sized(1, 2))]
    assert (followed(node), link.faults) == (("exited 0", numbers(100_000)), [])


@pytest.mark.slow
@pytest.mark.parametrize("after", [3500, 100_000, 2_000_000], ids=["opening a session", "installing", "writing"])
def test_no_wait_of_paramikos_outlasts_a_stall(reach, after):
    node, link = reach("paramiko", silence=SILENCE)
    payload = random.Random(1).randbytes(8 << 20)
    link.faults.append(Fault("stall", "up", after))
    configure(node)
    # With buffers smaller than the window, it is the socket that blocks.
    node.router.route.connection.link._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 16)
    link.connections[-1]._ends[0].setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    digest = pipe(node, "md5sum", payload)
    assert (digest.split()[0].decode(), link.struck) == (hashlib.md5(payload).hexdigest(), 1)


@pytest.mark.slow
def test_an_installation_that_stalls_under_openssh_is_begun_again(reach):
    node, link = reach("openssh", silence=SILENCE)
    link.faults.append(Fault("stall", "up", 100_000))
    assert (node.facts.home, link.struck) == ("/home/muster", 1)


def test_a_server_that_refuses_sessions_is_named(reach):
    node, _ = reach("paramiko", login_timeout=0.1, settings=["MaxSessions 0"])
    with pytest.raises(Unreachable):  # the first try does not wait to be told
        node.connect()
    with pytest.raises(Unreachable, match="SSH session refused"):
        node.connect()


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


@both_clients
def test_every_byte_of_an_argument_arrives(reach, own, client):
    node, _ = reach(client)
    odd = bytes(range(256)) + "é\N{SNOWMAN}'".encode()
    node.call(configuration.finish, os.fsdecode(odd))
    assert (own.home("a") / node.folder / "configured").read_bytes() == odd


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
        node.call(steps.stop, "run-1", "cancelled")
        assert status.result().kind == "cancelled"
    assert len(link.connections) == before


@both_clients
def test_another_stage_neither_breaks_a_busy_connection_nor_fails_on_a_closed_one(reach, own, client):
    node, link = reach(client, settings=["MaxSessions 1"])
    configure(node)
    other_stage = Node(node.member, node._access, node.capabilities, None, is_relay=False)
    output, is_up = [], threading.Event()

    def on_output(descriptor, data):
        output.append(data) if descriptor == 1 else is_up.set()

    def run(script):
        return node.stream(on_output, commands.execute, script, "")

    with ThreadPoolExecutor() as pool:
        status = pool.submit(run, "echo up >&2; until [[ -e ~/go ]]; do sleep 0.1; done; printf done")
        try:
            assert is_up.wait(120)
            other_stage.connect()
            other_stage.release()
        finally:
            (own.home("a") / "go").touch()
        assert (status.result(), b"".join(output)) == (0, b"done")
    other_stage.close()
    before = len(link.connections)
    assert (run("true"), len(link.connections)) == (0, before + 1)


@pytest.mark.slow
@pytest.mark.parametrize("has_locks", [True, False], ids=["with locks", "without locks"])
def test_a_second_stop_leaves_the_grace_period_to_the_first(reach, own, lab, has_locks):
    """`cancel`, an apply that follows the job, and the gang itself all stop each rank."""
    node, _ = reach("paramiko")
    node.connect()
    if not has_locks:
        source = own.home("a") / node.folder / "agent" / installation.version() / "steps.py"
        source.write_text(source.read_text().replace("fcntl.flock(lock,", "fcntl.flock(1 << 20,"))
        for agent in lab.node_processes("resident.serve"):
            agent.kill()
    saving = "(: >~/saving; sleep 2) && echo saved"
    launch(node, f"trap '{saving}; exit' TERM; (: >~/up; exec sleep 999) & wait")
    eventually((own.home("a") / "up").exists)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(node.call, steps.stop, "run-1", "cancelled")
        eventually((own.home("a") / "saving").exists)
        assert (own.home("a") / node.folder / "steps/run-1/stopping").is_symlink() != has_locks
        node.call(steps.stop, "run-1", "stopped")
        first.result()
    assert followed(node) == ("cancelled", ["saved"])


@pytest.mark.slow
def test_new_keys_in_mid_stream(reach):
    """sshd asks for them in the quick form. In the long one Paramiko does, as it will after each 512 MiB."""
    node, link = reach("paramiko", settings=[f"RekeyLimit {sized('256K', '4G')}", "ClientAliveInterval 5"])
    configure(node)
    payload = random.Random(1).randbytes(1 << 20) * sized(8, 600)
    echoed = pipe(node, "cat", payload)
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
