"""A timeout in envs is no input of a script, even where the stored inputs hold one."""

import pytest
from msgspec.structs import replace

from muster.engine.steps import planning
from tests.support.model import carried_out, manifest, plan_for, state_after

pytestmark = pytest.mark.unit
FILES = {"a.py": 1}
TASK = {"num_nodes": 2, "workdir": ".", "setup": "s", "run": "r"}


def task(timeout, **keys):
    return TASK | {"envs": {"A": 1} | ({"MUSTER_SSH_TIMEOUT": timeout} if timeout else {})} | keys


def steps(plan):
    return [change.type for change in plan.changes]


@pytest.fixture(params=["without timeouts", "with timeouts"])
def stored(request, monkeypatch):
    """Makes states whose inputs are as today's, or hold every env as those of release 0.1.0 do."""

    def make(keys):
        with monkeypatch.context() as patched:
            if request.param == "with timeouts":
                patched.setattr(planning, "without_timeouts", dict)
            state = state_after(keys, FILES, "running")
        assert ("MUSTER_SSH_TIMEOUT" in state.job.inputs.envs) == (request.param == "with timeouts")
        return state

    return make


@pytest.mark.parametrize("keys", [{}, {"setup": None}, {"detach": True}])
def test_setting_changing_or_removing_a_timeout_updates_only_the_logins(stored, keys):
    state = stored(task(30, **keys))
    assert not plan_for(task(30, **keys), FILES, state).changes
    for timeout, seconds in (("10m", 600), (None, 7), ("1m", 60)):
        plan = plan_for(task(timeout, **keys), FILES, state)
        assert steps(plan) == ["access"] and not plan.changes[0].risks
        state = carried_out(plan, state, manifest(FILES), None)
        assert state.spec.seconds("MUSTER_SSH_TIMEOUT", 7) == seconds
        assert not plan_for(task(timeout, **keys), FILES, state).changes


def test_a_real_change_reruns_only_its_own_step_and_names_no_timeout(stored):
    state = stored(task(30))
    (change,) = (plan := plan_for(task("10m", run="other"), FILES, state)).changes
    assert (change.type, change.reason) == ("run", "the script changed")
    assert change.before["envs"] == change.after["envs"] == change.inputs.envs == {"A": "1"}
    state = carried_out(plan, state, manifest(FILES), None)
    assert not plan_for(task("10m", run="other"), FILES, state).changes


def test_a_new_node_is_set_up_alone(stored):
    assert plan_for(task("10m", num_nodes=3), FILES, stored(task(30))).change("setup").ranks == (2,)


def test_a_setup_that_is_repeated_as_it_was_leaves_the_job_alone(stored):
    state = stored(task(30))
    state = state.with_hosts({member.id: replace(member.host, setup=None) for member in state.members}).pruned()
    assert steps(plan_for(task(30), FILES, state)) == ["setup"]


def test_another_env_whose_name_ends_in_timeout_is_an_input(stored):
    edited = task(30, envs={"A": 1, "MUSTER_SSH_TIMEOUT": 30, "NCCL_TIMEOUT": 5})
    assert plan_for(edited, FILES, stored(task(30))).change("run").reason == "envs (NCCL_TIMEOUT), setup changed"
