"""After Pulumi, the cloud has the last word."""

import pytest
from msgspec.structs import replace

from muster import MusterError
from muster.engine.state.store import Store
from tests.support.model import plan_for, state_after
from tests.support.operations import operation_for

pytestmark = pytest.mark.unit


def test_a_reviewed_change_that_did_not_happen_is_an_error_and_stays_in_progress(here, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(here / "state"))
    state = state_after({}, {})
    state = replace(state, site=replace(state.site, pins={"folder": str(here / "no-nodes")}))
    plan = plan_for({"resources": {"disk_size": 10}}, {}, state)
    assert plan.change("node").action == "replace"
    with operation_for(here / "store", plan, state) as operation:
        operation.pause = lambda seconds: None
        with pytest.raises(MusterError, match=r"train.node\[0\] is not as planned"):
            operation.store_result(plan.machines)
    assert Store(str(here / "store")).require("train").in_progress == {"train.node[0]": "node"}
