"""Checks that the login may do all that a cluster's life takes, so that none is made which cannot be destroyed."""

from concurrent.futures import ThreadPoolExecutor

from muster.schemas.diagnostics import failure, listed
from muster.stacks.kubernetes.api import RIGHTS_FIX, Api

_ALL = ("create", "get", "list", "patch", "delete")
ROLE = {
    "pods": _ALL,
    "services": _ALL,
    "persistentvolumeclaims": _ALL,
    "pods/exec": ("create", "get"),
    "events": ("list",),
    "resourcequotas": ("list",),
    "namespaces": ("get",),
}
"""The verbs for each resource, all in one namespace. The manual gives the same."""
_AT_ONCE = 4


def check(api: Api) -> None:
    def is_allowed(right: tuple[str, str]) -> bool:
        resource, _, part = right[1].partition("/")
        asked = {"namespace": api.namespace, "verb": right[0], "resource": resource, "subresource": part}
        review = {"apiVersion": "authorization.k8s.io/v1", "kind": "SelfSubjectAccessReview"}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(api.call("POST", path, review | {"spec": {"resourceAttributes": asked}})["status"].get("allowed"))

    rights = [(verb, resource) for resource, verbs in ROLE.items() for verb in verbs]
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        answers = zip(rights, pool.map(is_allowed, rights), strict=True)
        lacking = [" ".join(right) for right, allowed in answers if not allowed]
    if lacking:
        detail = f"In the namespace {api.namespace}, this login may not: {listed(lacking, most=len(lacking))}."
        raise failure("Not allowed", detail, RIGHTS_FIX)
