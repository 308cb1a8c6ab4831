"""Finds a GPU's nodes by their labels, each of which spells its model in a way of its own."""

from collections.abc import Iterable, Mapping

from muster.schemas.accelerators import NAMES
from muster.stacks.gpu_models import best_name, is_model

# The values that are known without a look at the nodes, which needs more than rights in a namespace.
_SPELLINGS = {
    "skypilot.co/accelerator": " ".join(name.lower() for name in NAMES if " " not in name),
    "nvidia.com/gpu.product": """
        Tesla-K80 Tesla-M60 Tesla-P4 Tesla-P40 Tesla-P100-PCIE-16GB Tesla-P100-SXM2-16GB Tesla-T4 NVIDIA-T4G
        Tesla-V100-PCIE-16GB Tesla-V100-SXM2-16GB Tesla-V100-PCIE-32GB Tesla-V100-SXM2-32GB
        NVIDIA-L4 NVIDIA-L40 NVIDIA-L40S NVIDIA-A10 NVIDIA-A10G NVIDIA-A16 NVIDIA-A30 NVIDIA-A40
        NVIDIA-A100-PCIE-40GB NVIDIA-A100-SXM4-40GB NVIDIA-A100-80GB-PCIe NVIDIA-A100-SXM4-80GB
        NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe NVIDIA-H100-NVL NVIDIA-H200 NVIDIA-H200-NVL NVIDIA-GH200-480GB
        NVIDIA-B200 NVIDIA-GB200 NVIDIA-GB300 NVIDIA-RTX-A4000 NVIDIA-RTX-A5000 NVIDIA-RTX-A6000
        NVIDIA-GeForce-RTX-3090 NVIDIA-GeForce-RTX-4090 NVIDIA-GeForce-RTX-5090 NVIDIA-RTX-6000-Ada-Generation
    """,
    "cloud.google.com/gke-accelerator": """
        nvidia-tesla-p4 nvidia-tesla-p100 nvidia-tesla-v100 nvidia-tesla-t4 nvidia-l4 nvidia-tesla-a100
        nvidia-a100-80gb nvidia-h100-80gb nvidia-h100-mega-80gb nvidia-h200-141gb nvidia-b200 nvidia-gb200
        nvidia-rtx-pro-6000
    """,
    "karpenter.k8s.aws/instance-gpu-name": "k80 m60 v100 t4 t4g a10g l4 l40s a100 h100 h200 b200",
    "gpu.nvidia.com/class": """
        A40 L40 L40S A100_PCIE_40GB A100_PCIE_80GB A100_NVLINK A100_NVLINK_80GB H100_PCIE H100_NVLINK_80GB H200 B200
        RTX_A4000 RTX_A5000 RTX_A6000
    """,
    "nebius.com/gpu-name": "L40S H100 H200 B200 B300",
}
RESOURCES = ("nvidia.com/gpu", "amd.com/gpu")
_NO_GPUS = ("tpu-", "Gaudi", "Inferentia", "Trainium")


def resource_for(name: str) -> str | None:
    """Returns what a pod asks for to get this accelerator. None for one that is no GPU."""
    if name.startswith(_NO_GPUS):
        return None
    return "amd.com/gpu" if name.startswith(("MI", "Radeon")) else "nvidia.com/gpu"


def label_values(name: str, nodes_labels: Iterable[Mapping[str, str]] = ()) -> dict[str, list[str]]:
    """Returns, for each label, the values that mean this GPU: the known ones, and those that these nodes have."""
    nodes = list(nodes_labels)
    found = {}
    for label, known in _SPELLINGS.items():
        values = {*known.split(), *(node[label] for node in nodes if label in node)}
        if matching := sorted(value for value in values if is_model(value, name)):
            found[label] = matching
    return found


def has_model(labels: Mapping[str, str], name: str) -> bool:
    return any(is_model(labels.get(label, ""), name) for label in _SPELLINGS)


def model_of(labels: Mapping[str, str]) -> str | None:
    """Returns the name by which a spec best asks for a node's GPUs."""
    return best_name([labels.get(label, "") for label in _SPELLINGS])
