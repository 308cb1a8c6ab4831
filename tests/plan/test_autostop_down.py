"""Which machines `autostop: {down: true}` deletes, and which it only stops."""

import pytest
from msgspec.structs import replace

from muster.engine.plan.planner import Request, make_plan
from muster.stacks import registry
from muster.stacks.local.catalog import LocalCatalog
from tests.support.model import LOCAL, ORIGIN, spec_from, state_after

pytestmark = pytest.mark.unit

ARTIFACTS = {"artifacts": {"out": "./results"}}
ONLY_STOPS = "Autostop only stops the machines"


def down(minutes=5, **resources):
    return {"resources": {"autostop": {"idle_minutes": minutes, "down": True}, **resources}}


@pytest.fixture(params=["local", "aws"])
def cloud(request):
    return LOCAL if request.param == "local" else registry.open_catalog("aws")


def outcome(cloud, keys, state=None):
    """Returns the machine's action, whether it will delete itself, and the summaries of the plan's diagnostics."""
    plan, diagnostics = make_plan(Request(cloud.resolve(spec_from(keys)), ORIGIN, {}), state, cloud)
    change, deletes = plan.change("node"), cloud.capabilities(plan.machines[0].shape).deletes_itself
    return change and change.action, deletes, {found.summary for found in diagnostics}


@pytest.mark.parametrize(
    ("before", "after", "action", "deletes", "has_note"),
    [
        pytest.param(None, down(), "create", True, False, id="new"),
        pytest.param(None, down() | ARTIFACTS, "create", False, True, id="artifacts"),
        pytest.param(None, down() | {"protect": True}, "create", False, True, id="protected"),
        pytest.param(down(), down(), None, True, False, id="unchanged"),
        pytest.param({"resources": {"autostop": 5}}, down(), "update", True, False, id="turned-on"),
        pytest.param(down(), {"resources": {"autostop": 5}}, "update", False, False, id="turned-off"),
        pytest.param(down(), down() | ARTIFACTS, "update", False, True, id="artifacts-added"),
        pytest.param(down() | ARTIFACTS, down(), "update", True, False, id="artifacts-removed"),
    ],
)
def test_down_deletes_a_machine_unless_its_disk_is_wanted(cloud, before, after, action, deletes, has_note):
    found = outcome(cloud, after, before and state_after(before, {}, cloud=cloud))
    assert (*found[:2], ONLY_STOPS in found[2]) == (action, deletes, has_note)


@pytest.mark.parametrize(
    ("keys", "action", "deletes"),
    [
        pytest.param(down(disk_size=100), None, False, id="upgrade-alone"),
        pytest.param(down(disk_size=200), "update", False, id="other-edit"),
        pytest.param(down(6, disk_size=100), "update", True, id="autostop-edited"),
        pytest.param(down(disk_size=50), "replace", True, id="made-anew"),
    ],
)
def test_an_earlier_releases_machine_keeps_stopping(cloud, keys, action, deletes):
    stopping = state_after({"resources": {"autostop": 5, "disk_size": 100}}, {}, cloud=cloud)
    found = outcome(cloud, keys, replace(stopping, spec=cloud.resolve(spec_from(down(disk_size=100)))))
    assert (*found[:2], ONLY_STOPS in found[2]) == (action, deletes, not deletes)


@pytest.mark.parametrize(
    ("name", "keys", "said"),
    [
        ("gcp", down(), "Key has no effect"),
        ("unconfined", down(), "Key has no effect"),
        ("aws", down(use_spot=True) | ARTIFACTS | {"run": "true"}, "Machines wait for a fetch"),
        ("kubernetes", down() | ARTIFACTS | {"run": "true"}, "Machines wait for a fetch"),
    ],
)
def test_a_machine_that_has_no_choice_gets_a_warning(name, keys, said):
    cloud = LocalCatalog(can_confine=False) if name == "unconfined" else registry.open_catalog(name)
    _, deletes, summaries = outcome(cloud, keys)
    assert not deletes and said in summaries and ONLY_STOPS not in summaries
