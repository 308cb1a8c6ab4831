"""Routes requests by Google's discovery documents, and checks requests and replies against them."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from urllib.parse import unquote

from tests.support.gcp.refusals import Mistake

VERSIONS = {"compute": "v1", "tpu": "v2", "iam": "v1", "cloudresourcemanager": "v1", "storage": "v1", "logging": "v2"}
_TYPES = {"string": str, "boolean": bool, "integer": int, "number": (int, float), "array": list, "object": dict}


@functools.cache
def api(service):
    package = Path(importlib.util.find_spec("googleapiclient").origin).parent
    return Api(json.loads((package / f"discovery_cache/documents/{service}.{VERSIONS[service]}.json").read_text()))


def _methods(resource):
    yield from resource.get("methods", {}).values()
    for inner in resource.get("resources", {}).values():
        yield from _methods(inner)


def _expression(template, parameters):
    """{name} is one segment. {+name} spans as many as its own pattern allows."""

    def group(match):
        spans = parameters[match[2]].get("pattern", ".+").strip("^$").replace("[^/]", "[^/:]")
        return f"(?P<{match[2]}>{spans if match[1] else '[^/]+'})"

    return re.sub(r"\{(\+?)(\w+)\}", group, template)


class Api:
    def __init__(self, document):
        self._document = document
        self._routes = []
        for method in _methods(document):
            template = method["path"].removeprefix(document["version"] + "/")
            last = re.split("[/:]", template)[-1]
            expression = _expression(template, method.get("parameters", {}))
            self._routes.append(("" if "{" in last else last, expression, method))
        self._routes.sort(key=lambda route: not route[0])  # a literal ending wins over a name

    def route(self, verb, path):
        """The method, and the parameters in the path, which is still percent-encoded."""
        head = path.partition("/")[0]
        for ending, expression, method in self._routes:
            plausible = method["httpMethod"] == verb and path.endswith(ending) and expression.startswith((head, "("))
            if plausible and (match := re.fullmatch(expression, path)):
                return method, {name: unquote(value) for name, value in match.groupdict().items()}
        raise Mistake(f"{self._document['name']} has no method at {verb} {path}")

    def parameters(self, method, in_path, query):
        known = self._document["parameters"] | method.get("parameters", {})
        found = dict(in_path)
        for name, values in query.lists():
            if known.get(name, {}).get("location") != "query":
                raise Mistake(f"{method['id']} has no query parameter {name}")
            found[name] = values if known[name].get("repeated") else values[-1]
        for name, schema in known.items():
            if schema.get("required") and name not in found:
                raise Mistake(f"{method['id']} needs the parameter {name}")
        for name, value in found.items():
            form = {"boolean": "(?i)true|false", "integer": r"-?\d+"}.get(known[name]["type"], "(?s).*")
            for text in value if isinstance(value, list) else [value]:
                if not re.fullmatch(form, text):
                    raise Mistake(f"{method['id']}: {name} is {text!r}, which is no {known[name]['type']}")
                self.check(known[name] | {"type": "string"}, text, f"{method['id']}: {name}")
        return found

    def check(self, schema, value, where):
        schema = self._document["schemas"][schema["$ref"]] if "$ref" in schema else schema
        kind = schema.get("type", "any")
        if value is None or kind == "any":
            return
        if schema.get("format") in ("int64", "uint64"):  # JSON may carry these as text or as numbers
            if not re.fullmatch(r"-?\d+", str(value)):
                raise Mistake(f"{where} is {value!r}, which is no integer")
        elif not isinstance(value, _TYPES[kind]) or isinstance(value, bool) != (kind == "boolean"):
            raise Mistake(f"{where} is {value!r}, which is no {kind}")
        elif "enum" in schema and value not in schema["enum"]:
            raise Mistake(f"{where} is {value!r}, which is not among its values")
        elif kind == "string" and "pattern" in schema and not re.fullmatch(schema["pattern"], value):
            raise Mistake(f"{where} is {value!r}, which does not match {schema['pattern']}")
        elif kind == "array":
            for index, item in enumerate(value):
                self.check(schema["items"], item, f"{where}[{index}]")
        elif kind == "object":
            for name, item in value.items():
                inner = schema.get("properties", {}).get(name, schema.get("additionalProperties"))
                if name == "initialNatIps" or (item == "" and schema.get("id") == "Scheduling"):
                    continue  # the real provider sends both, and Compute ignores them
                if inner is None:
                    raise Mistake(f"{where} has no field {name}")
                self.check(inner, item, f"{where}.{name}")
