"""Calls the functions in agent/ over one connection, in a shell that stays for the next call."""

import functools
import itertools
import os
import re
import secrets
import shlex
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from muster.stacks.transport.link import CHUNK, ConnectionFailed, Link, Session, Sink, dropped

# Scripts come on stdin, so nothing in them shows in a process list. Each follows the sizes of its parts, so one that
# was cut short does not run. A space between parts tells a slow link from a dead one. Any login shell can parse this
# line. Without --norc, a bash below sshd reads ~/.bashrc, and takes options such as noclobber from it.
_SHELL = (
    """bash --norc -c 'while read -r sizes; do script=; for size in $sizes; do printf %s "${script:+ }" >&2; """
    """read -r -N "$size" || exit; script+=$REPLY; done; eval "$script"; done'"""
)
_PART = 1 << 16
# The others run a user's commands, whose daemons could write into the next call's output.
_KEEPING_THE_SHELL = re.compile(r"hello|in_turn|sync_\w+|launch|follow|log_size|stop_step|\w+_verdict|hold_autostop")
# `read` counts characters, by the node's locale, and uses two control codes itself.
_UNCOUNTABLE = re.compile(rb"[\x00\x01\x7f-\xff]+")
_STATUS_DIGITS = 3
_KEPT_NOISE = 4096
_CLOSING_TIMEOUT = 1
_DAEMON_TIMEOUT = 5


@functools.cache
def agent_text() -> bytes:
    """Returns the agent's source. Each body stays a string until it is called: parsed, they would slow every fork."""

    def deferred(function: re.Match[str]) -> str:
        return f"{function['head']} {{ eval {shlex.quote(function['body'])}; }}"

    text = "".join(path.read_text() for path in sorted(Path(__file__).parent.with_name("agent").glob("*.sh")))
    text = re.sub(r"(?ms)^(?P<head>\w+\(\)) (?P<body>\{\n.*?^\})$", deferred, text)
    return re.sub(r"(?m)^ *(#.*\n)?", "", text).encode()


def _in_ascii(words: Iterable[str]) -> bytes:
    def escaped(run: re.Match[bytes]) -> bytes:  # which shlex has put between single quotes
        return b"'$'\\x%s''" % run[0].hex(" ").replace(" ", "\\x").encode()

    return _UNCOUNTABLE.sub(escaped, os.fsencode(shlex.join(words)))


def _with_sizes(script: bytes) -> bytes:
    sizes = (b"%d" % min(_PART, left) for left in range(len(script), 0, -_PART))
    return b"%s\n%s" % (b" ".join(sizes), script)


def _in_chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    return (part[at : at + CHUNK] for part in parts for at in range(0, len(part), CHUNK))


class Caller:
    """Calls the agent's functions over one link. Calls from several threads each get a shell of their own."""

    def __init__(self, link: Link, folder: str) -> None:
        self.link, self._folder = link, folder
        self._idle: Session | None = None
        self.is_closed = False
        self.calls: set[Frame] = set()  # those in progress
        self._swapping = threading.Lock()

    def close(self) -> None:
        self.is_closed = True
        self.link.close()
        if idle := self._swap(None):
            idle.close()

    def invoke(
        self, function: str, arguments: Iterable[str], stdin: Iterable[bytes] | None, on_stdout: Sink, on_stderr: Sink
    ) -> int:
        """Returns the function's exit status, once its output is whole."""
        is_last = stdin is not None or not _KEEPING_THE_SHELL.fullmatch(function)
        frame = Frame(on_stdout, lambda data: on_stderr(data.replace(b"\0", b"")), trailing=function == "execute")
        script = _in_ascii(["serve", self._folder, frame.mark, function, *arguments])
        script += b"; exit" if is_last else b" </dev/null"
        if (session := self._swap(None)) and session.has_ended:
            session.close()
            session = None
        if is_new := session is None:
            script = b"%s\n%s" % (agent_text(), script)
        session = session or self.link.start(_SHELL)
        is_over = frame.is_over if is_last else lambda: frame.status is not None
        self.calls.add(frame)
        try:
            chunks = _in_chunks(itertools.chain([_with_sizes(script)], stdin or ()))
            session.exchange(chunks, frame.stdout, frame.stderr, is_over, last=is_last)
            if not is_last and frame.status is not None:
                session = self._swap(session)
        except ConnectionFailed:
            if frame.status is None:
                raise
        finally:
            self.calls.discard(frame)
            if session:
                session.close()
        if is_new and frame.stdout.noise is not None:
            said = (frame.stdout.noise + (frame.stderr.noise or b"")).decode(errors="replace").strip()[-300:]
            raise ConnectionFailed("The login shell did not start bash", f"Check the user's shell. It said: {said}")
        if frame.status is None:
            raise dropped()
        return frame.status

    def _swap(self, session: Session | None) -> Session | None:
        """Keeps this one for the next call, and returns the one that is not kept."""
        with self._swapping:
            if session and self.is_closed:
                return session
            self._idle, other = session, self._idle
            return other


class Frame:
    """Separates one call's output from a login shell's. `trailing` keeps what follows it.

    `serve` prints the mark first, and last with the status. SSH can deliver an exit status before the last of the
    output, so only a mark on each stream proves that it is whole.
    """

    def __init__(self, on_stdout: Sink, on_stderr: Sink, *, trailing: bool) -> None:
        self.mark = f"\x1emuster-{secrets.token_hex(8)}"
        self.stdout, self.stderr = (_Stream(self.mark.encode(), sink, trailing) for sink in (on_stdout, on_stderr))
        self._grace = _DAEMON_TIMEOUT if trailing else _CLOSING_TIMEOUT
        self._whole_since: float | None = None

    @property
    def status(self) -> int | None:
        """The exit status, or None until both streams are whole."""
        return None if self.stderr.status is None else self.stdout.status

    def is_over(self) -> bool:
        """Whether the call has ended, and only something that it left behind can be holding the session open."""
        if self.status is None:
            return False
        self._whole_since = self._whole_since or time.monotonic()
        return time.monotonic() - self._whole_since > self._grace


class _Stream:
    def __init__(self, mark: bytes, sink: Sink, trailing: bool) -> None:
        self._mark, self._sink, self._trailing = mark, sink, trailing
        self._held = b""
        self.noise: bytes | None = b""  # None once the call has begun
        self.status: int | None = None

    def __call__(self, data: bytes) -> None:
        if self.noise is not None:
            before, mark, data = (self.noise + data).partition(self._mark)
            self.noise = None if mark else before[-_KEPT_NOISE:]
        if self.status is None:
            data = self._up_to_the_end(self._held + data)
        elif not self._trailing:
            return
        if data:
            self._sink(data)

    def _up_to_the_end(self, data: bytes) -> bytes:
        before, mark, after = data.partition(self._mark)
        if len(after) >= _STATUS_DIGITS:
            self.status = int(after[:_STATUS_DIGITS])
            return before + after[_STATUS_DIGITS:] if self._trailing else before
        cut = len(before) if mark else data.rfind(self._mark[:1], -len(self._mark))
        if not mark and (cut < 0 or not self._mark.startswith(data[cut:])):
            cut = len(data)
        self._held = data[cut:]
        return data[:cut]
