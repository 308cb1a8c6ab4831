"""What the planner makes of each edit to a spec or to its files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from muster import MusterError
from muster.stacks.local.catalog import LocalCatalog
from tests.support.model import plan_for, state_after

BASE = {"num_nodes": 2, "resources": {"accelerators": "T4", "disk_size": 100}, "workdir": ".", "setup": "s", "run": "r"}
FILES = {"a.py": 1, "requirements.txt": 1, "notes.md": 1}
WATCH = {"watch": {"setup": ["requirements.txt"], "run": ["**/*.py"]}}
KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5"


def summary(plan):
    return " ".join(f"{c.action}[{c.address[-2]}]" if c.type == "node" else c.type for c in plan.changes)


def resources(**keys):
    return {"resources": BASE["resources"] | keys}


@pytest.mark.unit
@pytest.mark.parametrize(
    ("edit", "expected", "reason"),
    [
        ({}, "", ""),
        ({"run": "other"}, "run", "the script changed"),
        ({"setup": "other"}, "setup run", "the script changed"),
        ({"envs": {"A": 1}}, "setup run", "envs (A) changed"),
        ({"secrets": {"T": None}}, "setup run", "the secrets' names changed"),
        ({"run": None}, "run", "the spec has no run"),
        ({"num_nodes": 3}, "create[2] sync setup run", "the cluster is growing"),
        ({"num_nodes": 1}, "delete[1] run", "the cluster is shrinking"),
        ({"power": "stopped"}, "stop[0] stop[1]", "it is running, and should be stopped"),
        ({"power": "stopped", "run": "other"}, "stop[0] stop[1]", "it is running, and should be stopped"),
        (resources(disk_size=200), "update[0] update[1]", "disk_size changed"),
        (resources(disk_size=50), "replace[0] replace[1] sync setup run", "disk_size cannot change in place"),
        (resources(image_id="x"), "replace[0] replace[1] sync setup run", "image cannot change in place"),
        (resources(accelerators="A100"), "restart[0] restart[1] access", "accelerators changed"),
        ({"ready": [{"tcp": 22}]}, "ready", "the checks changed"),
        ({"ssh_keys": [KEY]}, "access", "ssh_keys changed"),
        ({"protect": True}, "settings", "protect changed"),
    ],
)
def test_a_spec_edit(edit, expected, reason):
    plan = plan_for(BASE | edit, FILES, state_after(BASE, FILES))
    assert summary(plan) == expected
    assert [change.reason for change in plan.changes[:1]] == ([reason] if expected else [])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("keys", "edited", "expected", "held"),
    [
        ({}, "notes.md", "sync setup run", ()),
        (WATCH, "notes.md", "sync", ()),
        (WATCH, "a.py", "sync run", ()),
        (WATCH, "requirements.txt", "sync setup run", ()),
        ({"watch": {"setup": [], "run": ["./a.py"]}}, "a.py", "sync run", ()),
        ({"detach": True}, "a.py", "", ("a.py",)),
        ({"detach": True, **WATCH}, "notes.md", "", ("notes.md",)),
        ({"detach": True, **WATCH}, "a.py", "sync run", ()),
    ],
)
def test_a_file_edit(keys, edited, expected, held):
    plan = plan_for(BASE | keys, FILES | {edited: 2}, state_after(BASE | keys, FILES))
    assert (summary(plan), plan.held) == (expected, held)


@pytest.mark.unit
@pytest.mark.parametrize(("edit", "request_"), [({"run": "other"}, {}), ({}, {"rerun": frozenset({"run"})})])
def test_held_files_go_when_the_job_is_restarted(edit, request_):
    keys = BASE | {"detach": True}
    plan = plan_for(keys | edit, FILES | {"a.py": 2}, state_after(keys, FILES, "running"), **request_)
    assert (summary(plan), plan.held, plan.change("run").risks) == ("sync setup run", (), ("interrupts_job",))


@pytest.mark.unit
@pytest.mark.parametrize(
    ("status", "is_pending"),
    [("running", 0), ("succeeded", 0), ("cancelled", 0), ("failed", 1), ("lost", 1), ("starting", 1)],
)
def test_which_jobs_leave_the_run_pending(status, is_pending):
    plan = plan_for(BASE, FILES, state_after(BASE, FILES, status))
    assert summary(plan) == ("run" if is_pending else "")
    assert (getattr(plan.change("run"), "start", None) == "resume") == (status == "starting")
    assert not any(change.risks for change in plan.changes)


@pytest.mark.unit
def test_a_restart_interrupts_a_live_job_and_runs_it_again():
    plan = plan_for(BASE | resources(accelerators="L4"), FILES, state_after(BASE, FILES, "running"))
    assert summary(plan) == "restart[0] restart[1] run"
    assert {change.risks for change in plan.changes} == {("interrupts_job",)}


@pytest.mark.unit
def test_growing_prepares_the_new_nodes_only():
    plan = plan_for(BASE | {"num_nodes": 4}, FILES, state_after(BASE, FILES))
    assert [plan.change(step).ranks for step in ("sync", "setup", "run")] == [(2, 3), (2, 3), (0, 1, 2, 3)]


@pytest.mark.unit
def test_an_interrupted_change_is_pending_even_if_the_spec_went_back():
    state = replace(state_after(BASE, FILES), in_progress={"train.node[1]": "node"})
    assert summary(plan_for(BASE, FILES, state)) == "update[1]"


@pytest.mark.unit
@pytest.mark.parametrize("edit", [{"num_nodes": 1}, {"num_nodes": 1, "protect": False}, resources(disk_size=1)])
def test_protection_is_lifted_only_by_an_apply_of_its_own(edit):
    keys = BASE | {"protect": True}
    with pytest.raises(MusterError, match="protected"):
        plan_for(keys | edit, FILES, state_after(keys, FILES))


@pytest.mark.unit
def test_protection_holds_for_a_container_until_it_has_been_lifted():
    before = BASE | resources(image_id="docker:old") | {"protect": True}
    state = state_after(before, FILES)
    state = state.with_hosts({member.id: replace(member.host, container="old") for member in state.members})
    with pytest.raises(MusterError, match="protected"):
        plan_for(BASE | resources(image_id="docker:new"), FILES, state)


@pytest.mark.unit
@pytest.mark.parametrize(("confined", "target"), [(False, "/data"), (True, "/usr/lib/x")])
def test_local_nodes_refuse_mounts_that_would_reach_this_machine(confined, target):
    with pytest.raises(MusterError, match=target):
        plan_for({"file_mounts": {target: "."}}, {}, cloud=LocalCatalog(confined))


@given(st.lists(st.tuples(st.integers(1, 6), st.sets(st.integers(0, 5), max_size=2), st.integers(1, 2)), max_size=4))
def test_survivors_keep_their_rank_and_a_finished_apply_leaves_nothing_to_do(edits):
    state, seen = state_after(BASE, FILES), set()
    for count, replaced, content in edits:
        keys, files = BASE | {"num_nodes": count}, FILES | {"a.py": content}
        before = [member.id for member in state.members]
        seen |= set(before)
        state = state_after(keys, files, state=state, replace=frozenset(f"train.node[{n}]" for n in replaced))
        for member in state.members:
            if member.rank < len(before) and member.rank not in replaced:
                assert member.id == before[member.rank]
            elif member.rank < len(before):
                assert member.id not in seen
        assert not plan_for(keys, files, state).changes
