"""Reads `provider`, `auth` and each type's `node_config`: the machines, and the network that they share."""

import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, error, listed, note, warning
from muster.schemas.ray import aws, gcp, machine
from muster.schemas.ray.defaults import RayFile
from muster.schemas.ray.machine import NodeConfig, distinct
from muster.schemas.ray.node_types import NodeType
from muster.schemas.ray.open_keys import OpenKeys
from muster.schemas.spec import Network, Resources, SshHost

_READERS = {"aws": aws.read_node_config, "gcp": gcp.read_node_config}
_HOST = re.compile(r"[\w:][\w.:%-]*", re.ASCII)
_CREDENTIALS = ("a spec must not hold credentials.", "Remove it, and sign in as the cloud's own tools do.")


def read_hosts(file: RayFile, provider: OpenKeys) -> list[SshHost]:
    """Returns the head, then the hosts that may be workers."""
    provider["coordinator_address"].reject("muster has no coordinator.", "List head_ip and worker_ips instead.")
    if not (provider["coordinator_address"] or (provider["head_ip"] and provider["worker_ips"].field)):
        provider.invalid("a mapping with head_ip and worker_ips (which may be [])")
    names: list[str] = []
    for item in (provider["head_ip"], *provider["worker_ips"].items()):
        if item.text == "...":
            item.ignore('"..." names no host.', "List every host.")
        elif item.text in names:
            item.invalid("a host that is not listed already")
        else:
            names.append(_host(item) or f"host-{len(names)}")
    user, key = (file["auth"][name].text or None for name in ("ssh_user", "ssh_private_key"))
    head, *workers = (SshHost(name, user, identity_file=key) for name in names or ["head"])
    if outside := _host(provider["external_head_ip"]):
        head = replace(head, name=outside, private_address=head.name)
        detail = "Ray reaches the workers from the head. muster reaches them from here."
        fix = "If it cannot, give them a ProxyJump in ~/.ssh/config."
        if workers:
            at = ("provider", "external_head_ip")
            provider.problems.append(note("Workers are reached directly", detail, fix, at=at))
    return [head, *workers]


def _host(item: OpenKeys) -> str:
    if item.text and not _HOST.fullmatch(item.text):
        item.invalid("an address or a host name")
    return item.text


def read_machines(
    file: RayFile, provider: OpenKeys, types: Sequence[NodeType], network: Network
) -> tuple[list[Resources], Network]:
    """Returns one machine for each type, and `network` with the file's network settings applied."""
    auth, problems = file["auth"], provider.problems
    is_private = file.provider != "local" and (provider["use_internal_ips"].flag or network.use_internal_ips)
    network = replace(
        network,
        use_internal_ips=is_private,
        ssh_user=auth["ssh_user"].text or network.ssh_user if file.has("auth") else network.ssh_user or "ubuntu",
        ssh_proxy_command=auth["ssh_proxy_command"].text.strip() or network.ssh_proxy_command,
        proxy_takes_id=auth["ssh_proxy_use_node_id"].flag,
    )
    if network.proxy_takes_id and not network.ssh_proxy_command:
        detail, at = "Only a proxy can reach a machine by its id.", auth["ssh_proxy_use_node_id"].path
        problems.append(error("Missing key", detail, "Add auth.ssh_proxy_command.", at=at))
    for key in ("ssh_public_key",) if file.provider == "local" else ("ssh_private_key", "ssh_public_key"):
        OpenKeys(auth[key], problems).ignore(machine.OWN_KEY, machine.HOW_TO_LOG_IN)
    if file.provider not in _READERS:
        return [Resources()] * len(types), replace(network, ssh_user=None)
    configs = [_node_config(file, kind, is_private, problems) for kind in types]

    def in_common(what: str, of: Callable[[NodeConfig], tuple[str, ...]], outer: tuple[str, ...]) -> tuple[str, ...]:
        """Returns what all types allow, empty types too if possible, so a first worker does not move the cluster."""
        for counted in (configs, [config for config, kind in zip(configs, types, strict=True) if kind.count]):
            named = [set(found) for found in (outer, *map(of, counted)) if found]
            if not named or set.intersection(*named):
                return distinct(*set.intersection(*named)) if named else ()
        asked = listed(distinct(*set.union(*named)))
        detail = f"A cluster is in one {what}, and the node types have none in common: {asked}."
        problems.append(error("Conflicting keys", detail, "Give them the same.", at=types[0].node_config.path))
        return ()

    typed_zones = (zone.strip().lower() for zone in provider["availability_zone"].text.split(","))
    zones = in_common("zone", lambda config: config.zones, distinct(*typed_zones))
    if len(zones) > 1 and not provider["region"]:
        provider["region"].invalid("the region of these zones")
    # Where only some types name groups, muster's firewall stays, or the nodes might not reach each other.
    is_one_firewall = len({config.firewall for config in configs}) == 1 and bool(configs[0].firewall)
    network = replace(
        network,
        zones=zones if len(zones) > 1 else (),
        vpc=next(iter(in_common("network", lambda config: config.vpcs, distinct(network.vpc or ""))), None),
        subnets=in_common("subnet", lambda config: config.subnets, network.subnets),
        security_groups=configs[0].firewall if is_one_firewall else network.security_groups,
    )
    network, named = _aws_keys(provider, network) if file.provider == "aws" else (_gcp_keys(provider, network), ())
    if network.create and (network.vpc or network.subnets or network.security_groups or is_private):
        detail = "network.create cannot be used with subnets, security groups or use_internal_ips."
        problems.append(error("Conflicting keys", detail, "Keep one.", at=("network", "create")))
    place = {"region": provider["region"].text.lower() or None, "zone": zones[0] if len(zones) == 1 else None}
    machines = []
    for config in configs:
        groups = distinct(*config.resources.security_groups, *named, *(() if is_one_firewall else config.firewall))
        machines.append(replace(config.resources, security_groups=groups, **place))
    return machines, network


def _node_config(file: RayFile, kind: NodeType, is_private: bool, problems: list[Diagnostic]) -> NodeConfig:
    if not kind.node_config:  # already reported
        return NodeConfig()
    keys = OpenKeys(kind.node_config, [])
    if kind.advertised.path[:-1] == kind.node_config.path:  # the older form keeps it in there
        keys.skip("resources")
    found = _READERS[file.provider](keys, is_private=is_private)
    for unread, suggestion in list(keys.unread()):
        unread.reject("muster cannot give a machine this.", suggestion or "Remove it.")
    problems += keys.problems if kind.count else as_warnings(keys.problems, f"{kind.name} has no nodes yet")
    return found


def as_warnings(problems: Sequence[Diagnostic], reason: str) -> list[Diagnostic]:
    """Turns errors into warnings, for machines that will not be created."""
    return [
        warning(found.summary, f"{found.detail} For now it does no harm: {reason}.", found.fix, at=found.field)
        if found.severity == "error"
        else found
        for found in problems
    ]


def _aws_keys(provider: OpenKeys, network: Network) -> tuple[Network, tuple[str, ...]]:
    """Returns the network, and the name of the group that every machine joins if the account has it."""
    provider["aws_credentials"].reject(*_CREDENTIALS)
    provider["key_pair"].ignore(machine.OWN_KEY, machine.HOW_TO_LOG_IN)
    provider["cloudwatch"].ignore("muster installs no agent, dashboard or alarm.")
    section = provider["security_group"]
    openings = list(dict.fromkeys(aws.read_openings(section["IpPermissions"])))
    if network.security_groups:
        section["IpPermissions"].ignore("muster never changes the security groups that you give it.")
        openings = []
    ssh = [o for o in openings if (o.protocol, o.first, o.last) == ("tcp", 22, 22) and "/" in o.source]
    ssh_from = distinct(*network.ssh_from, *(opening.source for opening in ssh))
    others = tuple(opening for opening in openings if opening not in ssh)
    return replace(network, ssh_from=ssh_from, openings=others), distinct(section["GroupName"].text)


def _gcp_keys(provider: OpenKeys, network: Network) -> Network:
    provider["gcp_credentials"].reject(*_CREDENTIALS)
    if (project := provider["project_id"].text) and not re.fullmatch(r"[a-z][a-z0-9.:-]*", project):
        provider["project_id"].invalid("a project's id, in lower case")
    return replace(network, project=project or None)
