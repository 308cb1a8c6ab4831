"""Readiness checks: their order, their retries and their timeouts. The tests share two nodes."""

import pytest

from tests.support.web_server import head_address, serve

pytestmark = pytest.mark.xdist_group("readiness")


@pytest.fixture
def lab(shared_lab):
    shared_lab.spec(num_nodes=2, envs={"A": 1})
    shared_lab.apply("--allow-interrupt")
    return shared_lab


def test_checks_pass_in_order_before_anything_else(lab):
    head = head_address(lab)
    flaky = "echo >> ~/tries; [[ $(wc -l < ~/tries) != [13] ]]"
    server = f"(($MUSTER_NODE_RANK)) || (sleep 1; {serve(head, 8203)}) &"
    checks = [
        {"command": flaky, "interval": "100ms", "stable_for": "1s"},
        {"command": server},
        {"tcp": f"{head}:8203", "interval": "200ms"},
        {"http": f"http://{head}:8203/?x=1"},
    ]
    lab.edit(ready=checks, run="wc -l < ~/tries")
    assert all(int(tries) >= 5 for (tries,) in lab.apply().by_rank().values())
    assert lab.planned() == {}

    lab.edit(ready=[{"http": f"http://{head}:8203/missing", "timeout": 8}], run="echo ran")
    result = lab.apply(code=1)
    assert "HTTP 404" in result.err and "] ran" not in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "said"),
    [
        ({"command": "echo no driver; sleep 777"}, "no driver"),
        ({"command": "mkdir ~/tried 2>/dev/null || sleep 777; echo not yet; false", "interval": "100ms"}, "not yet"),
        ({"tcp": "127.0.0.1:9"}, "No connection"),
    ],
)
def test_a_check_that_hangs_or_fails_ends_at_its_timeout(lab, check, said):
    lab.edit(ready=[check | {"timeout": "8s"}])
    err = lab.apply(code=1).err
    assert "did not pass within 8 s" in err and f"| {said}" in err and "Killed" not in err
    assert lab.planned() == {"train.ready": "run"}
    assert not lab.node_processes("777")
