"""The client's side of the nodes' idle timers."""

import contextlib
import shlex
import threading
from collections.abc import Callable, Iterator

from muster.engine.agent import idle
from muster.engine.nodes.fleet import Fleet, peer_timeout
from muster.engine.nodes.node import Node
from muster.engine.nodes.tasks import on_each
from muster.engine.state.model import ClusterState
from muster.schemas.diagnostics import MusterError
from muster.stacks.provider import Catalog

HOLD_SECONDS = 3600


def timer_config(state: ClusterState, node: Node, cloud: Catalog) -> str:
    """Returns the settings of a node's timer, or nothing if it is not to power itself off."""
    wanted, command = state.spec.autostop, cloud.power_off_command(node.member.machine.shape)
    if not (wanted and wanted.idle_minutes and command):
        return ""
    members = [member.id for member in state.members]
    settings = {
        "limit": str(60 * wanted.idle_minutes),
        "patience": str(max(60 * wanted.idle_minutes, peer_timeout(state))),
        "waits_for": wanted.autostop_waits_for,
        "power_off": command,
        "head": members[0] if node.rank else "",
        "peers": " ".join(member for member in members if member != node.member.id),
    }
    return "".join(f"{name}={shlex.quote(value)}\n" for name, value in settings.items())


@contextlib.contextmanager
def holding(hold_for: Callable[[int], None]) -> Iterator[None]:
    """Keeps the nodes from powering off inside this block, where they may wait for their peers or a new machine."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(HOLD_SECONDS / 3):
            with contextlib.suppress(MusterError):
                hold_for(HOLD_SECONDS)

    hold_for(HOLD_SECONDS)
    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        hold_for(0)


def hold(fleet: Fleet, seconds: int) -> None:
    """Pauses the timers. A node that cannot be reached is left for the apply's own steps to report."""
    running = [node for node in fleet.nodes if node.member.running]
    on_each(running, lambda node: node.call(idle.hold, seconds))
