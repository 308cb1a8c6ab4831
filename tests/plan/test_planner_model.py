"""The planner against a model: any run of edits, applies, failures and drift, for a task and for a Ray file."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from muster.engine.observed import Drift
from muster.engine.plan import saved
from muster.engine.plan.planner import Request, make_plan
from muster.engine.plans import Plan
from muster.engine.state import documents
from muster.engine.state.decoding import decode_state
from muster.engine.state.model import HOST_SCRIPTS, Host, member_id
from muster.stacks import registry
from tests.support.faults.trial_size import sized
from tests.support.model import LOCAL, ORIGIN, carried_out, manifest, spec_from

CLOUDS = {"local": LOCAL, "aws": registry.open_catalog("aws")}
KNOBS = {
    "workers": st.integers(0, 3),
    "others": st.integers(0, 2),
    "kind": st.sampled_from(["m6i.large", "m6i.xlarge"]),
    "disk": st.sampled_from([100, 200]),
    "setup": st.sampled_from(["", "a", "b"]),
    "run": st.sampled_from(["a", "b"]),
    "power": st.sampled_from(["running", "running", "stopped"]),
    "keeps": st.booleans(),
    "port": st.sampled_from([None, 80, 443]),
    "env": st.sampled_from(["a", "b"]),
    "file": st.sampled_from(["a", "b"]),
}


def task(workers, kind, disk, setup, run, power, keeps, port, env, **_):
    resources = {"instance_type": kind, "disk_size": disk, "ports": port, "region": "us-east-1"}
    keys = {"num_nodes": 1 + workers, "resources": resources, "workdir": ".", "power": power, "detach": keeps}
    return keys | {"setup": setup, "run": run, "envs": {"A": env, "B": 1}}


def ray(workers, others, kind, disk, setup, run, power, keeps, **_):
    disks = [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": disk}}]
    plain = {"node_config": {"InstanceType": "m6i.large"}, "resources": {}}
    varied = {"node_config": {"InstanceType": kind, "BlockDeviceMappings": disks}, "resources": {}}
    return {
        "cluster_name": "train",
        "max_workers": 9,
        "provider": {"type": "aws", "region": "us-east-1", "cache_stopped_nodes": keeps},
        "head_node_type": "head",
        "available_node_types": {
            "head": plain,
            "a": varied | {"min_workers": workers},
            "b": plain | {"min_workers": others},
        },
        "file_mounts": {"~/sky_workdir": "."},
        "setup_commands": [setup] if setup else [],
        "worker_start_ray_commands": [run],
        "power": power,
    }


def broken_off(plan, state, made):
    """What is stored when Pulumi stops part of the way: the intent, with the first `made` new machines in it."""
    existing = {(m.group, m.index): m for m in state.machines if m.id}
    planned = {
        (m.group, m.index): replace(m, id=m.key if rank < made else None) for rank, m in enumerate(plan.machines)
    }
    order = dict.fromkeys([*((m.group, m.index) for m in state.machines), *planned])
    return replace(
        state,
        machines=tuple(machine for slot in order if (machine := existing.get(slot) or planned.get(slot))),
        in_progress={change.address: change.type for change in plan.changes if change.is_infrastructure},
        generation=max(state.generation, *(machine.generation for machine in plan.machines)),
    )


def check_only_what_was_shown(plan, before, after):
    shown = {change.address: change for change in plan.changes}
    old, new = ({machine.key: machine for machine in state.machines if machine.id} for state in (before, after))
    for key in old.keys() | new.keys():
        change = shown.get((old.get(key) or new[key]).address("train"))
        if key not in new:
            assert change.action in ("delete", "replace") and "loses_disk" in change.risks
        elif key not in old:
            assert change.action in ("create", "replace") and new[key].generation > before.generation
        else:
            assert change or old[key] == replace(new[key], hosts=old[key].hosts)
    for resource in (*before.resources, *after.resources):
        assert (resource in before.resources and resource in after.resources) or f"train.{resource.name}" in shown
    if before.job and before.job.live and after.job is not before.job:
        assert any("interrupts_job" in change.risks for change in plan.changes)


def check_ranks(plan, before, after):
    old, new = ([(m.machine.group, m.machine.index) for m in state.members] for state in (before, after))
    survivors = [slot for slot in old if slot in new]
    assert new[: len(survivors)] == survivors
    assert new[0] == old[0] == (plan.spec.groups[0].name, 0)


@functools.cache
def spec_written(text):
    return spec_from(json.loads(text))


class Planner(RuleBasedStateMachine):
    @initialize(dialect=st.sampled_from([task, ray]), cloud=st.sampled_from(sorted(CLOUDS)), data=st.data())
    def write(self, dialect, cloud, data):
        self.dialect, self.cloud, self.state = dialect, CLOUDS[cloud], None
        self.edited = {}
        self.knobs = data.draw(st.fixed_dictionaries(KNOBS))

    @property
    def files(self):
        return manifest({"f": self.knobs["file"]})

    def plan(self, state, **options):
        spec = spec_written(json.dumps(self.dialect(**self.knobs))).in_store(self.cloud.store)
        return make_plan(
            Request(spec, ORIGIN, self.files, drift=Drift(paths=self.edited), **options), state, self.cloud
        )[0]

    def carry_out(self, plan, failing=None):
        before, self.state = self.state, carried_out(plan, self.state, self.files, failing)
        self.edited = {}
        if failing is None:
            assert self.plan(self.state).changes == ()
        elif any(failing in change.ranks for change in plan.changes if change.type in (*HOST_SCRIPTS, "run")):
            assert self.plan(self.state).changes
        if before:
            check_only_what_was_shown(plan, before, self.state)
            check_ranks(plan, before, self.state)

    @rule(data=st.data(), name=st.sampled_from(sorted(KNOBS)))
    def edit(self, data, name):
        self.knobs[name] = data.draw(KNOBS[name])

    @rule(failing=st.sampled_from([None, None, 0, 1]))
    def apply(self, failing):
        self.carry_out(self.plan(self.state), failing)

    @precondition(lambda self: self.state)
    @rule(data=st.data())
    def replace_a_node(self, data):
        victim = data.draw(st.sampled_from(self.state.machines))
        self.carry_out(self.plan(self.state, replace=frozenset([victim.address("train")])))
        assert victim.key not in [member.machine.key for member in self.state.members]

    @precondition(lambda self: self.state)
    @rule(made=st.integers(0, 4))
    def fail_in_pulumi(self, made):
        self.state = broken_off(self.plan(self.state), self.state, made)
        assert self.state.in_progress.keys() <= {change.address for change in self.plan(self.state).changes}

    @precondition(lambda self: self.state and self.state.job and self.state.job.live)
    @rule(status=st.sampled_from(["succeeded", "failed", "cancelled"]))
    def end_the_job(self, status):
        self.state = replace(self.state, job=replace(self.state.job, status=status))

    @precondition(lambda self: self.state)
    @rule(data=st.data(), fate=st.sampled_from(["gone", "stopped", "edited"]))
    def drift(self, data, fate):
        victim = data.draw(st.sampled_from(self.state.machines))
        (host,) = victim.hosts
        fields = {
            "gone": {"id": None, "hosts": (Host(),)},
            "stopped": {"power": "stopped", "hosts": (host.rebooted(),)},
            "edited": {},
        }
        if fate == "edited" and host.files:
            self.edited[member_id(victim.key, 0)] = {"file_changed": ("~/sky_workdir/f",)}
        machines = tuple(replace(m, **fields[fate]) if m is victim else m for m in self.state.machines)
        job = self.state.job
        job = replace(job, status="lost") if job and job.live and fate != "edited" else job
        self.state = replace(self.state, machines=machines, job=job)

    @invariant()
    def equal_inputs_give_equal_bytes_which_read_back_equal(self):
        plan = self.plan(self.state)
        stored = self.state and decode_state(documents.encode(self.state), "state.json", "")
        assert stored == self.state
        with tempfile.TemporaryDirectory() as folder:
            first, second = Path(folder, "first"), Path(folder, "second")
            saved.write_plan(Plan((plan,), (), None), first)
            saved.write_plan(Plan((self.plan(stored),), (), None), second)
            assert first.read_bytes() == second.read_bytes()
            assert saved.read_plan(first).clusters == (plan,)


TestPlanner = Planner.TestCase
TestPlanner.settings = settings(max_examples=sized(25, 200), stateful_step_count=sized(20, 40), phases=["generate"])

PLANNING = """
import sys, muster
from muster.engine.state import documents
for path in sys.argv[1:]:
    sys.stdout.buffer.write(documents.encode(muster.plan(muster.load(path)).clusters))
"""


def test_another_process_plans_the_same_bytes(lab):
    lab.write("data/a.py", "a")
    command = [sys.executable, "-c", PLANNING, *(Path(__file__).parents[1] / "support/faults/seeds").glob("*.yaml")]
    hashings = ({"PYTHONHASHSEED": str(seed)} for seed in range(sized(2, 10)))
    (planned,) = {subprocess.check_output(command, cwd=lab.project, env=lab.env | seed) for seed in hashings}
    assert planned.count(b'"mode": "apply"') == 4
