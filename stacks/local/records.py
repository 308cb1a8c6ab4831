"""What outlives a local node: the lines that it recorded, and whether it deleted itself."""

from pathlib import Path

from muster.stacks.local import sandbox

ON_NODE = f"{sandbox.CONFIG}/records"
_FILE = "lines"


def cluster_records(cluster_folder: Path) -> Path:
    return cluster_folder.parent.with_name("local-records") / cluster_folder.name


def node_records(node_folder: Path) -> Path:
    return cluster_records(node_folder.parent) / node_folder.name


def shared_folder(node_folder: Path) -> Path:
    """Returns the part that the node sees, at ON_NODE."""
    return node_records(node_folder) / "shared"


def deletion_marker(node_folder: Path) -> Path:
    return node_records(node_folder) / "deleted-itself"


def record_command(confined: bool) -> str:
    root = "" if confined else "~/../.."
    return f'echo "$1" >>{root}{ON_NODE}/{_FILE}'


def recorded(node_folder: Path) -> str:
    file = shared_folder(node_folder) / _FILE
    return file.read_text(errors="replace") if file.is_file() and not file.is_symlink() else ""
