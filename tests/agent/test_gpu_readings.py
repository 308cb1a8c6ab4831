"""nvidia-smi's answers, as drivers give them, and what drift makes of them."""

import pytest

from muster.engine.agent import gpu_readings
from muster.engine.agent.gpu_readings import Gpu, Readings, parse
from muster.engine.observe.gpus import check_gpus
from muster.engine.state.model import Host, Machine, Member
from muster.schemas.diagnostics import Diagnostic
from muster.stacks.machines import Shape
from muster.stacks.provider import Capabilities
from tests.support.lab import command_line, eventually

FIRST = "0, 97, 40960, 81559, 0, 61, NVIDIA H100 80GB HBM3\n"
SECOND = "1, 0, 4, 81559, 0, 33, NVIDIA H100 80GB HBM3\n"
LOST = "Unable to determine the device handle for GPU1: 0000:0A:00.0: Unknown Error\n"
NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver. Make sure that it runs.\n"


class StandInNode:
    def __init__(self, accelerators, readings, *, is_shared=False):
        self.member = Member(0, "id", Machine("node", 0, 1, Shape("type", accelerators), "running", (Host(),)), Host())
        self.capabilities, self._readings = Capabilities(is_shared=is_shared), readings

    def call(self, function, timeout):
        return self._readings


def kinds(node, *, is_billed=True):
    found = check_gpus(node, "train", is_billed=is_billed)
    return [each.summary if isinstance(each, Diagnostic) else each.kind for each in found]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("output", "status", "found"),
    [
        pytest.param(FIRST + SECOND, 0, [], id="healthy"),
        pytest.param(FIRST + "1, [N/A], [Insufficient Permissions], [N/A], [N/A], 40, NVIDIA H100\n", 0, [], id="mig"),
        pytest.param(FIRST + SECOND + "WARNING: infoROM is corrupted at gpu 0000:0A:00.0\n", 14, [], id="warning"),
        pytest.param(FIRST, 0, ["gpu_missing"], id="one-too-few"),
        pytest.param(LOST + FIRST, 0, ["gpu_missing"], id="off-the-bus"),
        pytest.param(LOST, 255, ["gpu_missing"], id="off-the-bus-and-none-listed"),
        pytest.param(FIRST + "1, [N/A], 9, 81559, [N/A], [GPU requires reset], H100\n", 0, ["gpu_missing"], id="reset"),
        pytest.param("No devices were found\n", 6, ["gpu_missing"], id="none"),
        pytest.param(NO_DRIVER, 9, ["gpu_missing"], id="no-driver"),
        pytest.param(FIRST + "1, 0, 4, 81559, 2, 33, NVIDIA H100\n", 0, ["gpu_errors"], id="ecc"),
        pytest.param('Field "x" is not a valid field to query.\n', 2, ["GPUs not checked"], id="unknown-field"),
        pytest.param("GPU 0: H100 (UUID: GPU-1)\n", 0, ["GPUs not checked"], id="another-format"),
    ],
)
def test_what_drift_makes_of_an_answer(output, status, found):
    assert kinds(StandInNode({"H100": 2}, parse(output, status))) == found


@pytest.mark.unit
def test_only_real_nvidia_gpus_are_checked():
    for name in ("tpu-v2-8", "MI300X", "Radeon Pro V520", "Inferentia2", "Trainium", "Gaudi HL-205"):
        assert kinds(StandInNode({name: 8}, parse(NO_DRIVER, 9))) == []
    for laptop in (None, parse(NO_DRIVER, 9), parse("0, 1, 2, 8188, [N/A], 40, NVIDIA GeForce RTX 4060\n", 0)):
        assert kinds(StandInNode({"H100": 8}, laptop), is_billed=False) == []
    assert kinds(StandInNode({"H100": 8}, None)) == ["GPUs not checked"]


@pytest.mark.unit
def test_an_own_host_is_not_to_be_replaced():
    (found,) = check_gpus(StandInNode({"H100": 2}, parse(LOST + FIRST, 0), is_shared=True), "train", is_billed=False)
    assert found.actual == f"1 working GPU; {LOST.strip()}" and "--replace" not in found.advice


def test_the_agent_reads_a_stand_in_and_ends_one_that_hangs(agent):
    agent.stand_in(**{"nvidia-smi": f"printf '{FIRST}'; printf '{LOST}' >&2"})
    first = Gpu(0, "NVIDIA H100 80GB HBM3", 97, 40960, 81559, 0, None)
    assert agent.node.call(gpu_readings.read, 60) == Readings([first], LOST.strip())
    agent.stand_in(**{"nvidia-smi": "sleep 999; true"})
    assert agent.node.call(gpu_readings.read, 0.1) == Readings([], "nvidia-smi did not answer within 0.1 s")
    eventually(lambda: not any("sleep 999" in command_line(process) for process in agent.processes()))
