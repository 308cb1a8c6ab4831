"""Reading and writing versioned JSON."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from muster.schemas.diagnostics import MusterError, error

T = TypeVar("T")


class TooNew(MusterError):
    """Not damaged, and so not to be repaired."""


class _Versioned(msgspec.Struct):
    format_version: int


def encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, order="deterministic"), indent=1) + b"\n"


def decode(
    content: bytes,
    kind: type[T],
    *,
    newest: int,
    file: str,
    what: str,
    fix: str,
    check: Callable[[T], None] | None = None,
) -> T:
    with explained(file=file, what=what, fix=fix):
        text = content if content.startswith(b"{\n ") else _as_text(content)
        version = msgspec.json.decode(text, type=_Versioned).format_version
        if version > newest:
            detail = f"It has format {version}, and this muster reads up to {newest}."
            raise TooNew(error(f"The {what} is from a newer muster", detail, "Upgrade muster.", file=file))
        value = msgspec.json.decode(text, type=kind)
        msgspec.msgpack.encode(value)  # which refuses a number beyond 64 bits, wherever it stands
        if check:
            check(value)
        return value


def _as_text(content: bytes) -> str:
    """For what muster did not write itself: PowerShell's > adds a byte-order mark."""
    import json

    return content.decode(json.detect_encoding(content))


@contextlib.contextmanager
def explained(*, file: str, what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeError, OverflowError, RecursionError) as problem:
        if str(problem).startswith("Object contains unknown field"):  # which the next write would drop
            fix = "Upgrade muster. If the file was edited by hand, correct that name."
            raise TooNew(error(f"The {what} is from a newer muster", f"{problem}.", fix, file=file)) from None
        raise MusterError(error(f"Cannot read the {what}", f"{problem}.", fix, file=file)) from None
