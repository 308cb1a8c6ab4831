"""Compares a host's GPUs, as its driver reports them, with those that its machine should have."""

from collections.abc import Iterator

from muster.engine.agent import gpu_readings
from muster.engine.agent.gpu_readings import Readings
from muster.engine.nodes.node import Node
from muster.schemas.accelerators import nvidia_count
from muster.schemas.diagnostics import Diagnostic, counted, note
from muster.stacks.machines import Deviation, Shape

_TIMEOUT = 30  # without persistence mode, nvidia-smi takes seconds for each GPU


def check_gpus(node: Node, cluster: str, *, is_billed: bool) -> list[Deviation | Diagnostic]:
    """Returns what is wrong with the host's NVIDIA GPUs, or a note if they cannot be checked."""
    machine = node.member.machine
    if not nvidia_count(machine.shape.accelerators):
        return []
    readings, address = node.call(gpu_readings.read, _TIMEOUT), machine.address(cluster)
    is_own = node.capabilities.is_shared
    if not (is_billed or is_own) and _is_rehearsed(machine.shape, readings):
        return []
    if not (readings and readings.is_conclusive):
        why = readings.complaint if readings else "it has no nvidia-smi"
        return [note("GPUs not checked", f"{address}: {why.rstrip('.')}.")]
    return list(deviations(address, machine.shape, readings, is_own=is_own))


def _is_rehearsed(shape: Shape, readings: Readings | None) -> bool:
    """Whether a node that shares this machine's hardware has no GPU of the model that it was asked for."""
    models = [name.partition("-")[0].lower() for name in shape.accelerators]
    names = [gpu.name.lower().replace(" ", "") for gpu in readings.gpus] if readings else []
    return not any(model in name for model in models for name in names)


def deviations(address: str, shape: Shape, readings: Readings, *, is_own: bool) -> Iterator[Deviation]:
    """Yields findings that have advice, so that no plan acts on them: the repair costs a disk or a running job."""
    if is_own:
        advice = "Reboot the host. If that does not help, take it out of `hosts`."
    else:
        advice = f"Reboot the machine, or replace it and lose its disk: muster apply PATH --replace '{address}'"
    wanted, working = nvidia_count(shape.accelerators), [gpu for gpu in readings.gpus if not gpu.fault]
    causes = [f"GPU {gpu.index}: {gpu.fault}" for gpu in readings.gpus if gpu.fault]
    if readings.complaint:
        causes.append(readings.complaint.rstrip("."))
    if len(working) < wanted:
        actual = "; ".join([counted(len(working), "working GPU"), *causes])
        yield Deviation(address, "gpu_missing", counted(wanted, "working GPU"), actual, advice=advice)
    if errors := [f"{gpu.uncorrectable_errors} on GPU {gpu.index}" for gpu in working if gpu.uncorrectable_errors]:
        actual = f"uncorrectable ECC errors: {', '.join(errors)}"
        yield Deviation(address, "gpu_errors", "no uncorrectable ECC errors", actual, advice=advice)
