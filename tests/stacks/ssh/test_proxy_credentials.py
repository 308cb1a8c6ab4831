"""Own hosts behind a proxy command that holds a credential."""

import pytest
import yaml

from tests.support.proxy_token import files_with_marker, needing_token

pytestmark = pytest.mark.slow
RELAY = """bash -c 'exec 3<>/dev/tcp/%h/%p; cat <&0 >&3 & up=$!; cat <&3 & trap "kill $up $!" EXIT; wait -n'"""


def test_the_command_gets_it_and_the_store_does_not(lab, own):
    own.add("a")
    keys = {"hosts": ["a"], "network": {"ssh_proxy_command": needing_token(RELAY)}, "run": "echo trained"}
    spec = lab.write("train.yaml", yaml.safe_dump(keys))
    assert "The preflight passes" in lab.run("doctor", "train.yaml", code=None).all
    assert lab.apply().by_rank() == {0: ["trained"]}
    assert files_with_marker(lab.project / ".muster", lab.root / "state/muster") == []
    spec.unlink()
    assert lab.run("ssh", "train", "--", "echo reached").out == "reached\n"
    lab.run("destroy", "train", "-y")
