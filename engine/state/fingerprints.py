"""Hashes of values. They are stored, so the one that a value gets may never change."""

import functools
import hashlib
from typing import Any

import msgspec

_SEQUENCES = (list, tuple)
_AS_THEY_ARE = {str, int, bool, type(None)}


def fingerprint(value: object) -> str:
    """Hashes a value. Equal values hash alike, whether just made or read back, in this release or a later one."""
    return hashlib.sha256(msgspec.json.encode(canonical(value), order="sorted")).hexdigest()[:32]


def canonical(value: Any) -> Any:
    """Converts a value to what is hashed: fields under their stored names, and without their defaults.

    msgspec alone omits a default only if it is the very same object, and tells 0 from 0.0.
    """
    if isinstance(value, msgspec.Struct):
        return {
            stored_name: inner if type(inner) in _AS_THEY_ARE else canonical(inner)
            for name, stored_name, default in _fields(type(value))
            if (inner := getattr(value, name)) != default
        }
    if isinstance(value, dict):
        is_plain = _AS_THEY_ARE.issuperset(map(type, value.values()))
        return value if is_plain else {key: canonical(inner) for key, inner in value.items()}
    if isinstance(value, _SEQUENCES):
        return value if _AS_THEY_ARE.issuperset(map(type, value)) else [canonical(inner) for inner in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


@functools.cache
def _fields(kind: type[msgspec.Struct]) -> list[tuple[str, str, object]]:
    """Lists each field's Python name, stored name and default."""
    return [
        (f.name, f.encode_name, f.default if f.default_factory is msgspec.NODEFAULT else f.default_factory())
        for f in msgspec.structs.fields(kind)
    ]
