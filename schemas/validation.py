"""Checks a document against a published JSON Schema.

Importing jsonschema takes about half as long as a whole plan, so the hashes of values that passed are kept in the
user's cache, and those values are not checked again. A cache that cannot be read or written only costs time.
"""

import contextlib
import functools
import hashlib
import importlib.util
from pathlib import Path

import platformdirs

from muster.schemas.diagnostics import Diagnostic, FieldPath, MusterError, clipped, error
from muster.schemas.document import Document, Field

MAX_ERRORS = 100
CACHE_NAME = "validated"
MAX_CACHE_BYTES = 1 << 18
SCHEMAS = Path(__file__).parent


def check(document: Document, schema_name: str) -> tuple[Field, list[Diagnostic]]:
    """Returns a view of the document without its invalid fields, and an error for each of them."""
    digest = hashlib.sha256(ascii((_validator_version(), schema_name, document.data)).encode()).digest()
    if digest in _passed():
        return Field(document, (), document.data), []
    from muster.schemas.schema_errors import schema_errors  # imports jsonschema

    found: dict[FieldPath, Diagnostic] = {}
    for diagnostic in schema_errors(document.data, schema_name):
        if len(found) == MAX_ERRORS:
            last = error("Too many mistakes", f"These are the first {MAX_ERRORS}.", "Is this the right file?")
            raise MusterError(*(document.locate(clipped(each)) for each in (*found.values(), last)))
        found.setdefault(diagnostic.field, diagnostic)
    if not found:
        _add_to_cache(digest)
    return Field(document, (), None if () in found else document.data, frozenset(found)), list(found.values())


@functools.cache
def _validator_version() -> str:
    """Hashes all that decides a pass. jsonschema's install time stands for its version, which is slow to look up."""
    files = ("task.schema.json", "ray.schema.json", "settings.schema.json", "volume.schema.json", "schema_errors.py")
    schemas = b"".join((SCHEMAS / name).read_bytes() for name in files)
    library = importlib.util.find_spec("jsonschema")
    installed = Path(library.origin).stat().st_mtime_ns if library and library.origin else None
    return f"{hashlib.sha256(schemas).hexdigest()} {installed}"


def _cache_file() -> Path:
    return platformdirs.user_cache_path("muster") / CACHE_NAME / "hashes"


@functools.cache
def _passed() -> bytearray:
    """Returns the hashes, end to end. The file is read once in a process."""
    with contextlib.suppress(OSError, RuntimeError), _cache_file().open("rb") as stream:  # RuntimeError: no home
        return bytearray(stream.read(MAX_CACHE_BYTES))
    return bytearray()


def _add_to_cache(digest: bytes) -> None:
    """Appends a hash. A full file starts again from empty."""
    _passed().extend(digest)
    with contextlib.suppress(OSError, RuntimeError):
        _cache_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _cache_file().open("ab") as stream:
            if stream.tell() + len(digest) > MAX_CACHE_BYTES:
                stream.truncate(0)
            stream.write(digest)
