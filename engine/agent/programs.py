"""Runs the node's own programs, as the caller's login would."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from . import context
from .messages import Refused

_NOT_FOUND = 127


@dataclass(frozen=True)
class Finished:
    code: int
    stdout: bytes
    stderr: bytes

    @property
    def ok(self) -> bool:
        return self.code == 0

    @property
    def text(self) -> str:
        return os.fsdecode(self.stdout).strip()

    @property
    def complaint(self) -> str:
        return os.fsdecode(self.stderr).strip() or self.text

    def require(self, what: str) -> Finished:
        """Refuses the call unless the program succeeded. `what` begins the message, as in "Cannot pull x"."""
        if not self.ok:
            raise Refused(f"{what}: {self.complaint or f'exit status {self.code}'}")
        return self


def run(
    *words: str | Path,
    stdin: bytes = b"",
    cwd: Path | None = None,
    variables: Mapping[str, str] | None = None,
    is_slow: bool = False,
) -> Finished:
    """Runs a program to its end, in the home by default. One that is missing fails with 127, as in a shell.

    `variables` are added to the login's. Unless it `is_slow`, as a download is, one that takes minutes counts as hung.
    """
    with context.waiting() if is_slow else contextlib.nullcontext():
        try:
            environment = {**context.environment(), **(variables or {})}
            done = subprocess.run(words, input=stdin, capture_output=True, cwd=cwd or context.HOME, env=environment)
        except (FileNotFoundError, PermissionError) as problem:
            return Finished(_NOT_FOUND, b"", os.fsencode(f"{problem.filename}: {problem.strerror}"))
    return Finished(done.returncode, done.stdout, done.stderr)


def as_user_or_root(*words: str | Path, stdin: bytes = b"") -> bool:
    """Runs a program, and again with sudo if it fails. Returns whether either succeeded."""
    return run(*words, stdin=stdin).ok or run("sudo", "-n", *words, stdin=stdin).ok


def find(program: str) -> str | None:
    return shutil.which(program, path=context.current().environment.get("PATH", os.defpath))


def become(words: Sequence[str]) -> None:
    """Replaces a command's process with a program."""
    import signal

    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(words[0], list(words), context.environment())
