"""Separates a call's output from a login shell's, and detects output that was cut short.

SSH can deliver an exit status before the last of the output, so only a mark on each stream proves that it is whole.
"""

import secrets
import time

from muster.stacks.transport.link import Sink

_STATUS_DIGITS = 3
_KEPT_NOISE = 4096
_CLOSING_TIMEOUT = 1
_DAEMON_TIMEOUT = 5


class Frame:
    """One call's output. `serve` prints the mark first, and last with the status. `trailing` keeps what follows."""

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
