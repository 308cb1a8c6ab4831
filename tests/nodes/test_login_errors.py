"""Each way of not getting in has its own message, directly and through a jump host."""

import socket

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from muster.engine.state.keys import KeyPair
from muster.stacks.local.node import LocalNode
from muster.stacks.transport.fabric_connection import FabricConnection
from muster.stacks.transport.link import ConnectionFailed
from tests.support.model import spec_from

KEY, OTHER_KEY = (KeyPair(Ed25519PrivateKey.generate()) for _ in range(2))


@pytest.fixture(params=["direct", "through a jump host"])
def endpoint(request, lab, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    node = LocalNode(lab.root / "state/muster/local/cluster/node")
    node.start(KEY.public, confined=True)
    found = node.endpoint()
    if request.param == "direct":
        return found
    key = lab.write("key", KEY.private(), mode=0o600)
    command = spec_from(
        {"network": {"ssh_jump_host": f"muster@{found.address}:{found.port}"}}
    ).network.ssh_proxy_command
    users_own = f"-F none -i {key} -o IdentitiesOnly=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    return replace(found, proxy_command=command.replace("ssh ", f"ssh {users_own} ", 1))


def test_four_failures_four_messages(endpoint):
    def why(endpoint, key=KEY, host_key=None, timeout=60):
        with pytest.raises(ConnectionFailed) as failed:
            FabricConnection(endpoint, key.private(), host_key, timeout)
        return failed.value.summary

    FabricConnection(endpoint, KEY.private(), None, timeout=60).close()
    assert why(endpoint, key=OTHER_KEY) == "SSH key denied"
    assert why(endpoint, host_key=OTHER_KEY.public) == "SSH host key changed"
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        elsewhere = replace(endpoint, address="127.0.0.1", port=silent.getsockname()[1])
        assert why(elsewhere) == "SSH connection refused"
        silent.listen()
        assert why(elsewhere, timeout=1) == "SSH timed out"
