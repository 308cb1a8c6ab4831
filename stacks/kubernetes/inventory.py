"""Finds a cluster's pods, and what became of those that have gone."""

from muster.stacks.kubernetes import names, pod_status
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import PODS
from muster.stacks.machines import Endpoint, Identity, LiveMachine
from muster.stacks.records import records_in

_STARTING = "its container is being started"


def pods_of(api: Api, cluster: Identity) -> dict[str, Manifest]:
    """Returns the pods by id. One that state knows is found even if someone has taken its labels off."""
    found = {names.id_of(pod): pod for pod in api.find(PODS, labels=names.selector(cluster))}
    for missing in cluster.machines.keys() - found.keys():
        if pod := pod_with_id(api, missing):
            found[missing] = pod
    return found


def pod_with_id(api: Api, pod_id: str) -> Manifest | None:
    pod = api.get(PODS, names.name_in(pod_id))
    return pod if pod and names.id_of(pod) == pod_id else None


def key_of(cluster: Identity, pod: Manifest) -> str:
    """Returns the pod's key, or nothing for a copy under another name."""
    key = cluster.machines.get(names.id_of(pod)) or pod["metadata"].get("annotations", {}).get(names.KEY_ANNOTATION, "")
    return key if names.pod_name(cluster, key) == pod["metadata"]["name"] else ""


def live_machines(api: Api, cluster: Identity) -> list[LiveMachine]:
    """Lists the pods. One that has autostopped counts as gone, since only its record is left."""
    machines = []
    for pod_id, pod in pods_of(api, cluster).items():
        key = key_of(cluster, pod)
        if pod_status.has_autostopped(pod):
            continue
        if loss := loss_of(api, pod):
            machines.append(LiveMachine(key, pod_id, "stopped", (), loss.fault, "pod"))
        elif pod_status.is_running(pod):
            address = pod["status"]["podIP"]
            endpoint = Endpoint(names.LOGIN, address, names.ssh_port(cluster), address)
            machines.append(LiveMachine(key, pod_id, "running", (endpoint,), instance_type="pod"))
        else:
            pending = pod_status.why_waiting(pod) or _STARTING
            machines.append(LiveMachine(key, pod_id, "running", (), instance_type="pod", pending=pending))
    return machines


def loss_of(api: Api, pod: Manifest) -> pod_status.Loss | None:
    """Returns why the pod will never run. One that has pull secrets may fail its first pull.

    A kubelet that cannot read a secret within a second, as on a busy cluster, pulls without it and tries again later.
    """
    loss = pod_status.loss_of(pod)
    if loss and loss.is_of_pull and pod_status.pull_secrets(pod) and _failed_pulls(api, pod) < 2:
        return None
    return loss


def _failed_pulls(api: Api, pod: Manifest) -> int:
    events = events_of(api, names.id_of(pod))
    return sum(each.get("count", 1) for each in events if each.get("message", "").startswith("Failed to pull image"))


def events_of(api: Api, pod_id: str) -> list[Manifest]:
    """Returns a pod's events, oldest first. Kubernetes keeps them for about an hour."""
    events = api.find("events", fields=f"involvedObject.uid={pod_id.partition('/')[0]}")
    return sorted(events, key=lambda each: (each.get("lastTimestamp") or each.get("eventTime") or "", _serial(each)))


def _serial(event: Manifest) -> str:
    """Orders the events of one second: their names end in the time, in hexadecimal."""
    return str(event["metadata"]["name"])


def recorded(api: Api, pod_id: str) -> str:
    """Returns what a pod recorded: in the events of its probe, and in its termination message."""
    said = [event.get("message", "") for event in events_of(api, pod_id) if event.get("reason") == "Unhealthy"]
    if pod := pod_with_id(api, pod_id):
        said.append(pod_status.termination_message(pod))
    return records_in("\n".join(said))


def why_lost(api: Api, pod_id: str) -> str:
    """Says what ended a pod. Nothing if it is sound or has autostopped, or if no trace is left."""
    if pod := pod_with_id(api, pod_id):
        loss = None if pod_status.has_autostopped(pod) else loss_of(api, pod)
        return loss.cause if loss else ""
    said = {event.get("reason"): event.get("message", "") for event in events_of(api, pod_id) if _is_of_node(event)}
    for reason, fault in (("Preempted", "preempted"), ("Evicted", "evicted"), ("TaintManagerEviction", "evicted")):
        if reason in said:
            return f"The pod was {fault}: {said[reason]}"
    if "NodeNotReady" in said:
        return "The pod went with its node."
    return "The pod was evicted or deleted." if "Killing" in said else ""


def _is_of_node(event: Manifest) -> bool:
    """Whether it is about more than a sidecar, which is also killed after an autostop."""
    return event["involvedObject"].get("fieldPath") in (None, f"spec.containers{{{names.CONTAINER}}}")
