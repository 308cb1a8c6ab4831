"""Plans for Slurm, which need no cluster."""

import math
from pathlib import Path

import pytest
from msgspec.structs import replace

import muster
from muster.engine.agent.order_progress import Event, Progress
from muster.engine.state import orders
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import Host, Job, SetupRecord
from muster.engine.state.step_fingerprints import access_fingerprint
from muster.engine.state.store import Store
from muster.schemas.diagnostics import MusterError
from muster.schemas.slurm_settings import time_limit
from muster.stacks.machines import Site
from muster.stacks.slurm.preflight import Placement

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]
JOB = "num_nodes: 2\nsetup: prepare\nrun: train\n"


def plan(text="run: train", resources="", slurm=""):
    Path("train.yaml").write_text(f"resources: {{infra: slurm, {resources}}}\nconfig: {{slurm: {{{slurm}}}}}\n{text}")
    return muster.plan(muster.load("train.yaml"), state="store").clusters[0]


def request(**keys):
    return Placement("main").options(plan(**keys).machines[0].shape)[1:-1]


@pytest.mark.parametrize(
    ("resources", "options", "expected"),
    [
        ("", "", ["--cpus-per-task=2"]),
        ("accelerators: H100:2, memory: 1.5", "", ["--cpus-per-task=8", "--mem=1536M"]),
        ("cpus: 3+, memory: 2x", "", ["--cpus-per-task=3", "--mem=6144M"]),
        ("", "ntasks_per_node: 8", ["--ntasks-per-node=8"]),
        (
            "cpus: 16, memory: 8",
            "exclusive: true, mem-per-gpu: 9G",
            ["--mincpus=16", "--exclusive", "--mem-per-gpu=9G"],
        ),
        ("", "time: 12:00:00, account: 007, hold: false", ["--cpus-per-task=2", "--time=12:00:00", "--account=007"]),
    ],
)
def test_the_request(resources, options, expected):
    assert request(resources=resources, slurm=f"sbatch_options: {{{options}}}") == expected


def test_a_task_overrides_the_projects_options():
    Path("muster.toml").write_text('[slurm.sbatch_options]\naccount = "lab"\nqos = "high"\ntime = 12:00:00\n')
    options = request(slurm="sbatch_options: {qos: false, account: own}")
    assert options == ["--cpus-per-task=2", "--account=own", "--time=12:00:00"]


def test_the_sites_gres_and_feature_join_the_users_own():
    shape = plan(slurm="sbatch_options: {gres: 'nvme:1', constraint: 'a|b'}").machines[0].shape
    assert {"--gres=gpu:2,nvme:1", "--constraint=h100&(a|b)"} < {*Placement("main", "gpu:2", "h100").options(shape)}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5", 300), ("5:30", 330), ("1:00:00", 3600), ("2-3", 183600), ("1-0:30", 88200), ("0", math.inf), ("1h", None)],
)
def test_sbatchs_forms_of_a_time(text, seconds):
    assert time_limit(text) == seconds


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"text": "file_mounts: {/data: train.yaml}"}, "Use ~/data"),
        ({"text": "run: x\nartifacts: {/tmp/out: out}"}, "outside the cluster's home"),
        ({"text": "file_mounts: {~/data: 's3://data'}"}, "have no role"),
        ({"text": "power: stopped"}, "An allocation cannot stop"),
        ({"slurm": "sbatch_options: {wrap: x}"}, "Write that in `run`"),
        ({"slurm": "sbatch_options: {exp: ALL}"}, "cannot pass --export"),
        ({"slurm": "sbatch_options: {A: lab}"}, "not the long name"),
        ({"slurm": "sbatch_options: {gres: 'gpu:2'}"}, "Use resources.accelerators"),
        ({"slurm": 'sbatch_options: {comment: "a\\nb"}'}, "line break"),
        ({"slurm": "sbatch_options: {time: 2h}"}, "not a time that sbatch takes"),
    ],
)
def test_a_mistake_is_located_and_has_a_way_out(keys, said):
    with pytest.raises(MusterError) as raised:
        plan(**keys)
    (found,) = (each for each in raised.value.diagnostics if each.severity == "error")
    assert said in f"{found.detail} {found.fix}" and found.line and found.fix


@pytest.mark.parametrize(
    ("text", "teardown"),
    [
        ("run: x", "always"),
        ("run: x\nteardown: never", "never"),
        ("setup: x", "never"),
        ("run: x\nprotect: true", "never"),
    ],
)
def test_an_allocation_ends_with_its_job_by_default(text, teardown):
    assert plan(text).spec.teardown == teardown


@pytest.fixture
def ordered():
    """The state after `apply --detach`."""
    made = plan(JOB)
    setup, run = made.change("setup").inputs, made.change("run").inputs
    state = made.first_state("0123456789abcdef", Site("slurm", "main", {"host": "hpc"}))
    machines = (replace(made.machines[0], id="7", pending="waits"),)
    state = replace(state, machines=machines, resources=made.resources, established=True, generation=1)
    job = Job(1, "task", run, tuple(member.id for member in state.members), "starting", "2026-01-01T00:00:00Z")
    record = SetupRecord("setup-1", fingerprint(setup), "started")
    host = Host(access=access_fingerprint(made.spec, state.members), setup=record)
    return orders.with_order(replace(state, job=job, setups={record.inputs: setup}), host)


def replan(state, monkeypatch, text=JOB, **keys):
    monkeypatch.setattr(Store, "read", lambda self, name: state)
    return {change.type: (change.action, *change.risks) for change in plan(text, **keys).changes}


def with_machine(state, **fields):
    return replace(state, machines=(replace(state.machines[0], **fields),))


def test_an_order_stands_until_a_change_takes_its_place_as_a_whole(ordered, monkeypatch):
    assert replan(ordered, monkeypatch) == {}
    edited = JOB.replace("train", "evaluate")
    assert replan(ordered, monkeypatch, edited) == {"setup": ("setup",), "run": ("run",), "teardown": ("teardown",)}
    assert replan(with_machine(ordered, pending=None), monkeypatch, edited)["run"] == ("run", "interrupts_job")
    assert replan(ordered, monkeypatch, resources="cpus: 4")["node"] == ("replace",)


@pytest.mark.parametrize(
    ("progress", "status", "runs_again"),
    [
        (Progress("done"), "succeeded", False),
        (Progress("done"), "failed", False),
        (Progress("done"), "lost", True),
        (Progress("lost"), None, True),
        (Progress("failed", [Event("setup", 0, "failed")]), None, True),
    ],
)
def test_once_the_allocation_has_gone_only_a_job_that_did_not_end_runs_again(
    ordered, monkeypatch, progress, status, runs_again
):
    state = orders.settled(with_machine(ordered, id=None, pending=None), progress)
    state = replace(state, job=replace(state.job, status=status or state.job.status))
    assert replan(state, monkeypatch).keys() == ({"node", "setup", "run", "teardown"} if runs_again else set())


@pytest.mark.parametrize("keys", [{"slurm": "workdir: /scratch"}, {"resources": "infra: slurm/other"}])
def test_the_home_never_moves(ordered, monkeypatch, keys):
    monkeypatch.setattr(Store, "read", lambda self, name: ordered)
    Path("train.yaml").write_text(
        f"resources: {{{keys.get('resources', 'infra: slurm')}}}\nconfig: {{slurm: {{{keys.get('slurm', '')}}}}}\n{JOB}"
    )
    with pytest.raises(MusterError, match="never moves"):
        muster.plan(muster.load("train.yaml"), state="store")
