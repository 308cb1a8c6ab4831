"""What `status` says of stored clusters, and which clusters a target stands for."""

import pytest
from click import unstyle
from msgspec.structs import replace

import muster
from muster.engine.api import reporting
from muster.engine.api.reports import StatusReport
from muster.engine.observe.survey import survey
from muster.engine.state.model import Completion, Origin
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.engine.views.status_text import status_lines
from muster.engine.views.text import closing_line
from muster.schemas.diagnostics import MusterError
from muster.stacks.machines import Endpoint, Site
from tests.support.model import state_after

pytestmark = pytest.mark.unit
KEYS = {"num_nodes": 2, "setup": "install", "run": "train"}


def shown(state, locked_by=None):
    report = StatusReport(clusters=[reporting.cluster_status(state, locked_by)], diagnostics=[])
    return [unstyle(line) for line in status_lines(report)]


def without_machines(state, folder):
    return replace(state, machines=(), site=Site("local", pins={"folder": str(folder / "nodes")}))


def with_setups(*statuses):
    state = replace(state_after(KEYS, {}), job=None)
    pairs = zip(state.members, statuses, strict=True)
    return state.with_hosts({m.id: replace(m.host, setup=replace(m.host.setup, status=status)) for m, status in pairs})


@pytest.mark.parametrize(
    ("statuses", "locked_by", "said"),
    [
        (("started", "failed"), None, "setup failed on rank 1"),
        (("started", "started"), None, "setup did not finish on ranks 0, 1"),
        (("succeeded", "started"), "an apply", "setup is running on rank 1"),
        (("succeeded", "succeeded"), None, "the last apply did not finish"),
        (("succeeded", "succeeded"), "an apply", "no job"),
    ],
)
def test_a_setup_that_has_not_succeeded_is_the_headline(statuses, locked_by, said):
    assert shown(with_setups(*statuses), locked_by)[0] == f"train on local: {said}"


def test_a_service_has_an_address_while_its_job_runs_and_a_job_has_a_duration():
    keys = {"resources": {"ports": 8080, "accelerators": "L4:2"}, "service": {"readiness_probe": "/"}, "run": "serve"}
    state = state_after(keys, {}, "running")
    (head,) = state.members
    state = state.with_hosts({head.id: replace(head.host, endpoint=Endpoint("me", "2001:db8::1", 22, "10.0.0.1"))})
    assert shown(state)[1] == "  service at http://[2001:db8::1]:8080" and shown(state)[-1].endswith("L4:2")
    times = {"started_at": "2025-03-01T09:00:00Z", "ended_at": "2025-03-01T09:00:42Z"}
    ended = shown(replace(state, job=replace(state.job, status="cancelled", **times)))
    assert ended[0] == "train on local: job 1 cancelled after 42s" and "service" not in ended[1]


def test_a_complete_cluster_has_no_table_and_no_drift(here):
    state = state_after(KEYS, {})
    state = replace(without_machines(state, here), established=False, complete=Completion(state.machines, ()))
    said = "train is complete: job 1 succeeded, and its machines are gone."
    assert shown(state) == [said] == [closing_line(reporting.cluster_status(state, None))]
    assert survey(Store("store"), state).findings == []
    cut_off = replace(state_after(KEYS, {}), complete=state.complete)
    assert shown(cut_off)[0] == "train on local: the last apply did not finish; job 1 succeeded"


def test_a_target_is_a_name_a_spec_a_folder_or_a_pattern(here, monkeypatch):
    monkeypatch.setenv("MUSTER_STATE", "store")
    (here / "sweep").mkdir()
    for name in ("sw-1", "sw-2", "sw-3", "other"):
        file = f"sweep/{name}.yaml" if name != "other" else "other.yaml"
        (here / file).write_text("resources: {cloud: local}\n")
        state = replace(
            without_machines(state_after({}, {}), here), name=name, lineage=name, origin=Origin(file, ".", name)
        )
        with Transaction(Store("store"), name, "apply") as transaction:
            transaction.save(state)
            if name == "sw-3":
                transaction.forget()

    def names(report):
        return [cluster.name for cluster in report.clusters]

    for command in (muster.status, muster.state_list):
        assert names(command("sweep/")) == names(command("sw-*")) == ["sw-1", "sw-2"]
        assert names(command("other.yaml", "sw-2")) == ["other", "sw-2"]
        with pytest.raises(MusterError, match="No such cluster"):
            command("sweep/sw-3.yaml")
    assert names(muster.status("sw-*", all_stores=True)) == muster.drift("sw-*").checked == ["sw-1", "sw-2"]
    assert names(muster.cost("sweep")) == names(muster.cost("sw-*")) == ["sw-1", "sw-2", "sw-3"]
    assert muster.state_history("sweep/sw-3.yaml").cluster == "sw-3"
    assert muster.state_pull("o*") == muster.state_pull("other")
    with pytest.raises(MusterError, match="Several clusters"):
        muster.state_forget("sw-*")
