"""Steps that outlive their client."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from . import bridge
from .context import NODE
from .files import publish
from .messages import message, remote


@message
@dataclass(frozen=True)
class Status:
    """A step's status. `kind` is absent, running, exited, lost, cancelled (by muster) or stopped (by the gang)."""

    kind: str
    code: int | None = None

    @property
    def ok(self) -> bool:
        return self.code == 0


def folder(step: str) -> Path:
    return NODE / "steps" / step


@remote
def status(step: str) -> Status:
    words = bridge.call("step_status", step).split()
    return Status(words[0], int(words[1]) if words[0] == "exited" else None)


@remote
def began_in_this_boot(step: str) -> bool:
    return not bridge.call("if_before_this_boot", step)


@remote
def stop(step: str, why: str) -> None:
    bridge.call("stop_step", step, why)


def publish_word(step: str, name: str, text: str) -> None:
    """Publishes a file in the step's folder, even on a full disk."""
    publish(folder(step) / name, text)
