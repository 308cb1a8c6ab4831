"""The ssh cloud's catalog. It reads no ~/.ssh/config, so a plan is the same on any machine."""

import re
from collections.abc import Iterator, Mapping

from muster.schemas.diagnostics import Diagnostic, failure, listed, warning
from muster.schemas.spec import ClusterSpec, Network, Resources
from muster.stacks.machines import Shape, Site, differences
from muster.stacks.provider import Candidate, Capabilities, Catalog, Effect, Proposal
from muster.stacks.roleless import buckets_without_keys
from muster.stacks.unused_keys import unused_keys

_WHICH_HOME = ("host", "user", "port")
# ssh puts names into a ProxyCommand's shell line as they are, and takes a leading dash for an option.
_PLAIN = re.compile(r"[\w:][\w.:@-]*", re.ASCII)
_USED = ("cloud", "host", "accelerators", "ssh_user", "ssh_proxy_command")
_OWN_WARNING = ("ports", "idle_minutes", "autostop_down", "autostop_waits_for")


class SshCatalog(Catalog):
    name, title = "ssh", "SSH"

    def nearest(self, wanted: Resources) -> str:
        return "The ssh cloud has no prices: its machines are those in a spec's hosts."

    def propose(self, spec: ClusterSpec, current: Candidate | None, applied: ClusterSpec | None) -> Proposal:
        shapes = {}
        for rank, group in enumerate(spec.groups):
            wanted = next((choice for choice in group.choices if choice.host), None)
            if not wanted or group.count != 1:
                detail = "The ssh cloud is the machines that the spec lists, one for each node."
                raise failure("No hosts", detail, "List them, like hosts: [me@gpu-1, me@gpu-2]", at=("resources",))
            shapes[group.name] = _shape(wanted, spec.network, rank)
        return Proposal((Candidate(Site(self.name), shapes),), diagnostics=tuple(_diagnostics(spec)))

    def effects(self, before: Shape, after: Shape) -> Mapping[str, Effect]:
        return {name: "replace" if name in _WHICH_HOME else "update" for name in differences(before, after)}

    def capabilities(self, shape: Shape) -> Capabilities:
        reason = "These machines are your own, and muster never powers them off. `muster cancel` ends the job."
        return Capabilities(why_no_stop=reason, has_disk=False, is_shared=True, ranks_follow_spec=True)


open_catalog = SshCatalog


def _shape(wanted: Resources, network: Network, rank: int) -> Shape:
    """Returns a host's shape. The rank is an attribute, so that a plan shows each host that a new order moves."""
    host = wanted.host
    assert host
    user = host.user or network.ssh_user
    if not all(map(_PLAIN.fullmatch, filter(None, (host.name, user, host.private_address)))):
        detail = f"The host of rank {rank} has a name, user or address with a character that none may hold."
        raise failure("Invalid host", detail, "Use letters, digits, dots, dashes and underscores.", at=("hosts",))
    if host.identity_file and not host.identity_file.isprintable():
        raise failure("Invalid host", "identity_file holds a control character.", "Remove it.", at=("hosts",))
    given = {
        "host": host.name,
        "user": user,
        "port": host.port,
        "private_address": host.private_address,
        "identity_file": host.identity_file,
        "proxy_command": network.ssh_proxy_command,
        "rank": rank,
    }
    attributes = {name: value for name, value in given.items() if value is not None}
    return Shape("own", wanted.accelerators, attributes, hourly_cost=0, stopped_hourly_cost=0, is_static=True)


def _diagnostics(spec: ClusterSpec) -> Iterator[Diagnostic]:
    choices = [choice for choice in spec.choices if choice.host]
    if unused := list(dict.fromkeys(key for choice in choices for key in unused_keys(choice, *_USED, *_OWN_WARNING))):
        detail = f"Your own hosts are used as they are, whatever is asked by {listed(unused, most=len(unused))}."
        yield warning("Key has no effect", detail, at=("resources", unused[0]))
    if any(choice.ports for choice in choices):
        detail = "muster does not change the firewalls of your own hosts, so ports opens nothing."
        yield warning("Key has no effect", detail, at=("resources", "ports"))
    if spec.autostop:
        detail = "muster never powers your own hosts off, so autostop does nothing."
        yield warning("Key has no effect", detail, at=("resources", "autostop"))
    if unused := unused_keys(spec.network, *_USED):
        detail = f"Your own hosts keep their network, whatever is asked by {listed(unused, most=len(unused))}."
        yield warning("Key has no effect", detail, at=("network", unused[0]))
    yield from buckets_without_keys(spec, "Your own hosts")
