"""Tries a readiness check or a probe once, on the node."""

import shlex
from collections.abc import Mapping
from urllib.parse import urlsplit

from msgspec.structs import replace

from muster.engine.agent import commands
from muster.engine.nodes.access import Unreachable
from muster.engine.nodes.node import Node
from muster.engine.nodes.node_scripts import TAIL_LINES
from muster.schemas.placeholders import with_values
from muster.schemas.shared_keys import check_endpoint
from muster.schemas.spec import ReadyCheck
from muster.stacks.transport.link import ConnectionFailed

_SHORTEST_TRY = 2.0  # seconds, which include reading the login


def try_once(node: Node, check: ReadyCheck, seconds: float) -> tuple[bool, str]:
    try:
        script = script_of(check, node)
        attempt = node.stream(lambda *output: None, commands.attempt, script, max(seconds, _SHORTEST_TRY))
    except ConnectionFailed as problem:
        return False, problem.summary
    except Unreachable as problem:
        if problem.down:
            raise
        return False, str(problem)
    lines = node.masker().text(attempt.output).strip().split("\n")
    return attempt.passed, "\n".join(lines[-TAIL_LINES:])[-1000:]


def script_of(check: ReadyCheck, node: Node) -> str:
    check = replace(check, target=with_values(check.target, node.masker().secrets))
    if check.kind == "command":
        return check.target
    if check.target.startswith("https:"):  # bash has no TLS
        return shlex.join(["curl", "--silent", "--show-error", "--fail", "--output", "/dev/null", check.target])
    host, port = check_endpoint(check)
    if check.kind == "tcp":
        return _connecting(host, port)
    url = urlsplit(check.target)
    query = f"?{url.query}" if url.query else ""
    return http_script(host, port, (url.path or "/") + query, {"Host": url.netloc}, None)


def _connecting(host: str, port: int) -> str:
    device = shlex.quote(f"/dev/tcp/{host}/{port}")
    return f"{{ exec 3<>{device}; }} 2>/dev/null || {{ echo No connection.; exit 1; }}\n"


def http_script(host: str, port: int, path: str, headers: Mapping[str, str], body: str | None) -> str:
    """Returns a script that succeeds on a 2xx or 3xx answer. With a body, it sends a POST of JSON."""
    sent = {"Host": f"{host}:{port}", "Connection": "close"}
    sent |= {"Content-Type": "application/json", "Content-Length": str(len(body.encode()))} if body else {}
    lines = [f"{'POST' if body else 'GET'} {path} HTTP/1.1", *(f"{k}: {v}" for k, v in (sent | dict(headers)).items())]
    request = shlex.quote("\r\n".join([*lines, "", body or ""]))
    asking = f'printf %s {request} >&3; read -r _ code _ <&3; echo "HTTP $code"; [[ $code == [23]* ]]\n'
    return _connecting(host, port) + asking
