"""Reads `stores` in a task file, and the table of the same keys in muster.toml."""

import re
from collections.abc import Mapping

from muster.schemas.diagnostics import Diagnostic, collecting, dotted, failure
from muster.schemas.document import Field
from muster.schemas.spec import ANY_STORE, ObjectStore
from muster.schemas.task.variables import PASSPHRASES

_NAME = re.compile(r"[a-z][a-z0-9]{1,30}")
_RESERVED = (ANY_STORE, "gcs", "http", "https", "file")
_ENDPOINT = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[\w.~/-]*)?", re.ASCII)
_REGION = re.compile(r"[\w-]{1,64}", re.ASCII)
# Keys are often letters and digits too, but they are long and have no underscore.
_SECRET_NAME = re.compile(r"(?=.*_|.{1,15}$)[A-Z_][A-Z0-9_]*")
_SETTINGS_OF = {
    "s3": "region: REGION",
    "gs": 'endpoint: "https://storage.googleapis.com"',
    "r2": 'endpoint: "https://ACCOUNT_ID.r2.cloudflarestorage.com"',
    "nebius": 'endpoint: "https://storage.REGION.nebius.cloud", region: REGION',
}


def read_stores(section: Field, base: Mapping[str, ObjectStore], problems: list[Diagnostic]) -> dict[str, ObjectStore]:
    """Returns `base` with the section's stores on top. No diagnostic repeats a value, which may be a key."""
    stores = dict(base)
    for name, field in section.entries().items():
        stores[name] = ObjectStore()  # if it is wrong, its buckets need no error of their own
        with collecting(problems):
            stores[name] = _read_store(name, field)
    return stores


def how_to_declare(name: str) -> str:
    """Returns what to write and export, so that nodes reach this store with keys."""
    name = name if _NAME.fullmatch(name) and name not in _RESERVED else "mine"
    settings = _SETTINGS_OF.get(name, 'endpoint: "https://HOST"')
    return f"Add `stores: {{{name}: {{{settings}}}}}`, and export {' and '.join(_default_secrets(name))}."


def _default_secrets(name: str) -> tuple[str, str]:
    return f"{name.upper()}_ACCESS_KEY_ID", f"{name.upper()}_SECRET_ACCESS_KEY"


def _read_store(name: str, field: Field) -> ObjectStore:
    if not _NAME.fullmatch(name) or name in _RESERVED:
        fix = "Use 2 to 31 lower-case letters and digits, with a letter first, such as lab."
        raise failure("Invalid name", f'"{name}" cannot name a store.', fix, at=field.path)
    endpoint, region = field["endpoint"].text.strip().rstrip("/"), field["region"].text.strip()
    if not (endpoint or name == "s3"):
        raise failure("Missing key", f"{dotted(field.path)} needs an endpoint.", how_to_declare(name), at=field.path)
    if endpoint and not _ENDPOINT.fullmatch(endpoint):
        detail = "An endpoint is an http or https address, with no credentials in it."
        raise failure("Invalid value", detail, "Write it like https://s3.example.com", at=field["endpoint"].path)
    if region and not _REGION.fullmatch(region):
        raise failure("Invalid value", "This is not a region.", "Write it like eu-north1", at=field["region"].path)
    keys = field["access_key"], field["secret_key"]
    if not field["public"].flag:
        access_key, secret_key = map(_secret_name, keys, _default_secrets(name))
        return ObjectStore(endpoint or None, region or None, access_key, secret_key)
    if any(keys):
        raise failure("Conflicting keys", "A public store is read without keys.", "Keep one.", at=field["public"].path)
    return ObjectStore(endpoint or None, region or None)


def _secret_name(field: Field, default: str) -> str:
    name = field.text.strip() or default
    if not _SECRET_NAME.fullmatch(name):
        detail = f"{dotted(field.path)} must name a secret, in capitals and underscores, and not hold the key itself."
        raise failure("Invalid name", detail, f"Write {default}, and export the key under that name.", at=field.path)
    if name in PASSPHRASES:
        detail = f"{name} decrypts the state, and never goes to a node."
        raise failure("Forbidden secret", detail, "Name another.", at=field.path)
    return name
