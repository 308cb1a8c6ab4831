"""What may be called on a node, and how arguments and results are written down.

A value is None, a number, text, bytes, a list, a dict with text for keys, or a dataclass marked with `@message`.
"""

from __future__ import annotations

import binascii
import importlib
import json
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, TypeVar

if TYPE_CHECKING:
    from typing_extensions import ParamSpec

    P = ParamSpec("P")

Definition = TypeVar("Definition", bound=Callable[..., Any])

_TAG = "\0"  # a key that no path or variable can be
AT_REST: set[str] = set()
_functions: dict[str, Callable[..., Any]] = {}
_messages: dict[str, Callable[..., Any]] = {}


class Refused(Exception):
    """The node cannot do what was asked. The text is shown to the user."""


def explain(problem: Exception) -> str:
    """Returns what to tell the user of an exception."""
    if isinstance(problem, Refused):
        return str(problem)
    if isinstance(problem, OSError) and problem.strerror:
        return f"{problem.filename}: {problem.strerror}." if problem.filename else f"{problem.strerror}."
    import traceback

    where = traceback.extract_tb(problem.__traceback__)[-1]
    return f"muster's agent has a fault, at {os.path.basename(where.filename)}:{where.lineno}: {problem!r}"


def name_of(definition: Callable[..., Any]) -> str:
    """Returns MODULE.NAME, which is the same on the client and on a node."""
    return f"{definition.__module__[len(__package__) + 1 :]}.{definition.__name__}"


def remote(function: Definition) -> Definition:
    """Lets a function be called from outside. It is called again after a drop, so it must be safe to repeat."""
    _functions[name_of(function)] = function
    return function


def at_rest(function: Definition) -> Definition:
    """Lets a visitor call it for a host that has gone. It needs only files, and finds them by `context.node`."""
    AT_REST.add(name_of(function))
    return function


def message(cls: Definition) -> Definition:
    """Lets a dataclass be an argument or a result."""
    _messages[name_of(cls)] = cls
    return cls


def find_function(name: str) -> Callable[..., Any]:
    return _find(name, _functions)


def _find(name: str, known: dict[str, Callable[..., Any]]) -> Callable[..., Any]:
    if name not in known:
        importlib.import_module(f"{__package__}.{name.rpartition('.')[0]}")
    return known[name]


@message
@dataclass(frozen=True)
class Request:
    function: str
    arguments: list[Any]
    keywords: dict[str, Any]


def request(function: Callable[P, object], /, *arguments: P.args, **keywords: P.kwargs) -> Request:
    return Request(name_of(function), list(arguments), keywords)


def encode(value: object) -> bytes:
    # As file names are encoded, so that a name which is not UTF-8 arrives as the same bytes.
    return os.fsencode(json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=_to_json))


def decode(data: bytes) -> Any:
    return json.loads(os.fsdecode(data), object_hook=_from_json)


def _to_json(value: object) -> dict[str, Any]:
    if isinstance(value, bytes):
        return {_TAG: "", "data": binascii.b2a_base64(value, newline=False).decode()}
    if type(value).__module__.startswith(__package__) and (name := name_of(type(value))) in _messages:
        return {_TAG: name, **vars(value)}
    raise TypeError(f"A {type(value).__name__} cannot be sent.")


def _from_json(fields: dict[str, Any]) -> object:
    if _TAG not in fields:
        return fields
    name = fields.pop(_TAG)
    return _find(name, _messages)(**fields) if name else binascii.a2b_base64(fields["data"])
