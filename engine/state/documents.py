"""Reads and writes versioned JSON."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import msgspec

from muster.schemas.diagnostics import MusterError, error

T = TypeVar("T")
Migrate = Callable[[dict[str, Any]], dict[str, Any]]
"""Converts the fields of format 1 to today's."""


class TooNew(MusterError):
    """A document that a newer release wrote. It is not damaged, so it must not be repaired."""


class _Versioned(msgspec.Struct):
    format_version: int


def encode(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, order="deterministic"), indent=1) + b"\n"


def decode(
    content: bytes, kind: type[T], *, newest: int, file: str, what: str, fix: str, migrate: Migrate | None = None
) -> T:
    """Reads a JSON document as a `kind`, and refuses a format after `newest`. `what` and `fix` word its errors."""
    with explained(file=file, what=what, fix=fix):
        text = content.decode(json.detect_encoding(content))
        try:
            version = msgspec.json.decode(text, type=_Versioned).format_version
        except msgspec.DecodeError:
            json.loads(text)  # whose error has a line and a column
            raise
        if version > newest:
            detail = f"It has format {version}, and this muster reads up to {newest}."
            raise TooNew(error(f"The {what} is from a newer muster", detail, "Upgrade muster.", file=file))
        if migrate and version == 1:
            value = msgspec.convert(migrate(msgspec.json.decode(text)), kind)
        else:
            value = msgspec.json.decode(text, type=kind)
        msgspec.msgpack.encode(value)  # raises for an integer beyond 64 bits, in any field
        return value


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
