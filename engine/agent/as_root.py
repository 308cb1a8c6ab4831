"""Runs one of the agent's functions under sudo, and passes it the pieces that it reads."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from typing import IO, TYPE_CHECKING, Any, Callable, ContextManager, TypeVar

from . import context, installation, programs
from .messages import Refused, decode, encode, explain, find_function, remote, request

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    P = ParamSpec("P")

T = TypeVar("T")
Pause = Callable[[], ContextManager[None]]


def is_possible() -> bool:
    return programs.run("sudo", "-n", "true").ok


def call(pause: Pause, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Returns the result of a remote function. While it waits for a piece it does nothing, and that is in `pause`."""
    interpreter, *words = installation.command_line(serve)
    command = ["sudo", "-n", interpreter, "-B", *words]  # bytecode of root's could not be removed
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=context.environment()) as child:
        assert child.stdin and child.stdout and child.stderr
        with contextlib.suppress(EOFError, BrokenPipeError):
            _put(child.stdin, encode(request(function, *arguments, **keywords)))
            result: T = _attend(child.stdin, child.stdout, pause)
            return result
        raise Refused(f"Cannot run muster's agent with sudo: {os.fsdecode(child.stderr.read()).strip()}")


def _attend(to_child: IO[bytes], from_child: IO[bytes], pause: Pause) -> Any:
    own = context.current()
    while True:
        with context.waiting():
            kind, *details = decode(_get(from_child))
        if kind == "result":
            return details[0]
        if kind == "refused":
            raise Refused(details[0])
        if kind == "want":
            own.want(*details)
        else:
            with pause():
                piece = own.take()
            _put(to_child, piece)


class _ChildCall(context.Call):
    def want(self, key: str, keep: bool) -> None:
        self._tell(["want", key, keep])

    def take(self) -> bytes:
        self._tell(["take"])
        return _get(sys.stdin.buffer)

    def _tell(self, words: list[object]) -> None:
        try:
            _put(sys.stdout.buffer, encode(words))
        except BrokenPipeError:  # which must not pass for a fault of the disk
            raise EOFError from None


@remote
def serve() -> None:
    """A command: the side of `call` that is root's."""
    context.enter(_ChildCall(context.environment()))
    with contextlib.suppress(EOFError, BrokenPipeError):  # the call has ended
        asked = decode(_get(sys.stdin.buffer))
        try:
            answer = ["result", find_function(asked.function)(*asked.arguments, **asked.keywords)]
        except (Refused, OSError) as problem:
            answer = ["refused", explain(problem)]
        _put(sys.stdout.buffer, encode(answer))


def _put(stream: IO[bytes], data: bytes) -> None:
    stream.write(b"%d\n%s" % (len(data), data))
    stream.flush()


def _get(stream: IO[bytes]) -> bytes:
    size = stream.readline()
    if not size.endswith(b"\n") or len(data := stream.read(int(size))) < int(size):
        raise EOFError
    return data
