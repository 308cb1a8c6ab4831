"""Records on a static host what muster puts there, so that leaving takes away nothing else."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterable, Iterator

from muster.engine.events import Report
from muster.engine.files.file_tree import FOLDER, FileTree
from muster.engine.nodes.node import Node, private_folder
from muster.engine.nodes.sync_difference import is_hashed, with_parents
from muster.engine.state.model import ClusterState, Member
from muster.schemas.diagnostics import Diagnostic, MusterError, listed, warning
from muster.schemas.spec import ClusterSpec

_MADE = "made"


def start(node: Node, spec: ClusterSpec) -> None:
    """Claims the paths that the first login would make, and so comes before it."""
    _claim(node, dict.fromkeys(_always_needed(node, spec), _MADE))


def leave(node: Node) -> list[str]:
    """Removes the footprint. Returns the synced files that stay, since they were changed on the host."""
    return _call(node, "leave", ())


def left_behind(state: ClusterState, members: list[Member], cause: MusterError) -> Diagnostic:
    """Returns the warning for hosts that are forgotten without having been cleaned."""
    why, hosts = cause.diagnostics[0], listed(member.machine.address(state.name) for member in members)
    folders = {member.machine.group: f"~/{private_folder(state.lineage, member.id)}" for member in members}
    left = ["the processes of its scripts", *(f"files in {mount.target}" for mount in state.spec.mounts)]
    left += ["a key in ~/.ssh/authorized_keys, and a line in ~/.ssh/config", f"~/.muster/{state.lineage}"]
    detail = f"{why.summary}: {why.detail} So muster forgets {hosts}, where these may be left:"
    commands = (f"on {host}: bash -c 'node={at}; . $node/agent.sh && leave'" for host, at in folders.items())
    return warning("Host not cleaned", "\n".join([detail, *left]), "\n".join(["To remove them, run", *commands]))


class Footprint:
    def __init__(self, spec: ClusterSpec, report: Report) -> None:
        self._spec, self._report = spec, report
        self._homes: dict[bytes, threading.Lock] = {}

    def turn(self, node: Node) -> contextlib.AbstractContextManager[object]:
        """Makes hosts that share a home take turns, since two unpackings of one file at once can fail each other."""
        if not node.capabilities.is_shared:
            return contextlib.nullcontext()
        return self._homes.setdefault(node.call("home_id"), threading.Lock())

    @contextlib.contextmanager
    def receiving(self, node: Node, tree: FileTree, adopted: Collection[str]) -> Iterator[None]:
        """Records the sync inside this block. Adopted files are the host's own, and stay when muster leaves."""
        if not node.capabilities.is_shared:
            yield
            return
        entries = self._entries(node, tree)
        if contested := _claim(node, {path: kind for path, kind in entries.items() if path not in adopted}):
            detail = f"Rank {node.rank}: another cluster in this home synced other content to {listed(contested)}."
            self._report(warning("Files of another cluster overwritten", detail, "Give each its own target."))
        yield
        _call(node, "release_paths", entries)

    def _entries(self, node: Node, tree: FileTree) -> dict[str, str]:
        absolute = node.facts.absolute
        sent = {absolute(path): entry.hash for path, entry in tree.for_nodes.items()}
        around = [*_always_needed(node, self._spec), *with_parents([*map(absolute, tree.roots), *sent])]
        files = {path: _comparable(file_hash) for path, file_hash in sent.items() if file_hash != FOLDER}
        return dict.fromkeys(around, _MADE) | files


def _always_needed(node: Node, spec: ClusterSpec) -> list[str]:
    return with_parents(map(node.facts.absolute, (spec.script_folder, "~/.ssh/config", "~/.ssh/authorized_keys")))


def _comparable(file_hash: str) -> str:
    return file_hash if is_hashed(file_hash) else "file:any"


def _claim(node: Node, entries: dict[str, str]) -> list[str]:
    return _call(node, "claim_paths", (f"{file_hash} {path}" for path, file_hash in entries.items()))


def _call(node: Node, function: str, items: Iterable[str]) -> list[str]:
    listing = os.fsencode("".join(f"{item}\0" for item in (*items, "")))
    return sorted(map(os.fsdecode, node.call(function, stdin=[listing]).split(b"\0")[:-1]))
