"""Reads `hosts`: the machines that the user already has."""

import hashlib
import ipaddress
import re

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, collecting, counted, error, failure, no_effect, warning
from muster.schemas.document import Field
from muster.schemas.spec import Group, Overrides, Resources, SshHost

_LONGEST_NAME = 40
_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"  # never a dash first, which ssh would take for an option
_ADDRESS = (
    rf"(?:(?P<user>{_WORD}(?:@{_WORD})?)@)?"
    rf"(?:(?:(?P<name>{_WORD})|\[(?P<bracketed>[0-9A-Fa-f:.]+)\])(?::(?P<port>[0-9]{{1,5}}))?|(?P<bare>[0-9A-Fa-f:.]+))"
)


def host_groups(
    section: Field, nodes: Group, count: int | None, overrides: Overrides, problems: list[Diagnostic]
) -> tuple[Group, ...]:
    """Returns one group like `nodes` for each of the first `count` hosts."""
    hosts: dict[str, SshHost] = {}
    for item in section.items():
        with collecting(problems):
            host = _host(item)
            if (name := group_name(host)).lower() in map(str.lower, hosts):
                raise failure("Host listed twice", f"{name} is already in the list.", "Keep one.", at=item.path)
            hosts[name] = host
    if count and count > len(section.value):
        detail = f"This asks for {count:,} nodes, and hosts lists {counted(len(section.value), 'host')}."
        problems.append(error("Too many nodes", detail, "List more hosts, or lower num_nodes.", at=("num_nodes",)))
    choices = _on_static_hosts(nodes.choices, problems) if overrides.cloud in (None, "ssh") else nodes.choices

    def group(name: str, host: SshHost) -> Group:
        placed = (replace(choice, host=host) if choice.cloud == "ssh" else choice for choice in choices)
        return replace(nodes, name=name, count=1, choices=tuple(placed))

    return tuple(group(name, host) for name, host in list(hosts.items())[:count]) or (nodes,)


def without_hosts(nodes: Group, problems: list[Diagnostic]) -> Group:
    """Drops the choices on the ssh cloud. SkyPilot lists a pool's hosts in a file that muster does not read."""
    others = tuple(choice for choice in nodes.choices if choice.cloud != "ssh")
    if len(others) < len(nodes.choices):
        detail = "The ssh cloud is the machines that the spec lists, and it lists none."
        fix = "Add them at the top level, like hosts: [me@gpu-1, me@gpu-2]"
        problems.append((warning if others else error)("No hosts", detail, fix, at=("resources",)))
    return replace(nodes, choices=others or nodes.choices)


def group_name(host: SshHost) -> str:
    """Names a host's group. The name depends on no other host, so removing one renames none."""
    whole = host.name if host.port in (None, 22) else f"{host.name}-{host.port}"
    if len(whole) <= _LONGEST_NAME and re.fullmatch(_WORD, whole):
        return whole
    digest = hashlib.sha256(whole.encode()).hexdigest()[:8]
    return f"{whole.replace(':', '-').strip('-')[: _LONGEST_NAME - len(digest) - 1]}-{digest}"


def _on_static_hosts(choices: tuple[Resources, ...], problems: list[Diagnostic]) -> tuple[Resources, ...]:
    if other := next((choice.cloud for choice in choices if choice.cloud not in (None, "ssh")), None):
        detail = f"hosts are machines that you have, and resources asks for {other}."
        problems.append(error("Conflicting keys", detail, "Keep one, or choose with --cloud.", at=("hosts",)))
    elif place := next((choice.region or choice.zone for choice in choices if choice.region or choice.zone), None):
        detail = f'"{place}" is ignored: the machines are those in hosts.'
        problems.append(no_effect(detail, at=("resources",)))
    return tuple(replace(choice, cloud="ssh", region=None, zone=None) for choice in choices)


def _host(item: Field) -> SshHost:
    written = item["host"] if isinstance(item.value, dict) else item
    host = _parse_host(written.text, written or item)
    for key, value in (("user", host.user), ("port", host.port)):
        if item[key] and value:
            raise failure("Conflicting keys", f"host already gives the {key}.", "Keep one.", at=item[key].path)
    address = item["private_address"]
    private = _parse_host(address.text, address) if address else None
    if private and (private.user or private.port):
        detail = "private_address is an address alone, with no user or port."
        raise failure("Invalid host", detail, "Write it like 10.0.0.5", at=address.path)
    user, port = item["user"].text or host.user, _port(item["port"].text, item["port"]) or host.port
    return SshHost(host.name, user, port, private.name if private else None, item["identity_file"].text or None)


def _parse_host(text: str, field: Field) -> SshHost:
    parts = re.fullmatch(_ADDRESS, text.strip())
    name = parts and (parts["name"] or _ipv6(parts["bracketed"] or parts["bare"]))
    if not (parts and name):  # the text is not repeated: it may hold a password
        fix = "Write it like gpu-1, me@10.0.0.5:2222 or {host: gpu-1, user: me}"
        raise failure("Invalid host", "A host is [user@]host[:port], or an alias in ~/.ssh/config.", fix, at=field.path)
    return SshHost(name, parts["user"], _port(parts["port"], field))


def _ipv6(text: str) -> str | None:
    try:
        return str(ipaddress.IPv6Address(text))
    except ValueError:
        return None


def _port(text: str | None, field: Field) -> int | None:
    if text and not 1 <= float(text) <= 65535:
        raise failure("Invalid host", f"{text} is not a port.", "Use a port from 1 to 65535.", at=field.path)
    return int(float(text)) if text else None
