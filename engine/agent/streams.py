"""Hashes and pipes contents that may be too large to hold in memory."""

from __future__ import annotations

import hashlib
import subprocess
from pathlib import Path
from typing import IO

from . import context

EMPTY_DIGEST = hashlib.sha256().hexdigest()


def digest_of_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return _digest(file)


def digest_of_output(words: list[str]) -> str | None:
    """Returns the SHA-256 of what a program prints, or None if it fails."""
    with context.waiting(), _start(words, subprocess.DEVNULL, subprocess.PIPE, subprocess.DEVNULL) as program:
        assert program.stdout
        digest = _digest(program.stdout)
    return None if program.returncode else digest


def pipe(words: list[str], *, source: IO[bytes] | None = None, sink: IO[bytes] | None = None) -> str | None:
    """Runs a program on open files. Returns its complaint if it fails."""
    nothing = subprocess.DEVNULL
    with context.waiting(), _start(words, source or nothing, sink or nothing, subprocess.PIPE) as program:
        said = program.communicate()[1].decode(errors="replace").strip()
    return (said or f"exit status {program.returncode}") if program.returncode else None


def _start(words: list[str], stdin: IO[bytes] | int, stdout: IO[bytes] | int, stderr: int) -> subprocess.Popen[bytes]:
    variables = context.environment()
    return subprocess.Popen(words, stdin=stdin, stdout=stdout, stderr=stderr, cwd=context.HOME, env=variables)


def _digest(stream: IO[bytes]) -> str:
    digest = hashlib.sha256()
    while chunk := stream.read(1 << 18):
        digest.update(chunk)
    return digest.hexdigest()
