"""Starts programs that belong to the node, and so end neither with a step nor with the agent."""

from __future__ import annotations

import contextlib
import select
import subprocess
from pathlib import Path
from typing import Callable, Iterator

from . import context

OUTSIDE_STEPS = ("env", "-u", "MUSTER_STEP", "-u", "LC_MUSTER_STEP")
"""Goes before a command, so that nothing it leaves running counts as a step's."""


@contextlib.contextmanager
def started(words: list[str], log: Path) -> Iterator[Callable[[], bool]]:
    """Starts a program as an orphan, in a session of its own. Yields a function that tells whether it has ended."""
    # It keeps the pipe open, unused, for as long as it runs.
    orphaning = [*OUTSIDE_STEPS, "bash", "--norc", "-c", '"$@" 3>&1 >"$0" 2>&1 &', str(log), *words]
    with subprocess.Popen(
        orphaning,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd=context.HOME,
        env=context.environment(),
        start_new_session=True,
    ) as parent:
        parent.wait()
        assert parent.stdout
        pipe = select.poll()
        pipe.register(parent.stdout, select.POLLIN)
        yield lambda: bool(pipe.poll(0))
