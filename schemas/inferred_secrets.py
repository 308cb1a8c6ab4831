"""Takes the credentials out of a spec, and leaves the names of secrets in their place."""

import json
from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from muster.schemas.credentials import credential_names, is_credential, redacted
from muster.schemas.placeholders import named_with_placeholders, placeholder_name, with_placeholders
from muster.schemas.spec import ClusterSpec, Group, Probe, Script

FROM_SPEC = "spec"
FROM_CALLER = "caller"  # --env, or `envs` in Python
FROM_FILE = "file:"  # followed by the env file's path, from the spec's folder


class SplitEnvs(NamedTuple):
    envs: dict[str, str]
    secrets: tuple[str, ...]


def split_envs(envs: Mapping[str, str], secrets: tuple[str, ...], found: dict[str, str]) -> SplitEnvs:
    """Moves credentials from the envs to the secrets' names, and adds their values to `found`."""
    if not (names := credential_names(envs)):
        return SplitEnvs(dict(envs), secrets)
    found.update((name, envs[name]) for name in sorted(names))
    named = [envs[name] for name in sorted(names) if is_credential(name, envs[name])]
    shown = {name: _stand_in(value, named) if name in names else value for name, value in envs.items()}
    kept = {name: value for name, value in shown.items() if value or name not in names}
    return SplitEnvs(kept, tuple(sorted({*secrets, *names})))


def _stand_in(value: str, credentials: list[str]) -> str:
    """A placeholder for what a secret env holds besides credentials, so that an edit to that is a change. Else ""."""
    for credential in sorted(credentials, key=len, reverse=True):
        value = value.replace(credential, "***")
    rest = redacted(value)
    return f"${{{placeholder_name(rest)}}}" if rest.strip("* \n") else ""


def without_credentials(spec: ClusterSpec) -> tuple[ClusterSpec, dict[str, str]]:
    """Returns the spec as it may be shown and stored, and the values that were taken out of it, by name."""
    found: dict[str, str] = {}
    envs, secrets = split_envs(spec.envs, spec.secrets, found)
    hidden = replace(
        spec,
        envs=envs,
        secrets=secrets,
        probe=spec.probe and _probe(spec.probe, found),
        setup=_script(spec.setup, found),
        run=_script(spec.run, found),
        ready=tuple(replace(check, target=with_placeholders(check.target, found)) for check in spec.ready),
        groups=tuple(_group(group, found) for group in spec.groups),
    )
    if not found:
        return spec, found
    return replace(hidden, inferred_secrets=dict.fromkeys(sorted(found), FROM_SPEC) | spec.inferred_secrets), found


def _script(script: Script | None, found: dict[str, str]) -> Script | None:
    if not script:
        return None
    items = tuple(with_placeholders(item, found) for item in script.items)
    return replace(script, text=with_placeholders(script.text, found), items=items)


def _group(group: Group, found: dict[str, str]) -> Group:
    if role := group.role:
        initialize, setup, start = (_script(script, found) for script in (role.initialize, role.setup, role.start))
        group = replace(group, role=replace(role, initialize=initialize, setup=setup, start=start))
    if container := group.container:
        options = tuple(with_placeholders(option, found) for option in container.run_options)
        group = replace(group, container=replace(container, run_options=options))
    return group


def _probe(probe: Probe, found: dict[str, str]) -> Probe:
    """A probe fills in the names of secrets when it is sent. An older release filled in these envs at once."""
    envs = sorted(found.items(), key=lambda item: len(item[1]), reverse=True)

    def with_names(text: str) -> str:
        for name, value in envs:
            if len(value) >= 8:
                text = text.replace(value, f"${{{name}}}").replace(json.dumps(value)[1:-1], f"${{{name}}}")
        return text

    headers = {name: named_with_placeholders(name, with_names(value), found) for name, value in probe.headers.items()}
    return replace(probe, headers=headers, body=probe.body and with_placeholders(with_names(probe.body), found))
