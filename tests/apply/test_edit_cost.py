"""What one edit costs: writes of the document, logins, and requests to a bucket."""

import json
import sys

import pytest

from muster.engine.state.store import Store
from tests.support import request_chains
from tests.support.kept_logs import log_tails


def serial(lab):
    return json.loads((lab.project / ".muster/clusters/train/state.json").read_bytes())["serial"]


def logins(lab):
    """Counts muster's logins on each node, as its sshd has logged them. The peers use another key."""
    logs = [(folder / "sshd.log").read_text() for folder in lab.node_folders()]
    accepted = [
        [line.split()[-1] for line in log.splitlines() if line.startswith("Accepted publickey")] for log in logs
    ]
    client_key = accepted[0][0]
    return [keys.count(client_key) for keys in accepted]


def test_an_edit_over_a_live_job_writes_the_document_twice_and_logs_in_once(lab):
    lab.write("train.sh", "sleep 999")
    resources = {"cloud": "local", "autostop": 30}
    lab.spec(num_nodes=2, resources=resources, workdir=".", setup="echo set up", run="bash train.sh")
    lab.apply("--detach")
    assert logins(lab) == [1, 1]
    before = serial(lab)

    lab.write("train.sh", "echo edited")
    assert lab.apply("--allow-interrupt").by_rank() == {0: ["set up", "edited"], 1: ["set up", "edited"]}
    assert (serial(lab) - before, logins(lab)) == (2, [2, 1])  # the head relays
    assert lab.json("state", "show", "train")["clusters"][0]["job"]["status"] == "succeeded"


def test_an_edit_imports_no_library_that_it_does_not_use(lab):
    lab.write("train.sh", "echo first")
    lab.spec(workdir=".", run="bash train.sh")
    lab.apply()
    lab.write("train.sh", "echo edited")
    said = lab.apply(env={"PYTHONPROFILEIMPORTTIME": "1"}).err.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in said if line.startswith("import time:")}
    unused = {"asyncio", "dulwich", "jsonschema", "pulumi", "rich", "tenacity"}
    assert "fabric" in imported and not imported & unused


@pytest.mark.slow
@pytest.mark.parametrize("place", ["s3", "gs"], indirect=True)
def test_an_edit_waits_for_six_requests_in_a_row_to_a_bucket(place, lab):
    def requests_in_a_row(script, *words, **options):
        log = lab.root / "requests"
        log.write_text("")
        lab.write("train.sh", script)
        lab.apply(*words, wrapper=(sys.executable, "-P", request_chains.__file__, log), **options)
        print(log.read_text())
        return max(json.loads(line)[0] for line in log.read_text().splitlines())

    lab.env["MUSTER_STATE"] = place.address
    store = Store(place.address)
    store.initialise()
    lab.write("train.sh", "echo first")
    lab.spec(resources={"cloud": "local", "autostop": 30}, workdir=".", run="bash train.sh")
    lab.apply()

    assert requests_in_a_row("echo edited") == 6
    state = store.read("train")
    assert (state.job.number, state.job.status, log_tails(store, state)) == (2, "succeeded", ["edited"])
    assert requests_in_a_row("sleep 999", "--detach") == 5
    assert (store.read("train").job.status, store.lock("train").holder()) == ("running", None)
    # The live job is stored as cancelled before it is stopped.
    assert requests_in_a_row("echo again", "--allow-interrupt") == 7
    # A machine that has never applied there writes nothing before it has seen the store's marker.
    assert requests_in_a_row("echo elsewhere", env={"XDG_STATE_HOME": str(lab.root / "another")}) == 7
    assert len(store.history("train")) == store.read("train").serial
