"""Carries an error from a provider of our own through Pulumi, which passes on only text."""

import re

import msgspec

from muster.schemas.diagnostics import Diagnostic, MusterError
from muster.stacks.errors import CloudError, ErrorKind

_MARKED = re.compile(r"muster-error:([0-9a-f]+)")


def as_message(problem: MusterError) -> str:
    kind = problem.kind if isinstance(problem, CloudError) else "permanent"
    return f"muster-error:{msgspec.json.encode((kind, problem.diagnostics)).hex()}"


def from_message(message: str) -> CloudError | None:
    if not (found := _MARKED.search(message)):
        return None
    kind, diagnostics = msgspec.json.decode(bytes.fromhex(found[1]), type=tuple[ErrorKind, list[Diagnostic]])
    return CloudError(kind, *diagnostics)
