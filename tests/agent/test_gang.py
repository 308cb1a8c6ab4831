"""The agents of a gang watch each other, and relay calls, with a stand-in for ssh between them."""

import contextlib
import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from muster.engine.agent import configuration, gang, installation, steps
from muster.engine.agent.messages import request
from muster.engine.nodes import node_scripts
from muster.engine.nodes.connection import NotRelayed
from muster.engine.nodes.sources import Source
from muster.engine.state.keys import KeyPair
from tests.support.agent import PipedAgent
from tests.support.lab import command_line, eventually

STEP, TIMEOUT = "run-1", 1
UNTIL_TOLD = "until [[ -e ~/go ]]; do sleep 0.02; done"
# The nodes see each other's processes, so one's stop would end all that have the run's variable.
SLEEP = "exec env -u LC_MUSTER_STEP sleep 999"
# The nodes share a home. A file in it named for a peer holds ssh's complaint of that peer.
SSH = 'peer=${*: -2:1}; [[ ! -e ~/$peer ]] || { cat ~/"$peer" >&2; exit 255; }; exec bash -c "${*: -1}"'
SILENT, DENIED = "Connection timed out", "Permission denied (publickey)."


def new_key():
    return KeyPair(Ed25519PrivateKey.generate())


@contextlib.contextmanager
def chain_of(count, root, python=None):
    """Yields agents of which each is the parent of the next."""
    key = new_key()
    with contextlib.ExitStack() as cleanup:
        agents = [cleanup.enter_context(PipedAgent(root, python, name=f"n{rank}")) for rank in range(count)]
        for agent in agents:
            agent.stand_in(ssh=SSH)
            agent.node.call(configuration.configure, "train", "", key.private(), agent.node.offer(Source.of_value([])))
        yield agents


def launch(agents, *scripts):
    names = [agent.folder.name for agent in agents]
    for rank, (agent, script) in enumerate(zip(agents, scripts, strict=True)):
        place = gang.Place(names[rank - 1] if rank else None, names[rank + 1 : rank + 2], TIMEOUT)
        node_scripts.launch(agent.node, STEP, script, "", [], [request(gang.watch, STEP, place)])


def status_of(agent):
    return str(agent.node.call(steps.status, STEP))


def verdicts(agents):
    return [eventually(lambda agent=agent: agent.node.call(gang.verdict, STEP)) for agent in agents]


def let_go_once_asleep(*agents):
    for agent in agents:
        eventually(lambda agent=agent: "sleep 999" in map(command_line, agent.processes()))
    (agents[0].home / "go").touch()


def cut_off(agent, complaint):
    """Ends the node's agent, and turns ssh away from it. Its step runs on."""
    (agent.home / agent.folder.name).write_text(complaint)
    agent.node.close()
    (agent.folder / "agent" / installation.version() / "keep.sh").unlink()
    for process in agent.residents():
        process.kill()


def test_one_ranks_failure_stops_those_above_and_below_it(tmp_path, python):
    with chain_of(3, tmp_path, python) as agents:
        launch(agents, SLEEP, f"{UNTIL_TOLD}; exit 3", SLEEP)
        let_go_once_asleep(agents[0], agents[2])
        eventually(lambda: [*map(status_of, agents)] == ["stopped", "exited 3", "stopped"])


def test_every_rank_hears_of_success_but_only_once_all_have_succeeded(tmp_path):
    with chain_of(3, tmp_path) as agents:
        launch(agents, "true", "true", UNTIL_TOLD)
        eventually(lambda: [*map(status_of, agents)] == ["exited 0", "exited 0", "running"])
        assert [agent.node.call(gang.verdict, STEP) for agent in agents] == ["", "", ""]
        (agents[0].home / "go").touch()
        assert verdicts(agents) == ["succeeded"] * 3


@pytest.mark.parametrize("lost", [0, 1], ids=["parent", "child"])
def test_a_peer_that_falls_silent_as_soon_as_it_has_started_stops_the_job(tmp_path, lost):
    with chain_of(2, tmp_path) as agents:
        launch(agents, SLEEP, SLEEP)
        survivor = agents[1 - lost]
        eventually((survivor.folder / f"steps/{STEP}/met.n{lost}").exists)
        cut_off(agents[lost], SILENT)
        eventually(lambda: status_of(survivor) == "stopped")
        assert f"n{lost} has not answered" in (survivor.folder / f"steps/{STEP}/log").read_text()


@pytest.mark.parametrize("complaint", [SILENT, DENIED], ids=["never met", "turns the login down"])
def test_a_peer_that_may_be_well_stops_nothing(tmp_path, complaint):
    with chain_of(2, tmp_path) as (head, child):
        head.stand_in(ssh=f"[[ ${{*: -2:1}} != n1 ]] || echo >>~/tries\n{SSH}")
        (head.home / "tries").touch()
        if complaint == SILENT:
            (head.home / "n1").write_text(complaint)
        launch([head, child], SLEEP, SLEEP)
        if complaint == DENIED:
            eventually((head.folder / f"steps/{STEP}/met.n1").exists)
            cut_off(child, complaint)
        eventually(lambda: len((head.home / "tries").read_text()) >= 8)  # whose pauses add up to twice the timeout
        assert status_of(head) == "running"


def test_a_child_that_has_finished_and_gone_is_not_missed_by_the_next_agent(tmp_path):
    with chain_of(2, tmp_path) as (head, child):
        launch([head, child], UNTIL_TOLD, "until [[ -e ~/met ]]; do sleep 0.02; done")
        eventually((head.folder / f"steps/{STEP}/met.n1").exists)
        (head.home / "met").touch()
        eventually((head.folder / f"steps/{STEP}/report.n1").exists)
        cut_off(child, SILENT)
        for process in head.residents():
            process.kill()
        (head.home / "go").touch()
        assert verdicts([head]) == ["succeeded"]


def test_a_finished_rank_that_could_never_dial_its_parent_does_not_take_it_for_lost(tmp_path):
    with chain_of(2, tmp_path) as (head, child):
        head.stand_in(ssh=f"[[ ${{*: -2:1}} != n0 ]] || echo >>~/tries\n{SSH}")
        (head.home / "n0").write_text(SILENT)
        (head.home / "tries").touch()
        launch([head, child], SLEEP, UNTIL_TOLD)
        eventually((child.folder / f"steps/{STEP}/met.n0").exists)
        (head.home / "go").touch()
        eventually(lambda: len((head.home / "tries").read_text()) >= 8 or child.node.call(gang.verdict, STEP))
        assert child.node.call(gang.verdict, STEP) == ""


def test_a_watch_outlasts_a_record_that_cannot_be_read_for_a_while(tmp_path):
    with chain_of(2, tmp_path) as (head, child):
        launch([head, child], f"{UNTIL_TOLD}; exit 3", SLEEP)
        (unreadable := head.folder / f"steps/{STEP}/report").mkdir()
        head.node.call(gang.await_verdict, "run-2", 1.5, "absent")  # in which the watch has a look
        unreadable.rmdir()
        (head.home / "go").touch()
        assert verdicts([head, child]) == ["failed"] * 2


def test_a_newer_agent_takes_over_a_running_gang(tmp_path, monkeypatch):
    with chain_of(2, tmp_path) as agents:
        launch(agents, f"echo >>~/starts; {SLEEP}", f"{UNTIL_TOLD}; exit 3")
        home, older = agents[0].home, installation.version()
        eventually((home / "starts").exists)
        newer = {**installation._sources(), "~added.py": b""}  # in the order of the names
        monkeypatch.setattr(installation, "_sources", lambda: newer)
        monkeypatch.setattr(installation, "version", installation.version.__wrapped__)
        for agent in agents:
            agent.node.close()
            assert status_of(agent) == "running"
        for agent in agents:
            assert len(list((agent.folder / "agent").iterdir())) == 2
            (agent.folder / "agent" / older / "keep.sh").unlink()
        for agent in agents:
            for process in agent.residents():
                if older in str(command_line(process)):
                    process.kill()
        let_go_once_asleep(agents[0])
        eventually(lambda: [*map(status_of, agents)] == ["stopped", "exited 3"])
        assert (home / "starts").read_text() == "\n"


def test_a_call_and_its_pieces_pass_down_two_relays_which_install_the_agent(tmp_path, python):
    with chain_of(3, tmp_path, python) as (head, _, last):
        last.node.close()
        shutil.rmtree(last.folder / "agent")
        reads = []
        peers = Source.of_value([configuration.Peer("x" * (3 << 20), 0, "127.0.0.1", 1, "user", False)])
        counted = Source(peers.id, peers.size, lambda *place: reads.append(place) or peers.read(*place))
        key = (head.folder / "peer_key").read_text()
        configuring = request(configuration.configure, "train", "", key, head.node.offer(counted))
        for hops in (["n1", "n2"], ["n1"]):
            head.node.router.call(head.node.router.route.connection, hops, [configuring]).result()
        assert (last.folder / "ssh_config").stat().st_size > 3 << 20
        assert len(reads) == len(set(reads)) == 4


def test_a_machine_without_the_clusters_key_gets_no_call(tmp_path):
    with chain_of(2, tmp_path) as (head, stranger):
        (stranger.folder / "peer_key").write_text(new_key().private())
        finishing = [request(configuration.finish, "id")]
        with pytest.raises(NotRelayed, match="Another machine"):
            head.node.router.call(head.node.router.route.connection, ["n1"], finishing).result()
        assert not (stranger.folder / "configured").exists()
