"""Reads `service.readiness_probe`."""

import json
import re
from typing import Any

from muster.schemas.diagnostics import Diagnostic, failure, no_effect, warning
from muster.schemas.document import Field
from muster.schemas.spec import ClusterSpec, Probe
from muster.schemas.task.variables import Variables


def read_probe(service: Field, spec: ClusterSpec, variables: Variables, problems: list[Diagnostic]) -> Probe | None:
    section = service["readiness_probe"]
    if not section:
        return None
    path, body = _path(section, variables), _body(section["post_data"], variables)
    headers = {name: _header(field, variables) for name, field in section["headers"].entries().items()}
    if not spec.run:
        problems.append(no_effect("There is no `run` to start a server.", at=section.path))
    elif port := _port(service, spec, variables, problems):
        limits = {"startup_timeout": section["initial_delay_seconds"], "timeout": section["timeout_seconds"]}
        return Probe(port, path, body, headers, **{name: float(limit.text) for name, limit in limits.items() if limit})
    return None


def _path(section: Field, variables: Variables) -> str:
    field = section["path"] if isinstance(section.value, dict) else section
    path = variables.fill_path(field.text, field) if field else "/"
    if not (re.fullmatch(r"/[!-~]*", path) or variables.is_unfilled(path)):
        detail = "A probe's path starts with /, and is ASCII with no spaces."
        raise failure("Invalid value", detail, "Write it like /health", at=field.path)
    return path


def _header(field: Field, variables: Variables) -> str:
    value = variables.fill(field.text).strip()
    if re.search(r"[\x00-\x1f]", value):
        raise failure("Invalid value", "A header is one line.", "Join its lines.", at=field.path)
    return value


def _body(field: Field, variables: Variables) -> str | None:
    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {variables.fill(key): filled(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [filled(inner) for inner in value]
        return variables.fill(value) if isinstance(value, str) else value

    if not isinstance(field.value, str):
        return json.dumps(filled(field.value)) if field else None
    body = variables.fill(field.text)
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        if not variables.is_unfilled(body):
            raise failure("Invalid value", "post_data is not JSON.", "Write it as a mapping.", at=field.path) from None
    return body


def _port(service: Field, spec: ClusterSpec, variables: Variables, problems: list[Diagnostic]) -> int | None:
    if named := service["ports"]:
        text = variables.fill(named.text)
        if re.fullmatch(r"[0-9]{1,5}", text) and 1 <= int(text) <= 65535:
            return int(text)
        if variables.is_unfilled(text):
            return None
        raise failure("Invalid value", "service.ports is one port.", "Use a port from 1 to 65535.", at=named.path)
    opened = {port for choice in spec.choices for ends in choice.ports for port in ends}
    if len(opened) == 1:
        return opened.pop()
    detail = f"resources.ports opens {'several ports' if opened else 'no port'}, so muster cannot tell which to probe."
    problems.append(warning("Server not probed", detail, "Set service.ports.", at=service["readiness_probe"].path))
    return None
