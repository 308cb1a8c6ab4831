"""Reads records that are kept as shell text, in any of the ways that bash and shlex quote. Nothing is evaluated."""

from __future__ import annotations

import os
import re

_PART = r"""\$'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|\\.|[^ \t\n'"\\()]"""
_ESCAPES = dict(zip(b"abEefnrtv", b"\a\b\x1b\x1b\f\n\r\t\v"))


def lines(text: str) -> list[list[str]]:
    """Returns the words of each command."""
    return [_words(line) for line in re.findall(rf"(?:{_PART}| )+", text, re.DOTALL)]


def variables(text: str) -> dict[str, list[str]]:
    """Returns the words of each `name=word` and `name=(word ...)`."""
    found = re.findall(rf"(\w+)=(\((?:{_PART}| )*\)|(?:{_PART})*)", text, re.DOTALL)
    return {name: _words(value) for name, value in found}


def _words(text: str) -> list[str]:
    words = re.findall(rf"(?:{_PART})+", text, re.DOTALL)
    return ["".join(map(_unquoted, re.findall(_PART, word, re.DOTALL))) for word in words]


def _unquoted(part: str) -> str:
    if part.startswith("$'"):
        # As bytes, since a character may be spelled as several of them.
        return os.fsdecode(re.sub(rb"\\([0-7]{1,3}|.)", _unescaped, os.fsencode(part[2:-1])))
    return part[1:-1] if part[0] in "'\"" else part[-1]


def _unescaped(escape: re.Match[bytes]) -> bytes:
    code = escape[1]
    return bytes([int(code, 8) if code.isdigit() else _ESCAPES.get(code[0], code[0])])
