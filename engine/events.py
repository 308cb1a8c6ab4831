"""What the engine says while it works. Only views print."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from muster.schemas.diagnostics import Diagnostic, note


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


class Detached(KeyboardInterrupt):
    """An interrupt that ended only the following of a job. Its notes say how to go on."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__()
        self.diagnostics = diagnostics


@contextlib.contextmanager
def detaching(cluster: str, job: int) -> Iterator[None]:
    """Turns an interrupt of the block, which follows this job, into Detached."""
    try:
        yield
    except KeyboardInterrupt:
        fix = f"`muster logs {cluster} --job {job} -f` follows it, and `muster cancel {cluster} --job {job}` ends it."
        raise Detached(note("No longer following", f"Job {job} of {cluster} goes on.", fix)) from None
