"""What the engine says while it works. Only views print."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from muster.schemas.diagnostics import Diagnostic


@dataclass(frozen=True)
class Progress:
    cluster: str
    rank: int | None  # None for the cluster as a whole
    step: str
    status: Literal["started", "done", "failed"]
    detail: str = ""


@dataclass(frozen=True)
class Output:
    """One line from a script, with secrets masked. The next line overwrites a transient one."""

    cluster: str
    rank: int
    text: str
    transient: bool = False


Event = Progress | Output | Diagnostic
Report = Callable[[Event], None]


def ignore(*values: object) -> None:
    """The callback that does nothing."""
