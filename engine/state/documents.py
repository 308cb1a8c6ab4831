"""Reading and writing versioned JSON."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import msgspec

from muster.schemas.diagnostics import MusterError, error

T = TypeVar("T")


class TooNew(MusterError):
    """A document that a newer release wrote. It is not damaged, so it must not be repaired."""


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
    """Reads a JSON document as a `kind`, and refuses a format after `newest`. `what` and `fix` word its errors."""
    with explained(file=file, what=what, fix=fix):
        data = json.loads(content, parse_float=_finite, parse_constant=_finite)
        version = msgspec.convert(data, _Versioned).format_version
        if version > newest:
            detail = f"It has format {version}, and this muster reads up to {newest}."
            raise TooNew(error(f"The {what} is from a newer muster", detail, "Upgrade muster.", file=file))
        value = msgspec.convert(data, kind, str_keys=True)
        msgspec.msgpack.encode(value)  # raises for an integer beyond 64 bits, in any field
        if check:
            check(value)
        return value


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


@contextlib.contextmanager
def explained(*, file: str, what: str, fix: str) -> Iterator[None]:
    """Turns an error in decoding into a diagnostic for the file."""
    try:
        yield
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as problem:
        if str(problem).startswith("Object contains unknown field"):  # the next write would drop that field
            fix = "Upgrade muster. If the file was edited by hand, correct that name."
            raise TooNew(error(f"The {what} is from a newer muster", f"{problem}.", fix, file=file)) from None
        raise MusterError(error(f"Cannot read the {what}", f"{problem}.", fix, file=file)) from None
