"""One bash on a login node, which runs the functions of login_node.sh. It is kept, since a login can be slow."""

import contextlib
import functools
import os
import re
import shlex
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from muster.schemas.diagnostics import error
from muster.stacks.errors import CloudError
from muster.stacks.transport.openssh_connection import ProgramSession

_TIMEOUT = 180
_BUSY = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|temporarily|"
    r"Connection (refused|reset|timed out)|backup controller in standby|Communication connection failure"
)


class Answer(NamedTuple):
    code: int
    lines: list[str]
    noise: str  # all else that was printed

    @property
    def is_transient(self) -> bool:
        return bool(self.code and _BUSY.search(self.noise))

    def require(self, summary: str) -> list[str]:
        """Returns the lines, or raises with what was said."""
        if self.is_transient:
            raise CloudError("transient", error("Slurm does not answer", self.noise, "Run the command again."))
        if self.code:
            raise CloudError("permanent", error(summary, self.noise, "Fix that, and run the command again."))
        return self.lines


@functools.cache
def script(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


class Shell:
    """`words` run a line of shell on the login node. It ends with this process."""

    def __init__(self, words: Sequence[str]) -> None:
        self._session = ProgramSession([*words, "bash --norc -s"])
        self._unsent = script("login_node.sh")
        self._lock = threading.Lock()
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        self._session.close()

    def call(self, *words: str, timeout: float = _TIMEOUT) -> Answer:
        """Runs a function or a program. Raises a transient CloudError if the connection breaks or stalls."""
        mark = os.urandom(8).hex()
        # In braces, so that a line which was cut short runs nothing.
        line = f"{{ echo {mark}; {shlex.join(words)}; printf '\\n%s {mark}\\n' $?; }} </dev/null 2>&1\n"
        with self._lock:
            printed = self._exchange(line, f" {mark}\n".encode(), timeout)
        *lines, status = printed.partition(f"{mark}\n")[2].splitlines()
        noise = " ".join(line.strip() for line in lines if not line.startswith("= "))
        return Answer(
            int(status.split()[0]), [line[2:] for line in lines if line.startswith("= ")], noise[-600:].strip()
        )

    def _exchange(self, line: str, ending: bytes, timeout: float) -> str:
        printed, deadline = bytearray(), threading.Timer(timeout, self.close)
        deadline.daemon = True
        deadline.start()
        try:
            with contextlib.suppress(OSError):
                self._session.write(os.fsencode(self._unsent + line))
                self._unsent = ""
                while ending not in printed[-4096:] and (data := self._session.read()):
                    printed += data
        finally:
            deadline.cancel()
            if ending not in printed:  # or its answer would be taken for the next call's
                self.close()
        if self.is_closed:
            said = os.fsdecode(self._session.complaint(bytes(printed))).strip()[-300:]
            detail = f"Its shell ended, and said: {said}" if said else "The connection broke, or has stalled."
            raise CloudError("transient", error("The login node does not answer", detail, "Run the command again."))
        return printed.decode(errors="replace")
