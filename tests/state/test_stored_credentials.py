"""States and saved plans of release 0.1.0, which stored whatever the envs and the scripts held."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from muster.engine.plan import review, saved
from muster.engine.plans import Plan
from muster.engine.state import documents
from muster.engine.state.decoding import decode_state
from tests.support.released_credentials import (
    ENVS,
    MARKER,
    TASK,
    TYPED,
    plan_as_released,
    plan_today,
    save_as_released,
    state_as_released,
)

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]
RAY = {
    "cluster_name": "train",
    "provider": {"type": "aws", "region": "us-east-1"},
    "head_node_type": "head",
    "available_node_types": {
        "head": {"node_config": {"InstanceType": "m6i.large"}},
        "worker": {"node_config": {"InstanceType": "m6i.large"}, "min_workers": 1},
    },
    "docker": {"image": "ray", "container_name": "ray", "run_options": [f"-e WANDB_API_KEY={MARKER}"]},
    "initialization_commands": ["prepare"],
    "setup_commands": ["install", TYPED],
}
each_spec = pytest.mark.parametrize(
    "keys", [TASK | {"envs": ENVS}, TASK | {"setup": TYPED}, RAY | {"envs": ENVS}], ids=["envs", "script", "ray"]
)


def read_back(state):
    return decode_state(documents.encode(state), "state.json", "")


def saved_and_read(cluster):
    save_as_released(cluster, Path("saved"))
    return saved.read_plan(Path("saved"))


@each_spec
def test_a_state_loses_its_credentials_and_plans_no_change(keys):
    state = read_back(state_as_released(keys))
    assert MARKER.encode() not in documents.encode(state)
    assert read_back(state) == state
    assert plan_today(keys, state).changes == ()
    edited = plan_today(keys | {"envs": {"EPOCHS": 2}}, state)
    assert edited.changes and MARKER not in repr(edited)


@pytest.mark.parametrize(
    ("holder", "setting"),
    [("--lr 1e-4 --token hf_CREDENTIAL", "1e-4"), ("postgres://app:CREDENTIAL@staging/runs", "staging")],
)
def test_an_env_that_holds_a_credential_reruns_the_job_when_the_rest_of_it_changes(holder, setting):
    def task(value):
        return TASK | {"envs": {"ARGS": value.replace("CREDENTIAL", MARKER)}}

    state = read_back(state_as_released(task(holder)))
    assert plan_today(task(holder.replace("CREDENTIAL", "CREDENTIALrotated")), state).changes == ()
    edited = plan_today(task(holder.replace(setting, "other")), state)
    assert edited.change("run") and MARKER not in repr(edited)


@each_spec
def test_a_saved_plan_still_fits_its_state_and_its_review(keys):
    old, larger = state_as_released(keys), keys | {"ready": [{"command": "true"}]}
    plan = saved_and_read(plan_as_released(larger, old))
    (cluster,), state = plan.clusters, read_back(read_back(old))
    assert MARKER not in repr(cluster) and any(MARKER in value for value in plan.given_secrets["train"].values())
    assert cluster.basis == state.basis()
    assert cluster.machines == state.machines
    assert replace(state, generation=9).basis() != cluster.basis
    assert review.as_reviewed(Plan((plan_today(larger, state),), (), None), plan).changes


def test_a_saved_plan_that_cannot_be_migrated_whole_is_stale():
    keys = TASK | {"envs": ENVS}
    old = state_as_released(keys)
    (cluster,) = saved_and_read(plan_as_released(keys | {"power": "stopped"}, old)).clusters
    assert cluster.basis != read_back(old).basis()
