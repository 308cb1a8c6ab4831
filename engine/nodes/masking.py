"""Turns a script's bytes into lines that are safe to show, however it has quoted, escaped or encoded a secret."""

import base64
import bisect
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote, quote_plus

from muster.schemas.credentials import is_common_word

MASK = b"***"
LONGEST_LINE = 4 << 20
_SHORTEST_PIECE = 8
_URL_PASSWORD = re.compile(rb"://[^\s:/]*:([^\s/]+)@")
_SHORTEST_ENCODED = 8
_BASE64_LINE = 76
_C_ESCAPES = {
    **{7: b"\\a", 8: b"\\b", 9: b"\\t", 10: b"\\n", 11: b"\\v", 12: b"\\f", 13: b"\\r", 27: b"\\E"},
    **{ord("'"): b"\\'", ord("\\"): b"\\\\"},
}


@functools.lru_cache(maxsize=8)
def _compiled(secrets: frozenset[bytes]) -> tuple[list[bytes], re.Pattern[bytes], int]:
    """Returns all that is to be masked in sorted order, a pattern that finds it, and the greatest length."""
    whole = {secret.strip() for secret in secrets} - {b""}
    # `echo $KEY` refolds a secret that has several lines or words, and a client may print a URL's password alone.
    pieces = {piece for secret in whole for piece in (*secret.split(), *_URL_PASSWORD.findall(secret))}
    pieces = {piece for piece in pieces if len(piece) >= _SHORTEST_PIECE and not is_common_word(os.fsdecode(piece))}
    forms = {form for secret in whole | pieces for form in _forms_of(secret)}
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


def _forms_of(secret: bytes) -> set[bytes]:
    """Returns the secret in each form, without the quotes that would stand around it."""
    once = {secret, *_in_bash(secret), *_in_json(secret), *_in_python(secret), *_in_urls(secret)}
    # `set -x` quotes again what was quoted for a request's body, or for another shell.
    twice = {form for inner in once for form in (_single_quoted(inner), _double_quoted(inner))}
    return once | twice | set(_in_base64(secret))


def _single_quoted(secret: bytes) -> bytes:
    return secret.replace(b"'", b"'\\''")


def _double_quoted(secret: bytes) -> bytes:
    return re.sub(rb'[\\"$`]', rb"\\\g<0>", secret)


def _in_bash(secret: bytes) -> Iterator[bytes]:
    yield _single_quoted(secret)  # set -x
    yield secret.replace(b"'", b"'\"'\"'")  # dash, and Python's shlex
    yield _double_quoted(secret)  # export -p
    escaped = re.sub(rb"""[ !"$&'()*,;<>?\[\\\]^`{|}]""", rb"\\\g<0>", secret)  # printf %q
    yield from (escaped, re.sub(rb"^#|(?<![^:=])~", rb"\\\g<0>", escaped))
    for unprintable in (rb"[\x00-\x1f\x7f'\\]", rb"[\x00-\x1f\x7f-\xff'\\]"):  # $'...', by locale
        yield re.sub(unprintable, lambda found: _C_ESCAPES.get(found[0][0], b"\\%03o" % found[0][0]), secret)


def _in_json(secret: bytes) -> Iterator[bytes]:
    for only_ascii in (True, False):
        escaped = os.fsencode(json.dumps(os.fsdecode(secret), ensure_ascii=only_ascii)[1:-1])
        yield escaped
        yield escaped.replace(b"/", b"\\/")
        yield re.sub(rb"[<>&]", lambda found: b"\\u%04x" % found[0][0], escaped)  # as Go writes it


def _in_python(secret: bytes) -> Iterator[bytes]:
    text = os.fsdecode(secret)
    yield from (os.fsencode(repr(text)[1:-1]), repr(secret)[2:-1].encode())
    # Inside a longer string that has both kinds of quote, single ones are escaped too.
    yield from (os.fsencode(repr(f'{text}"')[1:-2]), repr(secret + b'"')[2:-2].encode())


def _in_urls(secret: bytes) -> Iterator[bytes]:
    kept = ("", "/", "!*'()", "!#$%&'()*+,/:;=?@[]")  # by the usual encoders of a part, and of a whole URL
    for form in {quote_plus(secret), *(quote(secret, safe) for safe in kept)}:
        yield from (form.encode(), re.sub(r"%[0-9A-F]{2}", lambda found: found[0].lower(), form).encode())


def _in_base64(secret: bytes) -> Iterator[bytes]:
    """Yields the encodings, also from inside a longer text such as `user:password`, which shifts them."""
    for encode in (base64.b64encode, base64.urlsafe_b64encode):
        alone = [encode(secret), encode(secret + b"\n")]
        shifted = []
        for shift, mixed in ((0, 0), (1, 2), (2, 3)):  # the characters at both ends depend on its neighbours
            shifted.append(encode(bytes(shift) + secret)[mixed : (shift + len(secret)) * 4 // 3])
        lines = [form[at : at + _BASE64_LINE] for form in alone for at in range(0, len(form), _BASE64_LINE)]
        yield from (form for form in (*alone, *shifted, *lines) if len(form) >= _SHORTEST_ENCODED)
