"""Adds up what a change needs of the namespace's quotas. The server judges each object alone."""

from collections import Counter
from collections.abc import Iterable, Iterator

from muster.schemas.diagnostics import Diagnostic, error
from muster.stacks.errors import CloudError
from muster.stacks.kubernetes.api import Api
from muster.stacks.kubernetes.names import Manifest
from muster.stacks.kubernetes.objects import CLAIMS, PODS, SERVICES
from muster.stacks.kubernetes.quantities import GB, asked_by, thousandths

Objects = Iterable[tuple[str, Manifest]]
"""Each with its plural."""
_ONE = 1000
_SCOPES_OF_ALL_OUR_PODS = {"NotTerminating", "NotBestEffort"}


def check(api: Api, added: Objects, removed: Objects) -> None:
    """Raises CloudError if the change does not fit. A quota for only some pods is left to the server."""
    needed = _usage(added)
    needed.subtract(_usage(removed))
    if problems := [problem for quota in api.find("resourcequotas") for problem in _excess(quota, needed)]:
        raise CloudError("quota", *problems)


def _usage(objects: Objects) -> Counter[str]:
    total: Counter[str] = Counter()
    for plural, manifest in objects:
        total.update({plural: _ONE, f"count/{plural}": _ONE})
        spec = manifest["spec"]
        if plural == PODS:
            requests = asked_by(manifest, "requests")
            total.update(requests)  # a bare `cpu` means its requests
            total.update({f"requests.{name}": count for name, count in requests.items()})
            total.update({f"limits.{name}": count for name, count in asked_by(manifest, "limits").items()})
        elif plural == SERVICES and spec.get("type") == "LoadBalancer":
            total.update({"services.loadbalancers": _ONE})
        elif plural == CLAIMS:
            size = thousandths(spec["resources"]["requests"]["storage"])
            in_class = f"{spec.get('storageClassName')}.storageclass.storage.k8s.io"
            total.update({"requests.storage": size, f"{in_class}/requests.storage": size, f"{in_class}/{CLAIMS}": _ONE})
    return total


def _excess(quota: Manifest, needed: Counter[str]) -> Iterator[Diagnostic]:
    spec, used = quota["spec"], quota.get("status", {}).get("used", {})
    if spec.get("scopeSelector") or not _SCOPES_OF_ALL_OUR_PODS.issuperset(spec.get("scopes", ())):
        return
    for name, hard in spec.get("hard", {}).items():
        left = max(0, thousandths(hard) - thousandths(used.get(name, 0)))
        if needed[name] > left:
            unit, size = (" GB", _ONE * GB) if name.endswith(("memory", "storage")) else ("", _ONE)
            detail = f"This needs {needed[name] / size:g}{unit} more of {name}, and the quota "
            detail += f"{quota['metadata']['name']} has {left / size:g}{unit} left of {hard}."
            yield error("Over the namespace's quota", detail, "Ask for less, or have the quota raised.")
