"""Pulumi does only what the plan showed, in a workspace that nothing else can steer."""

import pytest

pytestmark = pytest.mark.slow


def test_a_change_that_only_pulumi_sees_stops_the_apply(lab):
    lab.spec()
    lab.apply()
    (checkpoint,) = (lab.project / ".muster").rglob("stacks/**/cluster.json")
    checkpoint.write_text(checkpoint.read_text().replace('[\\"local\\"', '[\\"other\\"'))
    before = lab.status()["nodes"]
    lab.edit(num_nodes=2)
    assert "Pulumi would update train.node[0]" in lab.apply(code=1).err
    assert (lab.status()["nodes"], len(lab.node_folders())) == (before, 1)


def test_eight_clusters_start_pulumi_at_once_whatever_the_users_login(lab):
    login = lab.root / "home/.pulumi/credentials.json"
    login.parent.mkdir()
    login.write_text('{"current": "http://127.0.0.1:9"}')
    for number in range(8):
        lab.write(f"clusters/c{number}.yaml", "run: echo $MUSTER_CLUSTER")
    lab.write("muster.toml", 'cloud = "local"\nstate = "our state"\n')
    theirs = {"PULUMI_BACKEND_URL": "http://127.0.0.1:9", "PULUMI_STACK": "x", "PULUMI_CONFIG_PASSPHRASE_FILE": "/none"}
    out = lab.run("apply", "clusters", "-y", env=theirs).out
    assert all(f"[c{number} rank 0] c{number}\n" in out for number in range(8))
    assert [path.read_text() for path in login.parent.iterdir()] == ['{"current": "http://127.0.0.1:9"}']
    assert len(lab.json("state", "list", "--state", "our state")["clusters"]) == 8
