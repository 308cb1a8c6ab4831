"""Records on a static host what muster puts there, so that leaving takes away nothing else."""

import contextlib
from collections.abc import Iterator

from muster.engine.agent import footprint
from muster.engine.agent import leave as leaving
from muster.engine.agent.footprint import MADE, UNHASHED
from muster.engine.agent.messages import request
from muster.engine.events import Report
from muster.engine.files.file_tree import FOLDER, FileTree
from muster.engine.nodes.access import Unreachable, private_folder
from muster.engine.nodes.node import Node
from muster.engine.nodes.sources import Source
from muster.engine.nodes.sync_records import is_hashed, with_parents
from muster.engine.state.model import ClusterState, Member
from muster.schemas.diagnostics import Diagnostic, MusterError, listed, warning
from muster.schemas.spec import ClusterSpec


def start(node: Node, spec: ClusterSpec) -> None:
    """Claims the paths that the first login would make, and so comes before it."""
    entries = node.offer(Source.of_value(dict.fromkeys(_always_needed(node, spec), MADE)))
    node.call_in_turn([request(leaving.prepare), request(footprint.claim, entries)])


def home_id(node: Node) -> str:
    """Returns what is the same for all hosts that share the node's home."""
    return node.call(footprint.home_id)


def leave(node: Node) -> list[str]:
    """Removes the footprint. Returns the synced files that stay, since they were changed on the host."""
    try:
        return node.call(leaving.leave)
    except Unreachable:
        raise
    except MusterError:  # after a drop, the first call may have removed the agent under the new login
        node.close()
        return node.call(leaving.leave)
    finally:
        node.close()


def left_behind(state: ClusterState, members: list[Member], cause: MusterError) -> Diagnostic:
    """Returns the warning for hosts that are forgotten without having been cleaned."""
    why, hosts = cause.diagnostics[0], listed(member.machine.address(state.name) for member in members)
    folders = {member.machine.group: f"~/{private_folder(state.lineage, member.id)}" for member in members}
    left = ["the processes of its scripts", *(f"files in {mount.target}" for mount in state.spec.mounts)]
    left += ["a key in ~/.ssh/authorized_keys, and a line in ~/.ssh/config", f"~/.muster/{state.lineage}"]
    detail = f"{why.summary}: {why.detail} So muster forgets {hosts}, where these may be left:"
    commands = (f"on {host}: bash -c 'node={at}; . $node/agent.sh && leave'" for host, at in folders.items())
    return warning("Host not cleaned", "\n".join([detail, *left]), "\n".join(["To remove them, run", *commands]))


@contextlib.contextmanager
def receiving(node: Node, spec: ClusterSpec, tree: FileTree, adopted: set[str], report: Report) -> Iterator[None]:
    """Records the sync inside this block. Adopted files are the host's own, and stay when muster leaves."""
    if not node.capabilities.is_shared:
        yield
        return
    sent = {node.facts.absolute(path): entry.hash for path, entry in tree.for_nodes.items()}
    folders = [*_always_needed(node, spec), *with_parents([*map(node.facts.absolute, tree.roots), *sent])]
    files = {path: value if is_hashed(value) else UNHASHED for path, value in sent.items() if value != FOLDER}
    entries = dict.fromkeys(folders, MADE) | files
    claimed = {path: kind for path, kind in entries.items() if path not in adopted}
    if contested := sorted(node.call(footprint.claim, node.offer(Source.of_value(claimed)))):
        detail = f"Rank {node.rank}: another cluster in this home synced other content to {listed(contested)}."
        report(warning("Files of another cluster overwritten", detail, "Give each its own target."))
    yield
    node.call(footprint.keep_only, node.offer(Source.of_value(entries)))


def _always_needed(node: Node, spec: ClusterSpec) -> list[str]:
    paths = [spec.script_folder, "~/.ssh/config", "~/.ssh/authorized_keys", *(b.target for b in spec.bucket_mounts)]
    return with_parents(map(node.facts.absolute, paths))
