"""Turning a script's bytes into lines that are safe to show."""

import bisect
import functools
import os
import re
from collections.abc import Callable, Iterable

from muster.engine.nodes.masking_forms import forms_of
from muster.schemas.credentials import is_common_word

MASK = b"***"
LONGEST_LINE = 4 << 20
_SHORTEST_PIECE = 8
_URL_PASSWORD = re.compile(rb"://[^\s:/]*:([^\s/]+)@")


@functools.lru_cache(maxsize=8)
def _compiled(secrets: frozenset[bytes]) -> tuple[list[bytes], re.Pattern[bytes], int]:
    """Returns all that is to be masked in sorted order, a pattern that finds it, and the greatest length."""
    whole = {secret.strip() for secret in secrets} - {b""}
    # `echo $KEY` refolds a secret that has several lines or words, and a client may print a URL's password alone.
    pieces = {piece for secret in whole for piece in (*secret.split(), *_URL_PASSWORD.findall(secret))}
    pieces = {piece for piece in pieces if len(piece) >= _SHORTEST_PIECE and not is_common_word(os.fsdecode(piece))}
    forms = {form for secret in whole | pieces for form in forms_of(secret)}
    longest_first = sorted(forms, key=len, reverse=True)
    return sorted(forms), re.compile(b"|".join(map(re.escape, longest_first))), max(map(len, forms), default=0)


class Masker:
    """Hides secrets in a stream, wherever its chunks happen to be cut."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self.secrets = frozenset(secrets)
        self._forms, self._pattern, self._longest = _compiled(self.secrets)
        self._held = b""

    def feed(self, chunk: bytes) -> bytes:
        """Returns what is safe so far, and holds back an end that may be the start of a secret."""
        if not self._forms:
            return chunk
        data = self._held + chunk
        starts = range(max(0, len(data) - self._longest + 1), len(data))
        open_ends = [at for at in starts if self._begins_a_form(data[at:])]
        safe, done = [], 0
        for match in self._pattern.finditer(data):
            if any(done <= at <= match.start() for at in open_ends):
                break
            safe += [data[done : match.start()], MASK]
            done = match.end()
        cut = next((at for at in open_ends if at >= done), len(data))
        self._held = data[cut:]
        return b"".join(safe) + data[done:cut]

    def _begins_a_form(self, end: bytes) -> bool:
        after = bisect.bisect_right(self._forms, end)
        return after < len(self._forms) and self._forms[after].startswith(end)

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if held else b""

    def text(self, data: bytes) -> str:
        return (self.feed(data) + self.finish()).decode(errors="replace")


class LineSplitter:
    """Masks a stream and calls `on_line(text, transient)`. Text that a carriage return overwrites is transient."""

    def __init__(self, masker: Masker, on_line: Callable[[str, bool], None]) -> None:
        self._masker, self._on_line = masker, on_line
        self._line = b""
        self._plain = bytearray()  # what follows it, kept apart so that a long line is not searched again and again
        self._shown = b""

    def feed(self, chunk: bytes) -> None:
        safe = self._masker.feed(chunk)
        self._plain += safe
        if not (b"\n" in safe or b"\r" in safe or b"\r" in self._line[:1] or len(self._plain) > LONGEST_LINE):
            return
        *complete, self._line = (self._line + self._plain).split(b"\n")
        self._plain.clear()
        for line in complete:
            self._emit(line, transient=False)
        self._line = self._line[max(0, self._line.rstrip(b"\r").rfind(b"\r")) :]
        if len(self._line) > LONGEST_LINE:
            self._emit(self._line, transient=False)
            self._line = b""
        elif b"\r" in self._line and self._line != self._shown:
            self._shown = self._line
            self._emit(self._line, transient=True)

    def finish(self) -> None:
        rest, self._line = self._line + self._plain + self._masker.finish(), b""
        self._plain.clear()
        for line in rest.removesuffix(b"\n").split(b"\n") if rest else ():
            self._emit(line, transient=False)

    def _emit(self, line: bytes, transient: bool) -> None:
        self._on_line(line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace"), transient)
