"""Finds the cluster and the login as kubectl does. lightkube alone reads only one file, and prefers a pod's account."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from lightkube import ConfigError, KubeConfig
from msgspec.structs import replace

from muster.schemas.diagnostics import did_you_mean, error, listed
from muster.stacks.errors import NoAccess

IN_CLUSTER = "in-cluster"
"""The context that stands for the service account of the pod in which muster runs."""
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


class Context(NamedTuple):
    """`cluster` and `user` are the kubeconfig's own entries, with absolute paths."""

    name: str
    namespace: str
    cluster: dict[str, Any]
    user: dict[str, Any]


def files() -> list[Path]:
    named = filter(None, os.environ.get("KUBECONFIG", "").split(os.pathsep))
    return [Path(name).expanduser().absolute() for name in named] or [Path.home() / ".kube/config"]


def find_context(name: str | None) -> Context:
    """Returns the context with this name, or else the current one. Of several files, the first to set a thing wins."""
    entries: dict[str, dict[str, Any]] = {"context": {}, "cluster": {}, "user": {}}
    for file in filter(Path.exists, files()):
        current = _read(file, entries)
        name = name or current
    if name in (None, IN_CLUSTER) and name not in entries["context"] and "KUBERNETES_SERVICE_HOST" in os.environ:
        return _in_cluster()
    if not name:
        fix = "Set KUBECONFIG, run `kubectl config use-context`, or write infra: k8s/CONTEXT."
        raise NoAccess(error("No Kubernetes context", f"There is no current context in {listed(files())}.", fix))
    context = _entry(entries, "context", name)
    user = _entry(entries, "user", context["user"]) if context.get("user") else {}
    cluster = _entry(entries, "cluster", context.get("cluster", ""))
    return Context(name, str(context.get("namespace") or "default"), cluster, user)


def _read(file: Path, entries: dict[str, dict[str, Any]]) -> str | None:
    """Adds the file's entries, and returns its current context. No error quotes the file, which holds credentials."""
    try:
        config = yaml.load(file.read_bytes(), yaml.CSafeLoader) or {}
        for kind, known in entries.items():
            for entry in config.get(f"{kind}s") or ():
                known.setdefault(str(entry["name"]), _with_absolute_paths(dict(entry.get(kind) or {}), file.parent))
        return str(config.get("current-context") or "") or None
    except OSError as problem:
        detail, line = f"{problem.strerror}.", None
    except yaml.YAMLError as problem:
        mark = getattr(problem, "problem_mark", None)
        detail, line = "It is not valid YAML.", mark.line + 1 if mark else None
    except (AttributeError, KeyError, TypeError, ValueError):
        detail, line = "It needs lists of clusters, contexts and users, each with a name.", None
    unreadable = error("Cannot read the kubeconfig", detail, "Check it with `kubectl config view`.", file=str(file))
    raise NoAccess(replace(unreadable, line=line, column=line and 1))


def _with_absolute_paths(entry: dict[str, Any], folder: Path) -> dict[str, Any]:
    paths = {key: str(folder / entry[key]) for key in _PATH_KEYS if entry.get(key)}
    if (login := entry.get("exec")) and os.sep in login["command"]:
        return entry | paths | {"exec": login | {"command": str(folder / login["command"])}}
    return entry | paths


def _entry(entries: dict[str, dict[str, Any]], kind: str, name: str) -> dict[str, Any]:
    if name not in entries[kind]:
        fix = did_you_mean(name, entries[kind]) or "Check KUBECONFIG, and `kubectl config get-contexts`."
        raise NoAccess(error(f"No such Kubernetes {kind}", f'There is no {kind} "{name}" in {listed(files())}.', fix))
    found: dict[str, Any] = entries[kind][name]
    return found


def _in_cluster() -> Context:
    try:
        found = KubeConfig.from_service_account().get()
    except ConfigError:
        detail = "There is no kubeconfig, and this pod has no service account's token."
        raise NoAccess(error("No Kubernetes context", detail, "Mount the token, or set KUBECONFIG.")) from None
    assert found and found.user
    cluster = {"server": found.cluster.server, "certificate-authority": found.cluster.certificate_auth}
    return Context(IN_CLUSTER, found.namespace, cluster, {"tokenFile": found.user.token_file})
