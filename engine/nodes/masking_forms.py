"""The forms that a secret takes when a script quotes, escapes or encodes it."""

import base64
import json
import os
import re
from collections.abc import Iterator
from urllib.parse import quote, quote_plus

_SHORTEST_ENCODED = 8
_BASE64_LINE = 76
_C_ESCAPES = {
    **{7: b"\\a", 8: b"\\b", 9: b"\\t", 10: b"\\n", 11: b"\\v", 12: b"\\f", 13: b"\\r", 27: b"\\E"},
    **{ord("'"): b"\\'", ord("\\"): b"\\\\"},
}


def forms_of(secret: bytes) -> set[bytes]:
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
