"""Short names for values. They are stored, so the one that a value gets may never change."""

import functools
import hashlib
from typing import Any

import msgspec

_AS_THEY_ARE = {str, int, bool, type(None)}


def fingerprint(value: object) -> str:
    """Equal values have one fingerprint, whether they were just made or read back, in this release or a later one."""
    return hashlib.sha256(msgspec.json.encode(_canonical(value), order="sorted")).hexdigest()[:32]


def _canonical(value: Any) -> object:
    """msgspec alone omits a default only if it is the very same object, and tells 0 from 0.0."""
    if isinstance(value, msgspec.Struct):
        return {
            name: inner if type(inner) in _AS_THEY_ARE else _canonical(inner)
            for name, default in _defaults(type(value))
            if (inner := getattr(value, name)) != default
        }
    if isinstance(value, dict):
        is_plain = _AS_THEY_ARE.issuperset(map(type, value.values()))
        return value if is_plain else {key: _canonical(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return value if _AS_THEY_ARE.issuperset(map(type, value)) else [_canonical(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@functools.cache
def _defaults(kind: type[msgspec.Struct]) -> list[tuple[str, object]]:
    fields = msgspec.structs.fields(kind)
    return [(f.name, f.default if f.default_factory is msgspec.NODEFAULT else f.default_factory()) for f in fields]
