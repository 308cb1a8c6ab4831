"""Puts a link of its own between the client and each local node."""

import contextlib

import msgspec
from msgspec.structs import replace

from muster.stacks.local.node import LocalNode
from tests.support.faulty_link import FaultyLink


class MeteredLink(FaultyLink):
    """Counts the bytes that go up to the node."""

    sent = 0

    def next_fault(self, direction, size):
        self.sent += size if direction == "up" else 0
        return super().next_fault(direction, size)


@contextlib.contextmanager
def behind_links(lab, kind=FaultyLink, **settings):
    """Each node's address becomes that of a link of its own. Between nodes, traffic stays direct."""
    with contextlib.ExitStack() as cleanup:
        links = []
        for number, node in enumerate(map(LocalNode, lab.node_folders()), 1):
            boot, at = node._last_boot(), node.endpoint()
            link = cleanup.enter_context(kind((at.address, at.port), at=(f"127.0.1.{number}", at.port), **settings))
            moved = replace(boot, endpoint=replace(at, address=link.address))
            (node.folder / "boot.json").write_bytes(msgspec.json.encode(moved))
            links.append(link)
        yield links
