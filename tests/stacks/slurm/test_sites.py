"""Sites that the rig is not, by what their commands print."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from muster.schemas.spec import Resources
from muster.stacks.errors import CloudError
from muster.stacks.machines import Shape
from muster.stacks.slurm import login_node, partitions
from muster.stacks.slurm.allocations import Allocations
from muster.stacks.slurm.preflight import Preflight
from muster.stacks.slurm.shell import Answer

pytestmark = pytest.mark.unit

NODES = [
    "c1|cpu|idle|64|256000|(null)|(null)|rome|",
    "a1|typed|mixed|64|512000|gpu:a100_80gb:4(S:0-1),shard:32|gpu:a100_80gb:1(IDX:0),shard:0|(null)|",
    "a2|typed|drained|64|512000|gpu:a100_80gb:4(S:0-1)|gpu:a100_80gb:0(IDX:N/A)|(null)|",
    "m1|typed|idle|64|512000|gpu:a100_3g.20gb:8|gpu:a100_3g.20gb:0|(null)|",
    "v1|untyped|idle~|32|192000|gpu:2|gpu:(null):0(IDX:N/A)|ib,v100|",
    "x1|silent|allocated|32|192000|gpu:8|gpu:8|(null)|",
]
LIMITS = "State=UP MaxTime=2-00:00:00 DefaultTime=NONE MaxNodes=UNLIMITED PreemptMode=OFF"
PARTITIONS = [
    f"PartitionName={name} Default={'YES' if name == 'cpu' else 'NO'} {LIMITS}"
    for name in ("typed", "untyped", "cpu", "silent")
]


def answering(**answers):
    def call(function, *words):
        return Answer(0, answers.get(function, []), "")

    return SimpleNamespace(call=call, host="hpc", title="hpc")


SITE = answering(list_nodes=NODES, list_partitions=PARTITIONS)


def placed(accelerators, hosts=1, **attributes):
    warnings = []
    shape = Shape("allocation", accelerators, {"--time": "60", **attributes}, hosts)
    return *Preflight(SITE, None, warnings.append)._place(shape), *(found.summary for found in warnings)


@pytest.mark.parametrize(
    ("accelerators", "expected"),
    [
        ({}, ("cpu", "", "")),
        ({"A100": 2}, ("typed", "gpu:a100_80gb:2", "")),
        ({"A100-80GB": 4}, ("typed", "gpu:a100_80gb:4", "")),
        ({"a100_3g.20gb": 1}, ("typed", "gpu:a100_3g.20gb:1", "")),
        ({"V100": 1}, ("untyped", "gpu:1", "v100")),
    ],
)
def test_a_gpu_gets_the_sites_own_name(accelerators, expected):
    assert placed(accelerators) == expected


def test_gpus_of_no_stated_model_are_taken_only_where_the_spec_sends_it_or_the_site_states_none():
    assert placed({"H100": 8}, partition="silent") == ("silent", "gpu:8", "", "GPU model not checked")
    for accelerators, hosts in (({"H100": 8}, 1), ({"A100": 8}, 1), ({"A100": 1}, 3), ({"A100-40GB": 1}, 1)):
        with pytest.raises(CloudError, match="No partition gives"):
            placed(accelerators, hosts)


def test_offers_count_the_gpus_that_a_job_could_get():
    found = {(o.machine.name, *o.machine.accelerators): o.free_gpus for o in partitions.offers(SITE, Resources())}
    assert found == {
        ("cpu",): 0,
        ("typed", "A100-80GB"): 3,
        ("typed", "a100_3g.20gb"): 8,
        ("untyped", "V100"): 2,
        ("silent", "GPU"): 0,
    }


@pytest.mark.parametrize(
    ("state", "output", "why", "was_cancelled"),
    [
        (None, ["mark output", "*** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***"], "cancelled", True),
        (None, [], "cancelled", True),
        (None, ["mark output", "*** JOB 7 ON n1 CANCELLED AT 17 DUE TO NODE FAILURE, SEE"], "node failed", False),
        (None, ["mark output"], "See ", False),
        (None, ["mark output", "mark preempted"], "preempted", False),
        ("CANCELLED", ["mark output", "*** JOB 7 ON n1 CANCELLED AT 17 DUE TO PREEMPTION ***"], "preempted", False),
        ("TIMEOUT", ["mark output"], "time limit", False),
        ("BOOT_FAIL", [], "BOOT_FAIL", False),
        ("FAILED", ["mark output", "muster: n2: sshd does not start."], "sshd does not start", False),
    ],
)
def test_what_ended_an_allocation_is_known_even_once_slurm_has_forgotten_it(state, output, why, was_cancelled):
    shell = answering(list_jobs=[f"job 7 node-0-g1 {state} 1 2 None"] if state else [], describe_end=output)
    ending = Allocations(shell, "train", "lineage", "/home").ending("7", "node-0-g1")
    assert why in ending.why and ending.was_cancelled == was_cancelled


def test_plain_slurm_stands_for_the_configured_login_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    Path(tmp_path, ".slurm").mkdir()
    entries = "Host gate\n\nhost hpc hpc.example # main\n  ProxyJump me@gate:22\nHost=other\nHost *\n  HostName x\n"
    Path(tmp_path, ".slurm/config").write_text("\ufeff" + entries.replace("\n", "\r\n"))
    assert login_node.hosts_for("slurm") == ["hpc", "other"]
