"""Makes, patches and deletes objects. Each of these can be repeated after an answer was lost."""

from collections.abc import Sequence
from typing import Any

from muster.schemas.diagnostics import error, listed
from muster.stacks import retry
from muster.stacks.errors import CloudError
from muster.stacks.kubernetes import names, pod_status
from muster.stacks.kubernetes.api import Api, Refusal
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import CLAIMS, PODS
from muster.stacks.kubernetes.quantities import amount

_NOT_FOUND, _CONFLICT = 404, 409
_QUOTA_LAG = 10  # seconds for which a quota may still count a pod that has gone
_BEYOND_GRACE = 90


def create(api: Api, plural: str, manifest: Manifest, changeable: Manifest) -> Manifest:
    """Returns the object. One that is there already is taken if it has our lineage, or is a named volume."""
    name, lineage = manifest["metadata"]["name"], manifest["metadata"]["labels"].get(names.LINEAGE_LABEL)
    retrying = retry.Retry(Refusal, retry.exponential(0.5, 2), lambda found: found.kind == "quota", timeout=_QUOTA_LAG)
    while True:
        if not (found := api.get(plural, name)):  # asked first, since a full quota would hide that it exists
            try:
                return retrying(api.create, plural, manifest)
            except Refusal as refusal:
                if refusal.code != _CONFLICT or "already exists" not in refusal.message:
                    raise
        elif lineage not in (None, found["metadata"].get("labels", {}).get(names.LINEAGE_LABEL)):
            raise CloudError("permanent", error("Name taken", f"{plural}/{name} is not this cluster's.", "Delete it."))
        elif found["metadata"].get("deletionTimestamp"):
            _await_removal(api, plural, [found])
            retry.sleep(0.2)
        else:
            amend(api, plural, found, changeable)
            return found


def amend(api: Api, plural: str, found: Manifest, patch: Manifest, *, dry_run: bool = False) -> None:
    """Patches an object. A claim only grows, and one that muster did not make stays as it is."""
    if plural == CLAIMS:
        if not names.is_made_by_muster(found):
            return
        if _size(patch) <= _size(found):
            patch = {"metadata": patch["metadata"]}
    api.patch(plural, found["metadata"]["name"], patch, dry_run=dry_run)


def _size(claim: Manifest) -> float:
    return amount(claim["spec"]["resources"]["requests"]["storage"])


def patch_between(old: Any, new: Any) -> Any:
    """Returns the merge patch that sets all of `new`, and removes what only `old` has."""
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return new
    return {key: patch_between(old.get(key), new.get(key)) for key in old | new}


def delete(api: Api, plural: str, ids: Sequence[str]) -> None:
    """Deletes these very objects, and waits until they have gone, so that a pod's successor never runs beside it."""
    going = []
    for object_id in ids:
        uid, name = object_id.split("/")
        try:
            answer = api.call("DELETE", api.path(plural, name), {"preconditions": {"uid": uid}})
            going += [answer] if answer.get("kind") != "Status" else []
        except Refusal as refusal:
            if refusal.code not in (_NOT_FOUND, _CONFLICT):
                raise
    _await_removal(api, plural, going)


def _await_removal(api: Api, plural: str, going: list[Manifest]) -> None:
    def is_left(old: Manifest) -> bool:
        found = api.get(plural, old["metadata"]["name"])
        # A queue's finalizer may keep the record of a pod that has ended.
        is_held = found and plural == PODS and found["metadata"].get("finalizers") and pod_status.has_ended(found)
        return bool(found and names.id_of(found) == names.id_of(old) and not is_held)

    grace = max((each["metadata"].get("deletionGracePeriodSeconds") or 0 for each in going), default=0)
    for _ in retry.poll(retry.exponential(0.1, 0.5), grace + _BEYOND_GRACE):
        while going and not is_left(going[-1]):
            going.pop()
        if not going:
            return
    left = [each["metadata"]["name"] for each in going if is_left(each)]
    detail = f"{listed(left)} was deleted, and is still there: a node may be down, or something else holds it."
    fix = "See why with `kubectl describe`. Once a pod's node is surely off, use `kubectl delete --force`."
    raise CloudError("permanent", error("Still being deleted", detail, fix))
