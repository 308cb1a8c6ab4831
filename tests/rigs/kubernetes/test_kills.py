"""The seeded kill trial: whenever a command dies, the next one leaves no pod, claim or Service too many."""

import collections
import itertools
import random

import pytest

from muster.engine.state.store import Store
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.kubeconfig import find_context
from tests.support.faults.cluster_lives import APPLY, DESTROY
from tests.support.faults.interrupter import KILLS, files_under, interrupt
from tests.support.faults.trial_size import sized
from tests.support.kubernetes.namespace import resources

pytestmark = pytest.mark.rig
# The command, the nodes and own volumes that it leaves, and about how many changes it makes.
STEPS = {
    "create": (APPLY, 1, 1, 14),
    "grow": (APPLY, 2, 1, 10),
    "replace": (APPLY, 1, 2, 16),
    "destroy": (DESTROY, 0, 0, 8),
}


@pytest.mark.parametrize(("count", "seed"), sized([(4, 1)], [(20, 1), (20, 2)]))
def test_after_a_kill_nothing_is_leaked(lab, k, monkeypatch, count, seed):
    monkeypatch.setenv("KUBECONFIG", str(k.kubeconfig))
    api, chance, began = Api(find_context(None)), random.Random(seed), k.contents()
    lab.env["MUSTER_STATE"] = str(lab.root / "store")
    store, kinds, struck = Store(lab.env["MUSTER_STATE"]), itertools.cycle(KILLS), collections.Counter()

    def objects():
        return [api.find(plural) for plural in ("pods", "persistentvolumeclaims", "services")]

    def activity():
        return objects(), files_under(lab.root / "store")

    while struck.total() < count:
        for number, (name, (command, nodes, own, span)) in enumerate(STEPS.items()):
            if command == APPLY:
                config = k.provide_volumes(2) | {"access_mode": "ReadWriteMany"}  # a kill may waste one
                volumes = {f"/v{n}": {"size": 1, "config": config} for n in range(own)}
                run = f"echo {number} $MUSTER_NODE_RANK >>/v0/starts"
                lab.spec(resources=resources(ports=8000), num_nodes=nodes, volumes=volumes, run=run)
            kind, moment = next(kinds), chance.randint(1, span)
            print(f"{name}: {kind} at moment {moment}")
            outcome = interrupt(lab, command, activity, kind, moment, chance.uniform(0, 0.03))
            struck[name] += outcome.seconds_to_exit is not None
            if command == DESTROY or (name != "create" and chance.random() < 0.2):
                lab.run(*DESTROY)
                break
            lab.run(*APPLY)
            pods, claims, services = objects()
            assert (len(pods), len(claims), len(services)) == (nodes, own, 2) and lab.planned() == {}
            recorded = {machine.id for machine in store.require("train").machines}
            assert {f"{pod['metadata']['uid']}/{pod['metadata']['name']}" for pod in pods} == recorded
            starts = k("exec", k.pod("train-0"), "--", "sort", "/v0/starts").splitlines()
            assert starts == ["0 0", "1 0", "1 1", "2 0"][: (1, 3, 4)[number]]
        assert k.contents() == began
    print(f"\nfigures: kubernetes: struck in {dict(struck)}")
