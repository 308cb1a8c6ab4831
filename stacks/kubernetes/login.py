"""Signs in to the API server. lightkube does the TLS and the fixed logins, and this adds what else kubectl does."""

import base64
import json
import os
import re
import subprocess
from typing import Any

import httpx2
import msgspec
from lightkube import ConfigError
from lightkube.config import client_adapter
from lightkube.config.models import Cluster, User

from muster.schemas.diagnostics import error
from muster.stacks.errors import NoAccess
from muster.stacks.kubernetes.kubeconfig import Context

_TIMEOUT = httpx2.Timeout(60, connect=10)
_LOOPBACK = re.compile(r"localhost|127\..*|::1")
_LOGIN_TIMEOUT = 300  # which may include a person's visit to a browser


def sign_in(context: Context) -> httpx2.Client:
    """Returns a client for the context. An exec login runs once for each."""
    entry, user = context.cluster, context.user
    try:
        if user.get("exec") and not (user.get("token") or user.get("tokenFile")):
            user = {key: value for key, value in user.items() if key != "exec"} | _run_login(context)
        if token := (user.get("auth-provider") or {}).get("config", {}).get("id-token"):
            user = user | {"token": token}
        known = msgspec.convert({key: value for key, value in user.items() if value}, User)
        server = httpx2.URL(entry["server"])
        return httpx2.Client(
            base_url=server,
            verify=client_adapter.verify_cluster(msgspec.convert(entry, Cluster), known, lambda path: path),
            auth=client_adapter.user_auth(known),
            headers=[("User-Agent", "muster"), *_impersonation(user)],
            proxy=entry.get("proxy-url") or None,
            trust_env=not _LOOPBACK.fullmatch(server.host),
            timeout=_TIMEOUT,
            limits=httpx2.Limits(max_connections=None),  # each login to a pod keeps one
        )
    except (OSError, ValueError, KeyError, TypeError, ImportError, ConfigError, httpx2.InvalidURL) as problem:
        cause = f"It has no {problem}" if isinstance(problem, KeyError) else str(problem)
        fix = "Check the files that it names, and try `kubectl get pods`."
        raise NoAccess(error("Unusable kubeconfig", f"The context {context.name}: {cause}.", fix)) from None


def _impersonation(user: dict[str, Any]) -> list[tuple[str, str]]:
    groups = [("Impersonate-Group", group) for group in user.get("as-groups") or ()]
    return [("Impersonate-User", user["as"]), *groups] if user.get("as") else []


def _run_login(context: Context) -> dict[str, str]:
    """Runs the user's credential plugin, and returns its answer as keys of a kubeconfig's user."""
    login = context.user["exec"]
    asked: dict[str, Any] = {"interactive": False}
    if login.get("provideClusterInfo"):
        asked["cluster"] = {key: value for key, value in context.cluster.items() if key != "extensions"}
    request = {"apiVersion": login["apiVersion"], "kind": "ExecCredential", "spec": asked}
    variables = {each["name"]: each["value"] for each in login.get("env") or ()}
    program = login["command"]
    try:
        done = subprocess.run(
            [program, *(login.get("args") or ())],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOGIN_TIMEOUT,
            check=True,
        )
        status = json.loads(done.stdout)["status"]
    except OSError as problem:
        raise _login_failed(f"{program}: {problem.strerror}.", login.get("installHint") or "Install it.") from None
    except subprocess.SubprocessError as problem:
        said = " ".join((getattr(problem, "stderr", None) or b"").decode(errors="replace").split())[-400:]
        raise _login_failed(f"{program} failed. It said: {said}", "Sign in again.") from None
    except (ValueError, KeyError, TypeError):
        raise _login_failed(f"{program} printed no ExecCredential.", "Try `kubectl get pods`.") from None
    pair = {"client-certificate-data": "clientCertificateData", "client-key-data": "clientKeyData"}
    encoded = {key: base64.b64encode(status[name].encode()).decode() for key, name in pair.items() if status.get(name)}
    return encoded | ({"token": status["token"]} if status.get("token") else {})


def _login_failed(detail: str, fix: str) -> NoAccess:
    return NoAccess(error("Cannot sign in to Kubernetes", detail, fix))
