"""What the engine relies on in every provisioner, through one short life of a cluster."""

import pytest
from msgspec.structs import replace

import muster
from muster.stacks import registry
from tests.stacks.test_queue_provisioner import CLOUD as QUEUE
from tests.stacks.test_queue_provisioner import QueueCatalog, QueueProvisioner
from tests.support.operations import operation_for

EMULATED = [pytest.param(cloud, marks=pytest.mark.slow) for cloud in ("aws", "gcp")]


@pytest.fixture(params=["local", "ssh", QUEUE, *EMULATED])
def plan(request, lab, monkeypatch):
    """The plan of a new cluster of two machines."""
    cloud = request.param
    if cloud == "ssh":
        own = request.getfixturevalue("own")
        own.add("a"), own.add("b")
        lab.spec(resources={"cloud": cloud}, hosts=["a", "b"])
    elif cloud in ("aws", "gcp"):
        request.getfixturevalue(cloud).spec(num_nodes=2)
    else:
        lab.spec(resources={"cloud": cloud}, num_nodes=2)
    monkeypatch.setattr(registry, "_registered", {})
    registry.register(QUEUE, QueueCatalog, QueueProvisioner)
    for name in lab.env.keys() - {"TEST_LAB"}:
        monkeypatch.setenv(name, lab.env[name])
    monkeypatch.chdir(lab.project)
    return muster.plan(muster.load("train.yaml")).clusters[0]


def converge(operation, machines):
    provisioner, resources = operation.cluster.provisioner, operation.plan.resources
    provisioner.check(operation.blueprint(machines, resources), operation)
    operation.store_intent(machines)
    provisioner.converge(operation.blueprint(machines, resources), operation)
    operation.store_result(machines)
    return operation.transaction.state


def test_a_cluster_is_made_shrunk_and_destroyed(lab, plan):
    store = lab.root / "store"
    with operation_for(store, plan) as operation:
        provisioner = operation.cluster.provisioner
        provisioner.recover(operation)
        operation.transaction.save(plan.first_state("0123456789abcdef", plan.candidates[0].site))
        site = operation.preflight(operation.transaction.state, plan.machines)[0]
        operation.transaction.save(replace(operation.transaction.state, site=site))
        assert provisioner.observe(operation.record().cluster) == []
        state = converge(operation, plan.machines)
        assert provisioner.inspect(operation.blueprint(state.machines, state.resources)) == []

    provisioner = registry.open_provisioner(plan.cloud)  # a later command has only state and the cloud to go by
    live = provisioner.observe(state.identity)
    assert {machine.id: machine.key for machine in live} == state.identity.machines and len(live) == 2
    assert all(machine.power == "running" and bool(machine.endpoints) != bool(machine.pending) for machine in live)

    kept, dropped = state.machines
    (change,) = (change for change in plan.changes if change.address == dropped.address(plan.name))
    shrink = replace(plan, machines=(kept,), changes=(replace(change, action="delete"),))
    with operation_for(store, shrink) as operation:
        provisioner = operation.cluster.provisioner
        provisioner.recover(operation)
        state = converge(operation, shrink.machines)
        assert provisioner.observe(state.identity) == [machine for machine in live if machine.id == kept.id]
        provisioner.destroy(operation)
        assert provisioner.observe(state.identity) == []
