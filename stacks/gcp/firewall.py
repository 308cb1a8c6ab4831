"""A cluster's firewall rules, as Compute Engine describes them."""

from collections.abc import Mapping
from typing import Any

from muster.stacks.resources import ANYWHERE

PRIORITY = 900  # ahead of the 1000 that a rule has unless it says otherwise
SUFFIXES = ("inside", "open", "ssh", "closed", "ports")


def rules(wanted: Mapping[str, Any], tag: str) -> dict[str, dict[str, Any]]:
    """Returns the rules, by the suffix of their names."""
    sources = [block for block in wanted["ssh_from"] if ":" not in block]
    ssh = [{"IPProtocol": "tcp", "ports": ["22"]}]
    found: dict[str, dict[str, Any]] = {"inside": {"allowed": [{"IPProtocol": "all"}], "sourceTags": [tag]}}
    if ANYWHERE in sources:  # a separate rule, since the provider never takes this range out of one
        found["open"] = {"allowed": ssh, "sourceRanges": [ANYWHERE]}
    else:  # the default network has a rule of its own that lets everyone in
        found["ssh"] = {"allowed": ssh, "sourceRanges": sources}
        found["closed"] = {"denied": ssh, "sourceRanges": [ANYWHERE]}
    if wanted["ports"]:
        found["ports"] = {"allowed": [{"IPProtocol": "tcp", "ports": wanted["ports"]}], "sourceRanges": [ANYWHERE]}
    return {name: rule | {"priority": PRIORITY + 1 if "denied" in rule else PRIORITY} for name, rule in found.items()}
