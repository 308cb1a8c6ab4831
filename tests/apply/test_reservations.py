"""The cost cap, for applies that run side by side."""

import subprocess
import sys
import threading

import pytest
from msgspec.structs import replace

from muster import MusterError
from muster.engine.apply.reservations import reserve
from muster.engine.nodes.tasks import in_parallel
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.stacks import registry
from tests.support.model import plan_for, state_after

AWS = registry.open_catalog("aws")
T4 = {"resources": {"cloud": "aws", "region": "us-east-1", "accelerators": "T4", "disk_size": 730}}  # $0.606


def capped(name):
    """The cap has room for one."""
    plan = plan_for(T4, {}, cloud=AWS)
    return replace(plan, spec=replace(plan.spec, name=name), max_hourly_cost=1)


def reserve_as_an_apply(store, name):
    with Transaction(store, name, "apply"):
        reserve(store, [capped(name)])


def test_of_two_applies_that_both_saw_room_one_goes_on(place, monkeypatch):
    store = Store(place.address)
    store.initialise()
    both_have_looked, have_waited, states = threading.Barrier(2), set(), Store.states

    def look_in_step(store):
        found = states(store)
        if store not in have_waited:
            have_waited.add(store)
            both_have_looked.wait(120)
        return found

    with Transaction(store, "a", "apply"), Transaction(store, "b", "apply"), monkeypatch.context() as patch:
        patch.setattr(Store, "states", look_in_step)
        results = in_parallel("ab", lambda name: reserve(Store(place.address), [capped(name)]))
    (refusal,) = filter(None, results)
    assert "could cost $1.21 an hour" in str(refusal) and "which is running now" in str(refusal)

    reserve_as_an_apply(store, "c")  # the winner has ended, with no machines
    with Transaction(store, "c", "apply") as transaction:
        transaction.save(replace(state_after(T4, {}, cloud=AWS), name="c"))
    with pytest.raises(MusterError, match="Over the cost cap"):
        reserve_as_an_apply(store, "d")


HOLD_A_RESERVATION = """
from tests.apply.test_reservations import *
store = Store(sys.argv[1])
transaction = Transaction(store, "killed", "apply")
reserve(store, [capped("killed")])
print("reserved", flush=True)
input()
"""


def test_a_killed_apply_holds_no_room(tmp_path, request):
    store = Store(str(tmp_path / "store"))
    command = [sys.executable, "-c", HOLD_A_RESERVATION, store.address]
    with subprocess.Popen(command, cwd=request.config.rootpath, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline() == b"reserved\n"
        with pytest.raises(MusterError, match="an apply of killed"):
            reserve_as_an_apply(store, "next")
        other.kill()
    reserve_as_an_apply(store, "next")


def test_the_command_keeps_to_a_saved_plans_cap_beside_another_apply(lab):
    lab.spec(**T4)
    lab.run("plan", "train.yaml", "--max-hourly-cost", "1", "--out", "saved.plan")
    store = Store(str(lab.project / ".muster"))
    with Transaction(store, "other", "apply"):
        reserve(store, [capped("other")])
        for words in (("saved.plan",), ("train.yaml", "-y", "--max-hourly-cost", "1")):
            assert "an apply of other" in lab.run("apply", *words, code=1).err
    assert store.states() == []


def test_machines_in_doubt_count_while_their_apply_runs_and_then_only_if_the_cloud_has_them(tmp_path):
    store, state = Store(str(tmp_path / "store")), state_after({}, {})
    (machine,) = state.machines
    in_doubt = replace(
        state,
        site=replace(state.site, pins={"folder": str(tmp_path / "nodes")}),
        machines=(replace(machine, id=None, shape=replace(machine.shape, hourly_cost=1, stopped_hourly_cost=1)),),
        in_progress={"train.node[0]": "node"},
    )
    with Transaction(store, "train", "apply") as uncapped:
        uncapped.save(in_doubt)
        with pytest.raises(MusterError, match=r"train \$1.00"):
            reserve_as_an_apply(store, "next")
    reserve_as_an_apply(store, "next")
    (tmp_path / "nodes" / machine.key).mkdir(parents=True)
    with pytest.raises(MusterError, match=r"train \$1.00"):
        reserve_as_an_apply(store, "next")
