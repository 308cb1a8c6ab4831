"""Kubernetes' quantities, and what a pod asks for in them."""

from collections import Counter

from lightkube.utils.quantity import parse_quantity

from muster.stacks.kubernetes.names import Manifest

GB = 1 << 30


def amount(quantity: str | float) -> float:
    return float(parse_quantity(str(quantity)) or 0)


def asked_by(pod: Manifest, side: str) -> Counter[str]:
    """Adds up the `requests` or the `limits` of the containers that run together, in thousandths."""
    sidecars = (each for each in pod["spec"].get("initContainers") or () if each.get("restartPolicy") == "Always")
    total: Counter[str] = Counter()
    for container in (*pod["spec"]["containers"], *sidecars):
        resources = container.get("resources") or {}
        asked = (resources.get("limits") or {}) | (resources.get(side) or {})  # a request defaults to its limit
        total.update({name: thousandths(quantity) for name, quantity in asked.items() if quantity is not None})
    return total


def thousandths(quantity: str | float) -> int:
    return round(amount(quantity) * 1000)
