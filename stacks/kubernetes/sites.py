"""Ties a cluster to the namespace in which it was made. Its uid tells that from a namesake, behind any address."""

import json
import os
import sys

import msgspec

from muster.schemas.diagnostics import error
from muster.stacks.errors import NoAccess
from muster.stacks.kubernetes import kubeconfig
from muster.stacks.kubernetes.api import Api, Refusal
from muster.stacks.kubernetes.catalog import ANY_CONTEXT
from muster.stacks.machines import Site

_SITE_VARIABLE = "MUSTER_KUBERNETES_SITE"


def connect(site: Site) -> tuple[Api, dict[str, str]]:
    """Returns the namespace's API, and the pins that name it. Raises if the site's own pins name another."""
    api = Api(kubeconfig.find_context(None if site.region == ANY_CONTEXT else site.region))
    found = {"context": api.context.name, "server": api.server, "namespace": api.namespace}
    pins = site.pins
    if pins.get("namespace", api.namespace) == api.namespace:
        found["namespace_uid"] = _namespace_uid(api)
    if "namespace" in pins and pins.get("namespace_uid") != found.get("namespace_uid"):
        detail = f"It was made in {_described(pins)}, and the kubeconfig now leads to {_described(found)}"
        detail += ", which is not the same one." if _described(pins) == _described(found) else "."
        fix = "Switch back to it. If that namespace has been deleted, nothing is left: run `muster state forget NAME`."
        raise NoAccess(error("Cluster is in another namespace", detail, fix))
    if not found["namespace_uid"]:
        detail = f"{api.server} has no namespace {api.namespace}."
        raise NoAccess(error("No such namespace", detail, f"Create it, or fix the context {api.context.name}."))
    return api, found


def _namespace_uid(api: Api) -> str:
    try:
        return str(api.call("GET", api.path(""))["metadata"]["uid"])
    except Refusal as refusal:
        if refusal.code != 404:
            raise
    return ""


def _described(pins: dict[str, str]) -> str:
    return f"the namespace {pins['namespace']} at {pins.get('server')} (context {pins.get('context')})"


def helper_command(api: Api, site: Site, module: str) -> list[str]:
    """Returns the command that runs a module of this package, in the context that this process has found."""
    pins = {name: site.pins[name] for name in ("context", "server", "namespace", "namespace_uid")}
    variables = {
        "KUBECONFIG": os.pathsep.join(map(str, kubeconfig.files())),
        _SITE_VARIABLE: json.dumps(msgspec.to_builtins(Site(api.context.name, pins=pins))),
    }
    settings = (f"{name}={value}" for name, value in variables.items())
    return ["env", *settings, sys.executable, "-P", "-m", f"{__package__}.{module}"]


def connect_helper() -> Api:
    return connect(msgspec.json.decode(os.environ[_SITE_VARIABLE], type=Site))[0]
