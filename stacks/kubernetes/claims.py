"""Checks a cluster's volumes before anything is made, and deletes the claims that go with it."""

from collections.abc import Callable, Mapping, Sequence

from muster.schemas.diagnostics import Diagnostic, did_you_mean, failure, listed, warning
from muster.stacks import volumes
from muster.stacks.kubernetes import changes, names
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import CLAIMS
from muster.stacks.machines import Blueprint, Resource

Warn = Callable[[Diagnostic], None]
_SKYPILOT_LABEL = "skypilot-name"  # SkyPilot's claims have longer names than their volumes
_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}


def find_pins(api: Api, blueprint: Blueprint, warn: Warn) -> dict[str, str]:
    """Looks at the named volumes' claims, and returns the pins that manifests need. Raises if one cannot be used."""
    every = [resource for resource in blueprint.resources if resource.type == "volume"]
    named = [volume for volume in every if volume.on_delete == "keep"]
    existing = {claim["metadata"]["name"]: claim for claim in api.find(CLAIMS)} if named else {}
    mode = "ReadWriteMany" if len(blueprint.machines) > 1 else "ReadWriteOnce"
    pins = {names.MODE_PIN: mode, names.CLAIMS_PIN: "ours" if every else "none"}
    for volume in named:
        name, namespace = volume.attributes["name"], volume.attributes.get("namespace", api.namespace)
        if namespace != api.namespace:
            detail = f"{name} is in the namespace {namespace}, and the pods would be in {api.namespace}."
            raise failure("Volume in another namespace", detail, "Use a context with that namespace.")
        claim = existing.get(names.claim_name(blueprint.cluster, volume.name)) or _made_by_skypilot(name, existing)
        if claim:
            pins[volume.name] = claim["metadata"]["name"]
            _compare(volume, claim, warn)
            if not names.is_made_by_muster(claim):
                pins[names.CLAIMS_PIN] = "others"
        elif volumes.is_adopted(volume):
            fix = did_you_mean(name, existing) or "To have it made, put a volume file with its size beside the spec."
            raise failure("No such volume", f"The namespace {api.namespace} has no claim called {name}.", fix)
    return pins


def _made_by_skypilot(name: str, claims: Mapping[str, Manifest]) -> Manifest | None:
    found = [key for key, claim in claims.items() if claim["metadata"].get("labels", {}).get(_SKYPILOT_LABEL) == name]
    if len(found) > 1:
        detail = f"{listed(found)} are all SkyPilot's volume {name}."
        raise failure("Which volume?", detail, "Write the claim's own name in `volumes`.")
    return claims[found[0]] if found else None


def _compare(volume: Resource, claim: Manifest, warn: Warn) -> None:
    """Says if a claim is not what was declared. One that has no volume yet would be waited for in vain."""
    name, given = claim["metadata"]["name"], volume.attributes
    kind, modes = claim["spec"].get("storageClassName"), claim["spec"].get("accessModes", ())
    if given.get("storage_class", kind) != kind or given.get("access_mode", next(iter(modes))) not in modes:
        detail = f"The claim {name} exists, with the class {kind} and the mode {listed(modes)}. Those cannot change."
        if claim.get("status", {}).get("phase") == "Pending":
            raise failure("The volume differs", detail, f"It holds nothing yet: `kubectl delete pvc {name}`.")
        warn(warning("The volume differs", detail, "It is used as it is."))


def check_sharing(claim: Manifest, nodes: int) -> None:
    """Raises if a claim cannot be mounted by all the nodes."""
    modes = claim["spec"].get("accessModes", ())
    if nodes > 1 and not _SHARED_MODES & {*modes}:
        detail = f"The claim {claim['metadata']['name']} is {listed(modes)}, and {nodes} nodes would mount it."
        fix = "Use one node, or a volume with config: {access_mode: ReadWriteMany}. A claim's mode cannot change."
        raise failure("The volume cannot be shared", detail, fix)


def check_storage_class(api: Api, claim: Manifest, warn: Warn) -> None:
    """Checks that something can provide a new claim, as the server would store it, with any default class."""
    wanted, name = claim["spec"].get("storageClassName") or "", claim["metadata"]["name"]
    found = api.find_if_allowed("/apis/storage.k8s.io/v1/storageclasses")
    classes = [each["metadata"]["name"] for each in found or ()]
    if wanted in classes or (wanted and found is None):
        return
    detail = f"The cluster has no storage class {wanted}" if wanted else "The cluster has no default storage class"
    fix = did_you_mean(wanted, classes) or f"Set the volume's config.storage_class_name. {listed(classes)}".rstrip()
    by_hand = api.find_if_allowed("/api/v1/persistentvolumes")
    if by_hand is None and not classes:
        warn(warning("No storage class", f"{detail}, so {name} needs a volume that was made by hand.", fix))
    elif not any(each["spec"].get("storageClassName", "") == wanted and _is_free(each) for each in by_hand or ()):
        raise failure("No storage class", f"{detail}, so nothing would provide {name}.", fix)


def _is_free(volume: Manifest) -> bool:
    return bool(volume.get("status", {}).get("phase") == "Available")


def delete_own(api: Api, blueprint: Blueprint, discarded: Sequence[Resource]) -> None:
    """Deletes the claims that the plan discards, and at a cluster's end any that it made and never recorded.

    Only a claim that muster made for this cluster has its lineage.
    """
    cluster, is_end = blueprint.cluster, not (blueprint.machines or blueprint.resources)
    doomed = {names.claim_name(cluster, volume.name) for volume in discarded}
    if doomed or is_end:
        own = api.find(CLAIMS, labels=names.selector(cluster))
        made = (claim for claim in own if claim["metadata"]["name"].startswith(f"{names.prefix(cluster)}-"))
        changes.delete(api, CLAIMS, [names.id_of(c) for c in made if is_end or c["metadata"]["name"] in doomed])
