"""Address ranges, for the clouds' network checks. Machines have only IPv4 addresses."""

from collections.abc import Iterable
from ipaddress import IPv4Network

from muster.stacks.resources import ANYWHERE


def ipv4_sources(ssh_from: Iterable[str]) -> list[str]:
    return [block for block in ssh_from if ":" not in block] or [ANYWHERE]


def covers(block: str | None, inner: str) -> bool:
    """Whether `block` is an IPv4 range that contains all of `inner`."""
    if not block or ":" in block:
        return False
    return IPv4Network(inner, strict=False).subnet_of(IPv4Network(block, strict=False))
