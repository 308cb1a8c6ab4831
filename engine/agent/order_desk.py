"""Where a visitor leaves the order for a machine that is still in a queue, and takes one back.

An order is all that an apply would do on the hosts, as calls for the head to make. It is the folder `orders/KEY`, with
the calls and order_hook.sh. Its machine takes it by a rename, so either that or a withdrawal wins, and never both.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
from dataclasses import dataclass

from . import installation, pieces
from .context import AGENT, HOME, SHARED
from .files import load, publish
from .messages import Request, encode, message, remote

_ORDERS = HOME / ".muster/orders"


@message
@dataclass(frozen=True)
class Stage:
    """One step. `calls` are by rank. With `in_turns`, each host waits for the one before, since they share files."""

    name: str  # as its progress is shown; empty shows none
    calls: list[list[Request]]
    in_turns: bool = False
    awaited: str = ""  # a script that the calls launch, and that must succeed


@message
@dataclass(frozen=True)
class Order:
    cluster: str
    members: list[str]
    peer_key: str
    variables: list[str]  # by rank, with `address_of` for each address
    stages: list[Stage]
    job: str  # its step, if the last stage launches one


def address_of(member: str) -> str:
    """Returns what stands for a host's address until that is known."""
    return f"{member}.address.invalid"


def note_visit() -> None:
    """Tells a machine that has started without its order that one may be on its way."""
    with contextlib.suppress(OSError):
        (_ORDERS / "visited").touch()


@remote
def leave(key: str, given: pieces.Range) -> None:
    order: Order = pieces.read_value(given)
    if (_ORDERS / key).exists() or (_ORDERS / f"{key}.taken").exists():  # by this same call, before a drop
        return
    for member in order.members:
        (SHARED.parent / member / "steps").mkdir(mode=0o700, parents=True, exist_ok=True)
        publish(SHARED.parent / member / "peer_key", order.peer_key)
    draft = _ORDERS / f"draft.{os.urandom(4).hex()}"
    draft.mkdir(mode=0o700, parents=True)
    settings = (
        f"shared={shlex.quote(str(SHARED))} version={installation.version()} members=({shlex.join(order.members)})"
    )
    publish(draft / "hook", f"{settings}\n{load(AGENT / 'order_hook.sh')}", flush=True)
    publish(draft / "order", encode(order), flush=True)
    draft.rename(_ORDERS / key)
    for other in [*_ORDERS.glob("*/order")]:  # of a machine that never started, with its secrets
        if other.parent.name.partition(".")[0] != key:
            shutil.rmtree(other.parent, ignore_errors=True)
    for agent in SHARED.parent.glob("*/agent"):  # of the hosts that have gone, since quotas count files
        if agent.parent.name not in (SHARED.name, *order.members):
            shutil.rmtree(agent, ignore_errors=True)


@remote
def withdraw(key: str) -> bool:
    """Removes the machine's order, if it has one. Returns False if that has been taken."""
    withdrawn = _ORDERS / f"withdrawn.{os.urandom(4).hex()}"
    with contextlib.suppress(FileNotFoundError):
        (_ORDERS / key).rename(withdrawn)
        shutil.rmtree(withdrawn, ignore_errors=True)
    return f"{key}.taken" not in (os.listdir(_ORDERS) if _ORDERS.is_dir() else ())
