"""The plan of `muster sync`, and what later plans make of it."""

import pytest
from msgspec.structs import replace

from muster.engine.plan.planner import Request, make_plan
from muster.engine.plan.sync_only import obstacle, plan_sync
from tests.support.model import LOCAL, ORIGIN, carried_out, manifest, plan_for, state_after

pytestmark = pytest.mark.unit
KEYS = {"workdir": ".", "setup": "pip install .", "run": "python train.py"}
BEFORE, AFTER = {"train.py": "1"}, {"train.py": "2"}


def synced(state):
    return carried_out(plan_sync(state, manifest(AFTER)), state, manifest(AFTER), None)


def test_a_sync_leaves_setup_and_run_to_the_next_plan():
    state = state_after(KEYS, BEFORE)
    assert plan_sync(state, manifest(BEFORE)).changes == ()
    assert [change.type for change in plan_sync(state, manifest(AFTER)).changes] == ["sync"]
    assert [change.type for change in plan_for(KEYS, AFTER, synced(state)).changes] == ["setup", "run"]


def test_start_takes_up_the_stopped_job_after_a_sync():
    state = synced(state_after(KEYS, BEFORE, "stopped"))
    plan, warnings = make_plan(Request(state.spec, ORIGIN, None, "start"), state, LOCAL)
    assert [change.type for change in plan.changes] == ["run"] and warnings == []


@pytest.mark.parametrize(
    ("detach", "status", "is_refused"),
    [(True, "running", True), (True, "lost", True), (True, "succeeded", False), (False, "running", False)],
)
def test_only_a_detached_job_that_is_not_over_keeps_its_files(detach, status, is_refused):
    assert bool(obstacle(state_after(KEYS | {"detach": detach}, BEFORE, status))) == is_refused


def test_a_cluster_whose_machines_are_being_changed_takes_no_sync():
    state = replace(state_after(KEYS, BEFORE), in_progress={"train.node[0]": "node"})
    assert obstacle(state).summary == "The last apply did not finish"
