"""Credentials in user data, metadata and proxy commands, which the machines need as they were typed."""

from pathlib import Path

import pytest
import yaml

import muster
from muster.engine.plan import review, saved
from muster.engine.views import reporting, reports

MARKER = "marker0123456789marker0123456789ab"
PROXY = {"resources": {"cloud": "aws"}, "network": {"ssh_proxy_command": f"tunnel --token {MARKER} %h"}}
USER_DATA = {
    "cluster_name": "train",
    "provider": {"type": "aws", "region": "us-east-1"},
    "head_node_type": "head",
    "available_node_types": {"head": {"node_config": {"InstanceType": "m6i.large", "UserData": f"login hf_{MARKER}"}}},
}


@pytest.mark.parametrize("keys", [PROXY, USER_DATA], ids=["proxy", "user data"])
def test_a_plan_hides_them_and_a_saved_one_takes_them_back_from_the_spec(here, keys):
    Path("train.yaml").write_text(yaml.safe_dump(keys))
    plan = muster.plan(muster.load("train.yaml"))
    saved.write_plan(plan, Path("saved"))
    assert MARKER not in Path("saved").read_text() + reports.to_json(reporting.plan_report(plan))
    assert "A credential is stored" in [remark.summary for remark in plan.diagnostics]

    again = saved.read_plan(Path("saved"))
    assert again.clusters == plan.clusters and MARKER in repr(again.clusters[0].spec)
    assert review.as_reviewed(plan, again).changes
    Path("train.yaml").unlink()
    assert saved.read_plan(Path("saved")).clusters[0].basis != plan.clusters[0].basis
