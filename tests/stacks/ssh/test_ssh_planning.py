"""Plans for own hosts, which need no host and no ssh_config."""

import pytest

from muster.engine.plan.planner import Request, make_plan
from muster.schemas.diagnostics import MusterError
from muster.stacks.ssh.catalog import SshCatalog
from tests.support.model import ORIGIN, plan_for, spec_from, state_after

pytestmark = pytest.mark.unit
CLOUD = SshCatalog()


def node_changes(before, after, **keys):
    state = state_after({"hosts": before, **keys}, {}, cloud=CLOUD)
    plan = plan_for({"hosts": after, **keys}, {}, state, CLOUD)
    assert not any(change.risks for change in plan.changes)
    changes = {change.address[6:-3]: change.action for change in plan.changes if change.type == "node"}
    return [machine.group for machine in plan.machines], changes


def test_the_list_gives_the_ranks_and_no_change_loses_a_disk():
    assert node_changes(["a", "b"], ["a", "b"]) == (["a", "b"], {})
    assert node_changes(["a", "b"], ["a", "new", "b"]) == (["a", "new", "b"], {"new": "create", "b": "update"})
    assert node_changes(["a", "b"], ["b"]) == (["b"], {"a": "delete", "b": "update"})
    assert node_changes(["a"], ["other@a"]) == (["a"], {"a": "replace"})
    assert node_changes(["a"], [{"host": "a", "identity_file": "~/key"}]) == (["a"], {"a": "update"})
    with pytest.raises(MusterError, match="protected"):
        node_changes(["a", "b"], ["a"], protect=True)


def test_a_new_private_address_reaches_the_peers():
    state = state_after({"hosts": ["a", "b"]}, {}, cloud=CLOUD)
    plan = plan_for({"hosts": [{"host": "a", "private_address": "10.0.0.1"}, "b"]}, {}, state, CLOUD)
    assert plan.change("access").ranks == (0, 1)


def test_what_has_no_effect_says_so_and_buckets_are_refused():
    resources = {"accelerators": "A100:8", "disk_size": 99, "image_id": "ami-1", "ports": 80, "autostop": 5}
    spec = spec_from({"hosts": ["a"], "resources": resources, "network": {"vpc": "lab", "ssh_user": "me"}})
    plan, diagnostics = make_plan(Request(spec, ORIGIN, {}), None, CLOUD)
    said = " ".join(diagnostic.detail for diagnostic in diagnostics)
    assert all(key in said for key in ("disk_size", "image_id", "ports", "autostop", "vpc"))
    assert "accelerators" not in said and "ssh_user" not in said
    assert plan.machines[0].shape.attributes["user"] == "me"
    with pytest.raises(MusterError, match="Not supported"):
        plan_for({"hosts": ["a"], "file_mounts": {"/data": "s3://some-data"}}, {}, cloud=CLOUD)
