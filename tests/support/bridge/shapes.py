"""Translates values between Pulumi and Terraform.

Terraform's schema says which fields exist. The installed Pulumi SDK's type hints say what each is
called and whether a one-item list is flattened, so there is no table of exceptions to maintain.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from tests.support.bridge.protocol import UNKNOWN as PULUMI_UNKNOWN
from tests.support.bridge.tfplugin import UNKNOWN

Object = dict[str, Any]
_NESTING = {2: "list", 3: "set"}


@dataclass(frozen=True)
class Field:
    name: str  # Terraform's
    key: str  # Pulumi's
    kind: str  # list, set, map, object, string, number or bool
    flat: bool  # a list in Terraform, a single item in Pulumi
    block: bool
    computed: bool
    fields: Sequence["Field"] | None  # of the object, or of each item

    @property
    def many(self) -> bool:
        return self.kind in ("list", "set")


def _hints(sdk_type: Any) -> Object:
    from pulumi import _types

    for candidate in (sdk_type, *get_args(sdk_type)):
        if isinstance(candidate, type) and candidate.__module__.startswith("pulumi_"):
            return _types.resource_types(candidate)
        if candidate is not sdk_type and (found := _hints(candidate)):
            return found
    return {}


def _field(name: str, cty: Any, hints: Object, *, computed: bool = False, block: Any = None) -> Field:
    kind, item = (cty, None) if isinstance(cty, str) else cty
    head, *rest = name.split("_")
    camel = head + "".join(word.capitalize() for word in rest)
    many = kind in ("list", "set")
    plurals = (camel + "s", camel + "es", camel[:-1] + "ies") if many else ()
    rebranded = camel.replace("terraform", "pulumi").replace("Terraform", "Pulumi")
    key = next((key for key in (camel, *plurals, rebranded) if key in hints), camel)
    fields = None
    if block is not None:
        fields = shape(block, hints.get(key))
    elif (element := item if many else cty)[0] == "object":
        fields = [_field(inner, type_, _hints(hints.get(key))) for inner, type_ in element[1].items()]
    flat = many and key in hints and get_origin(hints[key]) is not Sequence
    return Field(name, key, kind, flat, block is not None, computed, fields)


def shape(block: Any, sdk_type: Any) -> list[Field]:
    """The fields of a Terraform schema block, named as the SDK's class names them."""
    hints = _hints(sdk_type)
    return [_field(a.name, json.loads(a.type), hints, computed=a.computed) for a in block.attributes] + [
        _field(n.name, (_NESTING.get(n.nesting, "object"), None), hints, block=n.block) for n in block.nested
    ]


def _swap(value: Any, old: Any, new: Any) -> Any:
    if isinstance(value, dict):
        return {key: _swap(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_swap(item, old, new) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return new if value == old else value


def to_terraform(fields: Sequence[Field], values: Object) -> Object:
    if strange := {key for key in values if not key.startswith("__")} - {f.key for f in fields}:
        raise ValueError(f"the Terraform provider has no such argument: {', '.join(sorted(strange))}")
    result = {}
    for f in fields:
        value = _swap(values.get(f.key), PULUMI_UNKNOWN, UNKNOWN)
        if value is None:
            value = [] if f.block and f.many else None
        elif value != UNKNOWN:
            value = [value] if f.flat else value
            if f.fields is not None and f.many:
                value = [item if item == UNKNOWN else to_terraform(f.fields, item) for item in value]
            elif f.fields is not None:
                value = to_terraform(f.fields, value)
        result[f.name] = value
    return result


def to_pulumi(fields: Sequence[Field], values: Object) -> Object:
    result = {}
    for f in fields:
        value = values.get(f.name)
        if f.fields is not None and isinstance(value, dict):
            value = to_pulumi(f.fields, value)
        elif f.fields is not None and isinstance(value, list):
            value = [to_pulumi(f.fields, item) if isinstance(item, dict) else item for item in value]
        if f.flat and isinstance(value, list):
            value = value[0] if value else None
        if value is not None:
            result[f.key] = _swap(value, UNKNOWN, PULUMI_UNKNOWN)
    return result


def same(a: Any, b: Any) -> bool:
    """Equality under which, as in the providers' own library, null equals any empty value."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    return bool(a == b or not (a or b))


def steps(path: str) -> list[str]:
    """The parts of a property path such as a[0].b["c"]."""
    return [quoted or plain for quoted, plain in re.findall(r'"([^"]*)"|([^.\[\]"]+)', path)]


def keep_live(fields: Sequence[Field] | None, path: Sequence[str], live: Any, config: Any) -> Any:
    """The config, with the live value at the end of a Pulumi property path."""
    if not path:
        return live
    head, *rest = path
    if isinstance(live, list) and isinstance(config, list):
        pairs = enumerate(zip(live, config, strict=False))
        kept = [keep_live(fields, rest, old, new) if head in ("*", str(i)) else new for i, (old, new) in pairs]
        return kept + config[len(live) :]
    if fields is None and isinstance(live, dict) and isinstance(config, dict | None):  # a map
        others = {key: value for key, value in (config or {}).items() if head not in ("*", key)}
        return others | {key: value for key, value in live.items() if head in ("*", key)}
    for f in fields or ():
        if f.key == head and isinstance(live, dict) and isinstance(config, dict):
            inner = ["0", *rest] if f.flat and rest else rest
            return config | {f.name: keep_live(f.fields, inner, live[f.name], config[f.name])}
    return config


def propose(fields: Sequence[Field], prior: Object | None, config: Any) -> Any:
    """What Terraform offers a provider to plan from: the config, with computed gaps filled from state."""
    if prior is None or not isinstance(config, dict):
        return config
    result = {}
    for f in fields:
        old, new = prior[f.name], config[f.name]
        if new is None and f.computed:
            new = old
        elif f.block and f.fields and old and new and new != UNKNOWN:
            if f.kind == "set":
                new = [next((o for o in old if same(o, propose(f.fields, o, n))), n) for n in new]
            elif f.kind == "list":
                new = [propose(f.fields, o, n) for o, n in zip(old, new, strict=False)] + new[len(old) :]
            else:
                new = propose(f.fields, old, new)
        result[f.name] = new
    return result
