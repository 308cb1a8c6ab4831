"""What the cluster's own nodes have. Seeing them takes more than rights in a namespace, so it is optional."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from muster.schemas.diagnostics import Diagnostic, error, failure, listed, warning
from muster.schemas.spec import Quantity, Resources
from muster.stacks.errors import CloudError
from muster.stacks.kubernetes import gpus
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.quantities import GB, amount, asked_by
from muster.stacks.machines import Shape
from muster.stacks.pricing.offers import Offer
from muster.stacks.pricing.price_tables import MachineType

_UNLABELLED = "unlabelled"


def all_nodes(api: Api) -> list[Manifest] | None:
    return api.find_if_allowed("/api/v1/nodes")


def labels_of(node: Manifest) -> dict[str, str]:
    return dict(node["metadata"].get("labels", {}))


def _allocatable(node: Manifest, resource: str) -> float:
    return amount(node.get("status", {}).get("allocatable", {}).get(resource, 0))


def _gpus_on(node: Manifest) -> dict[str, float]:
    count = sum(_allocatable(node, resource) for resource in gpus.RESOURCES)
    return {gpus.model_of(labels_of(node)) or _UNLABELLED: count} if count else {}


def _has(node: Manifest, accelerators: Mapping[str, int]) -> bool:
    return all(
        gpus.has_model(labels_of(node), name) and _allocatable(node, gpus.resource_for(name) or "") >= count
        for name, count in accelerators.items()
    )


def check_gpus(nodes: list[Manifest], shape: Shape, warn: Callable[[Diagnostic], None], *, had_them: bool) -> None:
    """Raises if no node could hold the pod, unless one may come: the spec is ready to wait, or the cluster had one."""
    if any(_has(node, shape.accelerators) for node in nodes):
        return
    ((name, count),) = shape.accelerators.items()
    kinds = sorted({f"{model}:{number:g}" for node in nodes for model, number in _gpus_on(node).items()})
    detail = f"No node has {name}:{count}. The nodes have {listed(kinds, most=10) or 'no GPUs'}."
    if had_them or shape.attributes.keys() & {"provision_timeout", "queue"}:
        warn(warning("No node has these GPUs", detail, "muster waits, in case an autoscaler adds one."))
        return
    fix = "If an autoscaler will add one, set config.kubernetes.provision_timeout."
    if any(kind.startswith(_UNLABELLED) for kind in kinds):
        fix = f"Name a node's model with `kubectl label node NODE skypilot.co/accelerator={name.lower()}`."
    raise CloudError("capacity", error("No node has these GPUs", detail, fix))


def offers(api: Api, wanted: Resources, prices: Mapping[str, float]) -> Iterator[Offer]:
    """Yields each node that takes pods and is large enough, with the GPUs that no pod has."""
    nodes = all_nodes(api)
    active = api.find_if_allowed("/api/v1/pods", fields="status.phase!=Succeeded,status.phase!=Failed")
    if nodes is None or active is None:
        detail = "Counting free GPUs takes the right to list the nodes, and the pods of all namespaces."
        raise failure("Not allowed", detail, "Ask for the optional ClusterRole in docs/guides/kubernetes.md.")
    taken: Counter[str] = Counter()
    for pod in active:
        asked = asked_by(pod, "requests")
        taken[pod["spec"].get("nodeName", "")] += sum(asked[resource] for resource in gpus.RESOURCES) // 1000
    for node in filter(_takes_pods, nodes):
        name, held = node["metadata"]["name"], _gpus_on(node)
        cpus, memory = _allocatable(node, "cpu"), round(_allocatable(node, "memory") / GB, 1)
        if _has(node, wanted.accelerators) and _fits(wanted.cpus, cpus) and _fits(wanted.memory, memory):
            costs = [prices[model] * count if model in prices else None for model, count in held.items()]
            free = max(0, int(sum(held.values())) - taken[name])
            machine = MachineType(name, held, cpus, memory, {})
            yield Offer(machine, api.context.name, False, next(iter(costs), None), free)


def _takes_pods(node: Manifest) -> bool:
    conditions = {each["type"]: each["status"] for each in node.get("status", {}).get("conditions", ())}
    return conditions.get("Ready") == "True" and not node["spec"].get("unschedulable")


def _fits(wanted: Quantity | None, allocatable: float) -> bool:
    return not wanted or wanted.per_cpu or wanted.amount <= allocatable
