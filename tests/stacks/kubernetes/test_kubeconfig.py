"""Finding a context as kubectl does, and what is said when that fails."""

import pytest
import yaml

from muster import MusterError
from muster.stacks.kubernetes import rights
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.kubeconfig import find_context
from tests.support.kubernetes.namespace import documented

pytestmark = pytest.mark.unit
CLOSED = "https://127.0.0.1:9"


def config(user=None, **cluster):
    return {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": CLOSED} | cluster}],
        "users": [{"name": "u", "user": user or {"token": "hunter2"}}],
    }


def login(command, *args):
    return config({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": command, "args": args}})


def test_the_first_file_to_set_a_thing_wins_and_comes_before_a_pods_account(here, monkeypatch):
    (here / "inner").mkdir()
    first = {"current-context": "b", "contexts": [{"name": "b", "context": {"cluster": "c", "namespace": "team"}}]}
    (here / "first").write_text(yaml.safe_dump(first | {"clusters": None}))
    (here / "inner/second").write_text(yaml.safe_dump(config(**{"certificate-authority": "ca.crt"})))
    (here / "third").write_text(yaml.safe_dump(config(server="https://other.invalid")))
    monkeypatch.setenv("KUBECONFIG", "first::absent:inner/second:third")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    cluster = {"server": CLOSED, "certificate-authority": str(here / "inner/ca.crt")}
    assert find_context(None) == ("b", "team", cluster, {})
    assert find_context("a") == ("a", "default", cluster, {"token": "hunter2"})


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("", "There is no current context"),
        ("users:\n- token: hunter2\n  a: [", "It is not valid YAML"),
        ("- hunter2", "It needs lists of clusters"),
        (config() | {"current-context": "b"}, 'There is no context "b"'),
        (config() | {"users": []}, 'There is no user "u"'),
        (config(**{"certificate-authority": "absent"}), "No such file"),
        (config({"tokenFile": "absent"}), "absent not found"),
        (login("no-such-login"), "no-such-login: No such file"),
        (login("sh", "-c", "echo expired >&2; exit 1"), "It said: expired"),
        (login("echo", "hunter2"), "printed no ExecCredential"),
        (config(), f"Cannot reach Kubernetes: {CLOSED}"),
    ],
)
def test_a_kubeconfig_that_cannot_work_says_why_and_shows_no_credential(here, monkeypatch, content, said):
    (here / "config").write_text(content if isinstance(content, str) else yaml.safe_dump(content))
    monkeypatch.setenv("KUBECONFIG", "config")
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(MusterError) as refusal:
        Api(find_context(None)).find("pods")
    assert said in str(refusal.value) and "hunter2" not in repr(refusal.value.diagnostics)


def test_the_manuals_role_is_what_the_preflight_asks_for():
    rules = documented("Role")["rules"]
    assert {resource: tuple(rule["verbs"]) for rule in rules for resource in rule["resources"]} == rights.ROLE
