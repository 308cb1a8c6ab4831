"""What is planned around a job's end, and what a spec may say of it."""

import pytest
import yaml
from msgspec.structs import replace

from muster.engine.state.model import Completion
from tests.support.model import plan_for, state_after
from tests.support.specs import diagnostics_of

pytestmark = pytest.mark.unit

TASK = {"workdir": ".", "setup": "pip install .", "run": "python a.py", "teardown": "always"}
FILES = {"a.py": 1}


def planned(state, keys=None, files=FILES, **request):
    return [change.type for change in plan_for(TASK | (keys or {}), files, state, **request).changes]


def completed(status="succeeded"):
    state = state_after(TASK, FILES, status)
    return replace(state, complete=Completion(state.machines, ()), machines=(), established=False).pruned()


ANEW = ["node", "sync", "setup", "run", "teardown"]


@pytest.mark.parametrize("status", ["succeeded", "failed", "cancelled", "ended"])
@pytest.mark.parametrize(
    ("keys", "files", "runs_again"),
    [
        ({}, FILES, False),
        ({"teardown": "never"}, FILES, False),
        ({"artifacts": {"out": "results"}}, FILES, False),
        ({"resources": {"labels": {"team": "a"}}}, FILES, False),
        ({}, {"a.py": 2}, True),
        ({"envs": {"LR": "1"}}, FILES, True),
        ({"num_nodes": 2}, FILES, True),
        ({"resources": {"accelerators": "A100"}}, FILES, True),
    ],
)
def test_a_complete_cluster_plans_nothing_until_its_inputs_change(status, keys, files, runs_again):
    found = [kind for kind in dict.fromkeys(planned(completed(status), keys, files)) if kind != "access"]
    assert found == (ANEW if runs_again else [])


def test_its_next_machines_take_no_key_that_was_used_before():
    before = replace(completed(), generation=1)
    plan = plan_for(TASK, FILES, before, rerun=frozenset({"run"}))
    assert [machine.key for machine in plan.machines] == ["node-0-g2"]


@pytest.mark.parametrize(
    ("teardown", "status", "expected"),
    [
        ("always", "running", []),
        ("always", "failed", ["teardown"]),
        ("always", "lost", ["run", "teardown"]),
        ("on_success", "succeeded", ["teardown"]),
        ("on_success", "failed", ["run", "teardown"]),
        ("on_success", "cancelled", []),
    ],
)
def test_the_machines_go_only_after_the_end_that_the_spec_names(teardown, status, expected):
    keys = {"teardown": teardown}
    assert planned(state_after(TASK | keys, FILES, status), keys) == expected


def test_neither_a_teardown_that_was_cut_off_nor_a_machine_that_went_first_runs_the_job_again():
    state = state_after(TASK, FILES)
    gone = replace(state, machines=tuple(replace(machine, id=None) for machine in state.machines))
    cut_off = replace(completed(), established=True, in_progress={"train.node[0]": "node"})
    assert planned(gone) == planned(cut_off) == ["teardown"]


def test_turning_it_on_for_machines_that_exist_needs_consent():
    plan = plan_for(TASK, FILES, state_after(TASK | {"teardown": "never"}, FILES))
    assert plan.change("teardown").risks == ("loses_disk",)
    assert plan_for(TASK, FILES).change("teardown").risks == ()


@pytest.mark.parametrize(
    ("keys", "summary"),
    [
        ({"teardown": "sometimes"}, "Invalid value"),
        ({"teardown": True}, "Invalid value"),
        ({"run": None}, "No job to wait for"),
        ({"protect": True}, "Conflicting keys"),
        ({"artifacts": ["out"]}, "Invalid value"),
        ({"artifacts": {"out": None}}, "Invalid artifact"),
        ({"artifacts": {"../out": "results"}}, "Invalid artifact"),
        ({"artifacts": {"*.pt": "results"}}, "Invalid artifact"),
        ({"artifacts": {"a": "results", "b": "./results/b"}}, "Two artifacts, one place"),
    ],
)
def test_a_mistake_is_named(here, keys, summary):
    assert [found.summary for found in diagnostics_of(yaml.safe_dump(TASK | keys))] == [summary]
