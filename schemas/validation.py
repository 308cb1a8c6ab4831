"""Checks a document against a published JSON Schema."""

from muster.schemas.diagnostics import Diagnostic, FieldPath, MusterError, clipped, error
from muster.schemas.document import Document, Field
from muster.schemas.json_schemas import surely_meets

MAX_MISTAKES = 100


def check(document: Document, schema_name: str) -> tuple[Field, list[Diagnostic]]:
    """Returns every mistake, and a view of the document without the fields that are wrong."""
    if surely_meets(document.data, schema_name):
        return Field(document, (), document.data), []
    from muster.schemas.schema_errors import mistakes_in  # imports jsonschema

    found: dict[FieldPath, Diagnostic] = {}
    for diagnostic in mistakes_in(document.data, schema_name):
        if len(found) == MAX_MISTAKES:
            last = error("Too many mistakes", f"These are the first {MAX_MISTAKES}.", "Is this the right file?")
            raise MusterError(*(document.locate(clipped(each)) for each in (*found.values(), last)))
        found.setdefault(diagnostic.field, diagnostic)
    return Field(document, (), None if () in found else document.data, frozenset(found)), list(found.values())
