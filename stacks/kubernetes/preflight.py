"""Asks the cluster whether a change can work, through dry runs, and pins what it learns."""

import json
from collections.abc import Callable

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, listed, note, warning
from muster.stacks import volumes
from muster.stacks.kubernetes import changes, claims, gpus, inventory, names, nodes, pod_status, pods, quota, rights
from muster.stacks.kubernetes.api import Api, Refusal
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import CLAIMS, PODS, Wanted, wanted_objects
from muster.stacks.machines import Blueprint, Site, WantedMachine

_FORBIDDEN, _CONFLICT = 403, 409


class Preflight:
    def __init__(self, api: Api, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> None:
        self._api, self._blueprint, self._warn = api, blueprint, warn
        self._new = [machine for machine in blueprint.machines if not machine.id]

    def run(self, namespace: dict[str, str]) -> Site:
        """Returns the site with its pins, or raises. `namespace` has the pins that name it."""
        api = self._api
        self._pin(namespace)
        rights.check(api)
        self._pin(claims.find_pins(api, self._blueprint, self._warn))
        self._check_gpus()
        # One pod stands for all that have its shape.
        tried: dict[str, Manifest] = {}
        for machine in self._new:
            if repr(machine.shape) not in tried:
                tried[repr(machine.shape)] = self._try_pod(machine)
        if injected := [each["name"] for pod in tried.values() for each in pod["spec"]["containers"][1:]]:
            detail = f"The cluster adds {listed(dict.fromkeys(injected))}, which keeps a pod's GPUs after an autostop."
            self._warn(warning("Pods get a further container", detail, "Opt out with a label or an annotation."))
        added = [(PODS, tried[repr(machine.shape)]) for machine in self._new]
        for wanted in wanted_objects(self._blueprint):
            if wanted.plural != PODS and (stored := self._try_resource(wanted)):
                added.append((wanted.plural, stored))
        for volume in self._blueprint.resources:
            if volume.type == "volume" and volumes.is_adopted(volume):
                self._check_sharing(api.get(CLAIMS, names.claim_name(self._blueprint.cluster, volume.name)))
        quota.check(api, added, [(PODS, pod) for pod in self._pods_to_go()])
        return self._blueprint.cluster.site

    def _pin(self, pins: dict[str, str]) -> None:
        cluster = self._blueprint.cluster
        site = replace(cluster.site, pins=cluster.site.pins | pins)
        self._blueprint = replace(self._blueprint, cluster=replace(cluster, site=site))

    def _check_gpus(self) -> None:
        shapes = {repr(machine.shape): machine.shape for machine in self._new if machine.shape.accelerators}
        if shapes and (found := nodes.all_nodes(self._api)) is not None:
            for shape in shapes.values():
                had_them = names.gpu_pin("".join(shape.accelerators)) in self._blueprint.cluster.site.pins
                nodes.check_gpus(found, shape, self._warn, had_them=had_them)
                for name in shape.accelerators:
                    self._pin({names.gpu_pin(name): json.dumps(gpus.label_values(name, map(nodes.labels_of, found)))})

    def _try_pod(self, machine: WantedMachine) -> Manifest:
        """Tries the pod as its image's own user, and then with no rights, if a policy of the namespace forbids that."""
        try:
            return self._dry_run(PODS, pods.manifest(self._blueprint, machine))
        except Refusal as refusal:
            is_policy = refusal.code == _FORBIDDEN or "denied" in refusal.message
            if not is_policy or names.RESTRICTED_PIN in self._blueprint.cluster.site.pins:
                raise
        self._pin({names.RESTRICTED_PIN: "true"})
        stored = self._dry_run(PODS, pods.manifest(self._blueprint, machine))
        detail = f"The namespace {self._api.namespace} allows no more, so scripts cannot use sudo or apt-get."
        self._warn(note("Pods run without root", detail))
        return stored

    def _try_resource(self, wanted: Wanted) -> Manifest | None:
        """Tries a Service or a claim, and returns it if it is new."""
        if found := self._api.get(wanted.plural, wanted.name):
            changes.amend(self._api, wanted.plural, found, wanted.changeable, dry_run=True)
        stored = found or self._dry_run(wanted.plural, wanted.manifest)
        if wanted.plural == CLAIMS:
            self._check_sharing(stored)
            if not found:
                claims.check_storage_class(self._api, stored, self._warn)
        return None if found else stored

    def _check_sharing(self, claim: Manifest | None) -> None:
        if claim:
            claims.check_sharing(claim, len(self._blueprint.machines))

    def _dry_run(self, plural: str, manifest: Manifest) -> Manifest:
        """Returns the object as the server would store it. Quotas are judged later, with what the plan frees."""
        try:
            return self._api.create(plural, manifest, dry_run=True)
        except Refusal as refusal:
            if refusal.kind != "quota" and refusal.code != _CONFLICT:  # the pod of an apply that was cut off
                raise
        return manifest

    def _pods_to_go(self) -> list[Manifest]:
        kept = {machine.id for machine in self._blueprint.machines}
        found = inventory.pods_of(self._api, self._blueprint.cluster) if self._new else {}
        return [pod for pod_id, pod in found.items() if pod_id not in kept and not pod_status.has_ended(pod)]
