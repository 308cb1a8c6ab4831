"""What one edit costs: writes of the document, and logins."""

import json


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
    assert (serial(lab) - before, logins(lab)) == (2, [2, 2])
    assert lab.json("state", "show", "train")["clusters"][0]["job"]["status"] == "succeeded"
