"""The node's container, as the rest of the agent needs it."""

from __future__ import annotations

from pathlib import Path

from . import bridge
from .context import NODE, boot_id
from .messages import Refused, remote


def has_container() -> bool:
    return (NODE / "container/engine").is_file()


def wake() -> None:
    """Starts the container, once for each boot. An engine that fails must not lock anyone out."""
    if (NODE / "container/facts").exists():
        bridge.call("wake_container", boot_id())


def refresh() -> None:
    """For whoever has just written to the mounts."""
    if has_container():
        bridge.call("refresh_container")


def reclaim(folders: list[str]) -> bool:
    """Has the container's root give synced folders back to this user. Returns whether it did."""
    try:
        bridge.call("reclaim_inside", *folders)
    except Refused:
        return False
    return True


def kill_inside(folder: Path, grace: int) -> None:
    """Ends a step's processes in the container, if there is one."""
    if has_container():
        bridge.call("kill_inside", str(folder), str(grace))


@remote
def remove() -> None:
    bridge.call("remove_container")


@remote
def run_script(folder: str, script: str) -> None:
    """A command: runs the file `script` in a login in the container, after `folder`/env. Exits as it does."""
    bridge.become("in_container_login", folder, script)


def enter_shell(command: str) -> int | None:
    """Serves `muster ssh` in the container, and returns the status. Returns None if there is no way in."""
    bridge.become("login_shell", command)
    return None


def share_with_scripts(files: list[Path]) -> Path:
    """Copies files of the node's folder into any container. Returns that folder as scripts see it."""
    bridge.call("share_with_scripts", *map(str, files))
    return Path(bridge.call("scripts_node").strip())


@remote
def serve_peer() -> None:
    """A command: the forced one of the peers' key."""
    bridge.become("serve_peer")
