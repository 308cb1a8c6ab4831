"""Each label's spelling of a GPU."""

import pytest

from muster.stacks.kubernetes import gpus

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("label", "value", "model", "others"),
    [
        ("skypilot.co/accelerator", "a100-80gb", "A100-80GB", ["A100-40GB", "A10"]),
        ("skypilot.co/accelerator", "mi300x", "MI300X", ["MI250"]),
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3", "H100", ["H100-NVL", "H200", "A100-80GB"]),
        ("nvidia.com/gpu.product", "NVIDIA-A100-SXM4-40GB", "A100", ["A100-80GB", "A40"]),
        ("nvidia.com/gpu.product", "NVIDIA-L40S", "L40S", ["L4", "L40"]),
        ("nvidia.com/gpu.product", "NVIDIA-GeForce-RTX-4090", "RTX4090", ["RTX3090"]),
        ("nvidia.com/gpu.product", "Tesla-V100-SXM2-32GB", "V100-32GB", ["P100"]),
        ("cloud.google.com/gke-accelerator", "nvidia-tesla-t4", "T4", ["T4g", "P4"]),
        ("cloud.google.com/gke-accelerator", "nvidia-h100-mega-80gb", "H100-MEGA", ["H200"]),
        ("karpenter.k8s.aws/instance-gpu-name", "a10g", "A10G", ["A10", "A100"]),
        ("gpu.nvidia.com/class", "H100_NVLINK_80GB", "H100", ["H100-NVL"]),
        ("nebius.com/gpu-name", "B200", "B200", ["GB200"]),
    ],
)
def test_a_label_names_its_model_and_no_other(label, value, model, others):
    assert gpus.model_of({label: value}) == model
    assert value in gpus.label_values(model)[label]
    assert [name for name in others if gpus.has_model({label: value}, name)] == []


def test_an_unusual_spelling_is_taken_from_the_nodes_and_a_slice_is_no_gpu():
    label = "nvidia.com/gpu.product"
    values = gpus.label_values("A100", [{label: "GRID-A100-Custom"}, {label: "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb"}])
    assert [value for value in values[label] if "Custom" in value or "MIG" in value] == ["GRID-A100-Custom"]
