"""The footprint on a static host, and leaving it."""

import subprocess

import pytest

from muster.engine.agent import footprint, installation, leave, signatures, ssh_files
from muster.engine.agent.messages import request
from muster.engine.nodes import footprint as client
from muster.engine.nodes.sources import Source
from muster.schemas.diagnostics import MusterError
from tests.support.agent import LINEAGE
from tests.support.lab import eventually


def sync(node, files):
    """Claims the files and their folders, and writes them as a sync does."""
    entries = {str(path.parent): footprint.MADE for path in files}
    entries |= {str(path): f"file:{signatures.digest_of(text.encode())}" for path, text in files.items()}
    node.call(footprint.claim, node.offer(Source.of_value(entries)))
    for path, text in files.items():
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)
        path.write_text(text)
    node.call(footprint.keep_only, node.offer(Source.of_value(entries)))


def contents(home):
    return {str(path.relative_to(home)): path.is_file() and path.read_text() for path in home.rglob("*")}


def test_only_what_muster_placed_goes_and_a_repeated_call_gets_the_same_answer(agent):
    node, home = agent.node, agent.home
    for name in ("dropped", "edited", "replaced"):
        (home / name).write_text("the user's")
    assert client.home_id(node) == client.home_id(agent.new_client())
    sync(node, {home / name: "one" for name in ("dropped", "edited", "replaced", "made/a b\n")})
    sync(node, {home / name: "two" for name in ("edited", "replaced", "made/a b\n")})
    assert (home / "dropped").read_text() == "the user's"
    (home / "edited").write_text("by a job")
    (agent.folder / "overwritten/then").mkdir(parents=True)
    (agent.folder / "overwritten/then/notes").write_text("saved")

    assert node.call_in_turn([request(leave.leave)] * 2) == [[str(home / "edited")]] * 2
    saved = f"muster-overwritten-{LINEAGE}-node"
    assert contents(home) == {
        **dict.fromkeys(("dropped", "replaced", "edited.before-muster"), "the user's"),
        **{"edited": "by a job", saved: False, f"{saved}/then": False, f"{saved}/then/notes": "saved"},
    }
    eventually(lambda: not agent.processes())  # though two logins are still open


def test_a_person_can_clean_a_host_that_was_never_configured(agent):
    agent.node.call(leave.prepare)
    agent.variables["MUSTER_BOOT_ID"] = "another kind of login"
    agent.new_client().connect()
    assert len(agent.residents()) == 2
    variables = agent.variables | {"MUSTER_STEP": f"{agent.folder}/execute.1"}
    daemon = subprocess.Popen(["sleep", "999"], env=variables, start_new_session=True)

    command = f"node=~/{agent.node.folder}; . $node/agent.sh && leave"
    subprocess.run(["bash", "-c", command], env=agent.variables, check=True)
    assert daemon.poll() is not None and contents(agent.home) == {}
    eventually(lambda: not agent.processes())


def test_a_leave_outlives_its_connection_and_can_be_repeated(agent):
    node, gate = agent.node, agent.bin / "gate"
    agent.stand_in(rm=f'[[ $2 != *.left-* ]] || until [[ -e {gate} ]]; do sleep 0.05; done; exec /bin/rm "$@"')
    node.expect(request(leave.leave))
    node.call(footprint.home_id)
    eventually(lambda: not agent.folder.exists())
    node.close()
    gate.touch()
    eventually(lambda: not agent.processes())
    assert contents(agent.home) == {}

    assert client.leave(node) == []
    eventually(lambda: not agent.processes())
    assert contents(agent.home) == {}


def test_files_that_nfs_keeps_open_go_once_the_agent_has_ended(agent):
    still_open = f"pgrep -f '^{agent.folder}/agent/{installation.version()}/muster-agent.*serve' >/dev/null"
    agent.stand_in(rm=f'/bin/rm "$@"; ! {still_open} || {{ mkdir "$2"; touch "$2/.nfs01"; exit 1; }}')
    assert agent.node.call(leave.leave) == []
    assert list(agent.home.rglob(".nfs01"))
    agent.node.close()
    eventually(lambda: not agent.processes())
    assert contents(agent.home) == {}


def test_what_cannot_be_removed_is_named_and_goes_at_the_next_try(agent):
    agent.node.call(ssh_files.admit, ["a key"])
    agent.stand_in(rm='[[ $2 != *.left-* ]] && exec /bin/rm "$@"', sudo="exit 1")
    with pytest.raises(MusterError, match=r"Cannot remove .*node\.left-"):
        agent.node.call(leave.leave)
    agent.node.close()
    (agent.bin / "rm").unlink()
    client.leave(agent.node)
    assert contents(agent.home) == {".ssh": False, ".ssh/config": "", ".ssh/authorized_keys": ""}


def test_a_file_that_two_nodes_listed_as_made_is_not_reported_as_changed(agent):
    (agent.home / "made").write_text("the user's")
    (agent.folder / "placed").write_text(f"made {agent.home}/made\0" * 2)
    assert agent.node.call(leave.leave) == [] and contents(agent.home) == {"made": "the user's"}
