"""The published JSON Schemas, and a quick way to see that a value meets one.

Importing jsonschema takes longer than the rest of a plan, so it is kept for values that may be wrong.
"""

import functools
import re
from pathlib import Path
from typing import Any

from msgspec import json

_TYPE_NAMES = {
    dict: ("object",),
    list: ("array",),
    str: ("string",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    type(None): ("null",),
}
_ANNOTATIONS = {"$schema", "$defs", "title", "description", "examples", "default"}


@functools.cache
def read_schema(name: str) -> Any:
    return json.decode(Path(__file__).with_name(name).read_bytes())


def surely_meets(value: Any, schema_name: str) -> bool:
    """False may be a mere doubt, as about a keyword that is not known here."""
    return _meets(value, read_schema(schema_name), schema_name)


def _meets(value: Any, schema: Any, file: str) -> bool:
    if isinstance(schema, bool):
        return schema
    return all(key in _ANNOTATIONS or _holds(key, wanted, value, schema, file) for key, wanted in schema.items())


def _holds(keyword: str, wanted: Any, value: Any, schema: Any, file: str) -> bool:
    kind = type(value)
    match keyword:
        case "$ref":
            other, _, pointer = wanted.partition("#")
            target = functools.reduce(dict.__getitem__, pointer.split("/")[1:], read_schema(other or file))
            return _meets(value, target, other or file)
        case "type":
            return any(name in ([wanted] if isinstance(wanted, str) else wanted) for name in _TYPE_NAMES.get(kind, ()))
        case "pattern":
            return kind is not str or bool(re.search(wanted, value))
        case "minimum":
            return kind not in (int, float) or value >= wanted
        case "exclusiveMinimum":
            return kind not in (int, float) or value > wanted
        case "minLength" | "minItems":
            return kind is not (str if keyword == "minLength" else list) or len(value) >= wanted
        case "maxLength" | "maxItems" | "maxProperties":
            return kind is not {"maxLength": str, "maxItems": list}.get(keyword, dict) or len(value) <= wanted
        case "items":
            return kind is not list or all(_meets(item, wanted, file) for item in value)
        case "propertyNames":
            return kind is not dict or all(_meets(key, wanted, file) for key in value)
        case "properties":
            return kind is not dict or all(_meets(value[key], wanted.get(key, True), file) for key in value)
        case "patternProperties":
            pairs = ((key, pattern) for key in (value if kind is dict else ()) for pattern in wanted)
            return all(_meets(value[key], wanted[pattern], file) for key, pattern in pairs if re.search(pattern, key))
        case "additionalProperties":
            return kind is not dict or all(_meets(value[key], wanted, file) for key in value if _is_extra(key, schema))
    return False


def _is_extra(key: str, schema: Any) -> bool:
    patterns = schema.get("patternProperties", ())
    return key not in schema.get("properties", ()) and not any(re.search(pattern, key) for pattern in patterns)
