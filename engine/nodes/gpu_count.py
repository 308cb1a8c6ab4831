"""Counting GPUs on the node, for a machine type that muster does not know."""

from collections.abc import Collection

from muster.schemas.accelerators import UNKNOWN_GPU
from muster.stacks.machines import Shape

_VARIABLES = [f"{prefix}_NUM_GPUS_PER_NODE" for prefix in ("MUSTER", "SKYPILOT", "SKY")]


def gpu_count_exports(shape: Shape, set_by_spec: Collection[str]) -> str:
    """Returns shell lines that replace the assumed count with the driver's, once the driver answers."""
    names = [name for name in _VARIABLES if name not in set_by_spec]
    if UNKNOWN_GPU not in shape.accelerators or not names:
        return ""
    first, *others = names
    assumed = shape.accelerators[UNKNOWN_GPU]
    counting = f"""export {first}="$(nvidia-smi -L 2>/dev/null | grep -c ^GPU | sed 's/^0$/{assumed}/')"\n"""
    return counting + "".join(f'export {name}="${first}"\n' for name in others)
