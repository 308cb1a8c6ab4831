"""The manifests of a cluster's Services and claims, and all the objects of a blueprint together."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from muster.schemas.pod_settings import merged
from muster.stacks import volumes
from muster.stacks.kubernetes import names, pods, records
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.machines import Blueprint, Identity, Resource

PODS, SERVICES, CLAIMS = "pods", "services", "persistentvolumeclaims"


class Wanted(NamedTuple):
    """One object. `subject` is its machine's key or its resource's name."""

    subject: str
    plural: str
    manifest: Manifest
    changeable: Manifest  # the part that can be patched later

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])


def wanted_objects(blueprint: Blueprint) -> Iterator[Wanted]:
    """Yields what muster makes, with the pods last. An adopted claim is not among them."""
    for resource in blueprint.resources:
        if resource.type == "service":
            yield _service(blueprint.cluster, resource)
        elif not volumes.is_adopted(resource):
            yield _claim(blueprint.cluster, resource)
    for machine in blueprint.machines:
        changeable = pods.changeable_part(blueprint.cluster, machine)
        yield Wanted(machine.key, PODS, records.with_probe(pods.manifest(blueprint, machine)), changeable)


def _metadata(resource: Resource, own_labels: dict[str, str]) -> Manifest:
    given = resource.attributes
    return {"labels": given.get("labels", {}) | own_labels, "annotations": given.get("annotations", {})}


def _service(cluster: Identity, resource: Resource) -> Wanted:
    selector, given = {names.LINEAGE_LABEL: cluster.lineage}, resource.attributes
    spec: Manifest = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": selector}
    name = names.prefix(cluster)
    if "ports" in given:
        ends = [[int(end) for end in text.split("-")] for text in given["ports"]]
        ports = sorted({port for pair in ends for port in range(pair[0], pair[-1] + 1)})
        spec = {
            "type": given["type"],
            "selector": selector | {names.HOST_LABEL: names.host_name(cluster, given["to"])},
            "ports": [{"name": f"tcp-{port}", "port": port, "targetPort": port} for port in ports],
        }
        name += "-ports"
    changeable = {"metadata": _metadata(resource, names.own_labels(cluster)), "spec": spec}
    fixed = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}}
    return Wanted(resource.name, SERVICES, merged(fixed, changeable), changeable)


def _claim(cluster: Identity, resource: Resource) -> Wanted:
    """Returns a claim. A named one has no lineage, so that nothing which cleans up after a cluster can find it."""
    given = resource.attributes
    labels = {names.MANAGER_LABEL: names.MANAGER} if resource.on_delete == "keep" else names.own_labels(cluster)
    size = {"resources": {"requests": {"storage": f"{math.ceil(given['size'] * 1024)}Mi"}}}
    changeable = {"metadata": _metadata(resource, labels), "spec": size}
    mode = given.get("access_mode", cluster.site.pins.get(names.MODE_PIN))
    fixed = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": names.claim_name(cluster, resource.name)},
        "spec": {"accessModes": [mode], "storageClassName": given.get("storage_class")},
    }
    return Wanted(resource.name, CLAIMS, merged(fixed, changeable), changeable)
