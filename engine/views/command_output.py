"""The output of `muster exec`."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Sequence
from typing import IO

from muster.engine.nodes.masking import LONGEST_LINE
from muster.engine.views.inert import defused, in_github_actions


class CommandOutput:
    """Prints one rank's bytes as they are. Several ranks get prefixes and, unless `live`, keep their order."""

    def __init__(self, *, live: bool) -> None:
        self._prefixed, self._live = False, live
        self._logged = {descriptor for descriptor in (1, 2) if _may_reach_a_workflow_log(descriptor)}
        self._waiting: list[int] = []
        self._ended: set[int] = set()
        self._mid_line: dict[tuple[int, int], bytes] = {}
        self._spools: dict[int, IO[bytes]] = {}
        self._writing = threading.Lock()

    def expect(self, ranks: Sequence[int]) -> None:
        self._prefixed, self._waiting = len(ranks) > 1, list(ranks)

    def __call__(self, rank: int, descriptor: int, data: bytes) -> None:
        with self._writing:
            if data:
                by_line = self._prefixed or descriptor in self._logged
                self._write(rank, descriptor, self._whole_lines(rank, descriptor, data) if by_line else data)
                return
            for each in (1, 2):
                if rest := self._mid_line.get((rank, each)):
                    self._write(rank, each, self._whole_lines(rank, each, b"\n") if self._prefixed else rest)
            self._ended.add(rank)
            while self._waiting and self._waiting[0] in self._ended:
                self._waiting.pop(0)
                if self._waiting and self._waiting[0] in self._spools:
                    with contextlib.closing(self._spools.pop(self._waiting[0])) as spool:
                        spool.seek(0)
                        shutil.copyfileobj(spool, sys.stdout.buffer)
                        sys.stdout.buffer.flush()

    def _whole_lines(self, rank: int, descriptor: int, data: bytes) -> bytes:
        *lines, rest = (self._mid_line.get((rank, descriptor), b"") + data).split(b"\n")
        if len(rest) > LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        self._mid_line[rank, descriptor] = rest
        prefix = b"[rank %d] " % rank if self._prefixed else b""
        return b"".join(prefix + line + b"\n" for line in lines)

    def _write(self, rank: int, descriptor: int, data: bytes) -> None:
        if descriptor in self._logged:
            data = defused(data.decode("latin-1")).encode("latin-1")
        stream: IO[bytes] = sys.stdout.buffer if descriptor == 1 else sys.stderr.buffer
        if descriptor == 1 and not self._live and rank != self._waiting[0]:
            if rank not in self._spools:
                self._spools[rank] = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115 (closed at its turn)
            stream = self._spools[rank]
        stream.write(data)
        stream.flush()


def _may_reach_a_workflow_log(descriptor: int) -> bool:
    """Whether this output must be escaped. What is redirected to a file is data, and stays as it is."""
    return in_github_actions() and not stat.S_ISREG(os.fstat(descriptor).st_mode)
