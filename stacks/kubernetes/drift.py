"""Finds the edits that others have made to a cluster's objects. What they only add is no drift."""

from collections.abc import Iterator

from muster.schemas.diagnostics import listed
from muster.stacks import volumes
from muster.stacks.drift import tag_deviations
from muster.stacks.kubernetes import inventory, names, pod_status, pods
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import CLAIMS, SERVICES, wanted_objects
from muster.stacks.kubernetes.quantities import GB, asked_by
from muster.stacks.machines import Blueprint, Deviation


def deviations(api: Api, blueprint: Blueprint) -> Iterator[Deviation]:
    cluster = blueprint.cluster
    live = inventory.pods_of(api, cluster)
    for machine in blueprint.machines:
        if pod := live.get(machine.id or ""):
            yield from _in_metadata(machine.key, pods.changeable_part(cluster, machine), pod)
            # Until its spec is edited, any difference is the work of the cluster's own admission.
            if pod["metadata"].get("generation", 1) > 1:
                yield from _in_pod(machine.key, pods.manifest(blueprint, machine), pod)
    for pod in filter(pod_status.has_autostopped, live.values()):
        if not pod_status.has_ended(pod) and len(pod["spec"]["containers"]) > 1:
            name, actual = pod["metadata"]["name"], "an autostopped pod whose GPUs an added container keeps"
            yield Deviation(f"stray[{name}]", "stray", "nothing", actual, advice=f"Run `kubectl delete pod {name}`.")
    for wanted in wanted_objects(blueprint):
        if wanted.plural == SERVICES:
            if found := api.get(SERVICES, wanted.name):
                yield from _in_metadata(wanted.subject, wanted.changeable, found)
                yield from _in_service(wanted.subject, wanted.changeable["spec"], found["spec"])
            else:
                yield Deviation(wanted.subject, "service_gone", "a Service", "there is none")
    for volume in (resource for resource in blueprint.resources if resource.type == "volume"):
        claim = api.get(CLAIMS, names.claim_name(cluster, volume.name))
        if not claim:
            advice = "muster did not make it, so restore it or change the spec." if volumes.is_adopted(volume) else ""
            yield Deviation(volume.name, "volume_gone", "a claim", "there is none", advice=advice)
        elif claim["metadata"].get("deletionTimestamp"):
            advice = "It goes when its last pod does, so copy its files now."
            yield Deviation(volume.name, "volume_gone", "a claim", "one that is being deleted", advice=advice)


def _in_metadata(subject: str, wanted: Manifest, found: Manifest) -> Iterator[Deviation]:
    for part in ("labels", "annotations"):
        yield from tag_deviations(subject, wanted["metadata"][part], found["metadata"].get(part, {}))


def _in_pod(subject: str, wanted: Manifest, found: Manifest) -> Iterator[Deviation]:
    """Finds what can end a job later: a deadline, and less CPU or memory."""
    advice = "muster cannot undo that in place, so pass --replace when the job can restart."
    seconds = found["spec"].get("activeDeadlineSeconds")
    if seconds != wanted["spec"].get("activeDeadlineSeconds") and seconds:
        yield Deviation(subject, "edited", "no such deadline", f"a deadline of {seconds} s", advice=advice)
    asked, has = (asked_by(pod, "requests") for pod in (wanted, found))
    for name in (name for name in ("cpu", "memory") if has[name] < asked[name]):
        sizes = (f"{amounts[name] / 1000 / (GB if name == 'memory' else 1):g}" for amounts in (asked, has))
        expected, actual = (f"{name} {size}" for size in sizes)
        yield Deviation(subject, "resized", expected, actual, advice=advice)


def _in_service(subject: str, wanted: Manifest, found: Manifest) -> Iterator[Deviation]:
    def outline(spec: Manifest) -> str:
        ports = listed((f"{each['port']}:{each['targetPort']}" for each in spec.get("ports", ())), most=1000)
        selector = listed(f"{name}={value}" for name, value in sorted(spec.get("selector", {}).items()))
        return f"{spec.get('type', 'ClusterIP')} {ports or 'with no ports'} to {selector}"

    if outline(wanted) != outline(found):
        yield Deviation(subject, "edited", outline(wanted), outline(found))
