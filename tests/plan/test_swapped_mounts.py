"""A mount that changes between a file and a folder takes a new container, in which the scripts run again."""

import re

import pytest
from msgspec.structs import replace

from muster.engine.plan.planner import Request, make_plan
from muster.schemas.diagnostics import MusterError
from tests.support.model import LOCAL, ORIGIN, carried_out, spec_from

pytestmark = pytest.mark.unit
FILE, FOLDER = {"~/a": "file:1"}, {"~/a/b": "file:1"}


def planned(folder, before, after, target="~/a", rerun=(), **keys):
    keys |= {"resources": {"image_id": "docker:tiny"}, "file_mounts": {target: str(folder)}, "run": "train"}
    request = Request(spec_from(keys).in_store(LOCAL.store), ORIGIN, before)
    state = carried_out(make_plan(request, None, LOCAL)[0], None, before, None)
    return make_plan(replace(request, files=after, rerun=frozenset(rerun)), state, LOCAL)[0]


@pytest.mark.parametrize("target", ["~/a", "~"])
@pytest.mark.parametrize(("before", "after"), [(FILE, FOLDER), (FOLDER, FILE)])
def test_the_plan_replaces_the_container(tmp_path, before, after, target):
    plan = planned(tmp_path, before, after, target, setup="install")
    assert [change.type for change in plan.changes] == ["sync", "container", "setup", "run"]
    change = plan.change("container")
    assert (change.action, change.risks) == ("replace", ("loses_disk",)) and change.reason.startswith("~/a changes")


@pytest.mark.parametrize(("before", "after"), [(FILE, {}), (FOLDER, {"~/a/b/c": "file:1"}), (FILE, {"~/a": "file:2"})])
def test_other_edits_leave_it(tmp_path, before, after):
    assert not planned(tmp_path, before, after).change("container")


@pytest.mark.parametrize("keys", [{"setup": "install", "watch": {"setup": []}}, {"watch": {"run": []}}])
def test_a_script_that_would_not_run_again_stops_the_plan(tmp_path, keys):
    with pytest.raises(MusterError, match="do not watch that path") as refused:
        planned(tmp_path, FILE, FOLDER, **keys)
    advised = re.findall(r"--rerun (\w+)", refused.value.diagnostics[0].fix)
    assert advised == list(keys["watch"])
    assert planned(tmp_path, FILE, FOLDER, rerun=advised, **keys).change("container")
