"""Runs a script in a login while the caller waits, and no longer than that."""

from __future__ import annotations

import contextlib
import os
import selectors
import shutil
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Callable, Iterator

from . import context, login, pieces, processes, steps
from .context import HOME, NODE
from .files import load, publish
from .messages import Refused, explain, message, remote

_READ_SIZE = 1 << 20  # all that a pipe can hold
_KEPT_OUTPUT = 1 << 16


@message
@dataclass(frozen=True)
class Attempt:
    passed: bool
    output: bytes  # its end


@remote
@context.work
def execute(script: str, step: str) -> int:
    """Serves `muster exec`: sends the output of a script that has the variables of a step, if one is named."""
    return run(script, load(steps.folder(step) / "env") if step else "", context.send)


@remote
def pipe(script: str, stdin: pieces.Range | None) -> None:
    """Sends what a script writes to its standard output. Refuses, with its complaint, if it fails."""
    complaint = bytearray()

    def on_output(data: bytes, descriptor: int) -> None:
        if descriptor == 1:
            context.send(data)
        else:
            complaint.extend(data)

    if code := run(script, "", on_output, stdin):
        raise Refused(os.fsdecode(bytes(complaint)).strip() or f"A script exited {code}.")


def run(
    script: str, variables: str, on_output: Callable[[bytes, int], object], stdin: pieces.Range | None = None
) -> int:
    """Runs a script where steps run, and returns its status. `on_output` takes bytes and their descriptor."""
    with _scratch(script, variables) as folder:
        with (folder / "input").open("w+b") as given:
            given.writelines(pieces.read([stdin] if stdin else []))
            given.seek(0)
            shell = _start(folder, given if stdin else subprocess.DEVNULL, subprocess.PIPE, on_host=False)
        with _ended_with_the_call(shell, folder):
            _pass_output(shell, on_output)
        return shell.returncode if shell.returncode >= 0 else 128 - shell.returncode


def _pass_output(shell: subprocess.Popen[bytes], on_output: Callable[[bytes, int], object]) -> None:
    """Returns when the shell has ended, even if a daemon holds its pipes open."""
    assert shell.stdout and shell.stderr
    pipes = selectors.PollSelector()
    pipes.register(shell.stdout, selectors.EVENT_READ, 1)
    pipes.register(shell.stderr, selectors.EVENT_READ, 2)
    has_ended = False
    while not has_ended:
        context.require_caller()
        has_ended = shell.poll() is not None
        with context.waiting():
            ready = pipes.select(0 if has_ended else 0.2 if pipes.get_map() else 0.002)
        for key, _ in ready:
            if data := os.read(key.fd, _READ_SIZE):
                on_output(data, key.data)
            else:
                pipes.unregister(key.fd)


@remote
def attempt(script: str, seconds: float) -> Attempt:
    """Runs a check on the host, and kills it at the timeout. Its output is a file, which no daemon can hold us to."""
    try:
        with _scratch(script, "") as folder, (folder / "output").open("a+b") as output:
            shell = _start(folder, subprocess.DEVNULL, output, on_host=True)
            with _ended_with_the_call(shell, folder, grace=0):
                for _ in context.polling(seconds, longest=0.1):
                    context.require_caller()
                    if shell.poll() is not None:
                        break
                # Before any kill, since bash's word on that would take the place of what an earlier try said.
                start = max(0, os.fstat(output.fileno()).st_size - _KEPT_OUTPUT)
                return Attempt(shell.returncode == 0, os.pread(output.fileno(), _KEPT_OUTPUT, start))
    except OSError as problem:
        return Attempt(False, os.fsencode(explain(problem)))


@remote
def await_passing(script: str, what: str, timeout: float, interval: float, stable_for: float) -> None:
    """Repeats a readiness check until it has passed for long enough, for a host that no client attends."""
    deadline, output = time.monotonic() + timeout, b""
    passing_since: float | None = None
    for _ in context.polling(timeout, interval, interval):
        tried, now = attempt(script, max(2, deadline - time.monotonic())), time.monotonic()
        if not tried.passed:
            passing_since, output = None, tried.output or output
        elif passing_since is None:
            passing_since = now
        if passing_since is not None and now - passing_since >= stable_for:
            return
    outcome = "did not pass" if passing_since is None else f"did not stay up for {stable_for:g} s"
    raise Refused(f"{what} {outcome} within {timeout:g} s. {os.fsdecode(output[-1000:])}".strip())


def end_orphans() -> None:
    """Ends the scripts of an agent that was killed, since their callers have lost them."""
    for folder in NODE.glob("execute.*"):
        if not Path("/proc", folder.name.split(".")[1]).exists():
            processes.kill(folder)
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _scratch(script: str, variables: str) -> Iterator[Path]:
    folder = NODE / f"execute.{os.getpid()}.{os.urandom(4).hex()}"
    folder.mkdir(mode=0o700)
    try:
        publish(folder / "script", script)
        publish(folder / "env", variables)
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _start(folder: Path, stdin: IO[bytes] | int, output: IO[bytes] | int, *, on_host: bool) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        login.bash_calling(*login.words_to_run(folder, folder / "script", on_host=on_host)),
        stdin=stdin,
        stdout=output,
        stderr=output,
        cwd=HOME,
        env={**context.environment(), "MUSTER_STEP": str(folder)},
        start_new_session=True,
    )


@contextlib.contextmanager
def _ended_with_the_call(shell: subprocess.Popen[bytes], folder: Path, grace: int = 10) -> Iterator[None]:
    """Ends all that the script started, if the block is left before the script has ended by itself."""
    with shell:
        try:
            yield
        finally:
            if shell.returncode is None:
                processes.kill(folder, grace)
