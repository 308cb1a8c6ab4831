"""A container that is made anew loses what was written in it, which takes the same consent as losing a disk."""

import pytest
from msgspec.structs import replace

from muster.engine.api.applying import missing_consent
from muster.engine.plans import Plan
from muster.engine.state.step_fingerprints import container_fingerprint
from muster.engine.steps.container import NOT_MADE
from tests.support.model import plan_for, state_after

pytestmark = pytest.mark.unit
OLD = {"resources": {"image_id": "docker:old"}, "run": "train"}


def with_container(record):
    state = state_after(OLD, {})
    record = container_fingerprint(state.spec, "node") if record == "made" else record
    return state.with_hosts({member.id: replace(member.host, container=record) for member in state.members})


@pytest.mark.parametrize(
    ("record", "edit", "is_lost"),
    [
        ("made", {"resources": {"image_id": "docker:new"}}, True),
        ("made", {"config": {"docker": {"run_options": ["--ipc host"]}}}, True),
        ("made", {"resources": {}}, True),
        ("unfinished", {}, True),
        ("made", {"num_nodes": 2}, False),
        (NOT_MADE, {}, False),
        (None, {}, False),
    ],
)
def test_consent_is_needed_only_where_a_container_may_hold_something(record, edit, is_lost):
    plan = plan_for(OLD | edit, {}, with_container(record))
    assert ("loses_disk" in plan.change("container").risks) == is_lost
    refusals = missing_consent(Plan((plan,), (), None, {}), allow_destroy=False, allow_interrupt=False)
    assert ["--allow-destroy" in found.fix for found in refusals] == ([True] if is_lost else [])
