"""Reads the sections in which Ray allows any key, so that a schema cannot check them."""

import re
from collections.abc import Iterator
from types import UnionType

from msgspec import Struct
from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, FieldPath, did_you_mean, dotted, error, no_effect
from muster.schemas.document import Field

_PLACEHOLDER = re.compile(r"\$\{?\w+\}?|\{\{.*\}\}|<.*>")


class OpenKeys(Struct, frozen=True):
    """A field that checks its type as it is read, and remembers which of its keys were asked for."""

    field: Field
    problems: list[Diagnostic]
    asked: dict[FieldPath, list[str]] = {}

    def __bool__(self) -> bool:
        return self.field.value not in (None, "", [], {})

    def __getitem__(self, key: str) -> "OpenKeys":
        self._is(dict, "a mapping")
        self.skip(key)
        return self._at(self.field[key])

    def skip(self, key: str) -> None:
        """Marks a key as read."""
        self.asked.setdefault(self.field.path, []).append(key)

    def items(self) -> list["OpenKeys"]:
        return [self._at(item) for item in self.field.items()]

    def single(self, reason: str) -> "OpenKeys":
        """Returns a list's first item, which may be absent, and rejects any others."""
        first, *others = self.items() or [self.absent()]
        for other in others:
            other.reject(reason)
        return first

    def absent(self) -> "OpenKeys":
        return self._at(replace(self.field, path=(*self.field.path, 0), value=None))

    def pairs(self) -> dict[str, str]:
        self._is(dict, "a mapping")
        return {key: self._at(value).script for key, value in self.field.entries().items()}

    @property
    def script(self) -> str:
        """The text as written, for a value that is passed on unchanged."""
        return self.field.text if self._is(str | int | float, "a single value") else ""

    @property
    def text(self) -> str:
        if _PLACEHOLDER.search(text := self.script.strip()):
            detail = f"{dotted(self.field.path)} is {text}, and nothing fills variables in a Ray file."
            self.problems.append(error("Unfilled placeholder", detail, "Write the value there.", at=self.field.path))
            return ""
        return text

    @property
    def number(self) -> int | None:
        if re.fullmatch(r"0*[1-9][0-9]{0,8}", text := self.text):
            return int(text)
        if text:
            self.invalid("a whole number from 1")
        return None

    @property
    def flag(self) -> bool:
        if self.text.lower() not in ("", "true", "yes", "on", "false", "no", "off"):
            self.invalid("true or false")
        return self.text.lower() in ("true", "yes", "on")

    def invalid(self, wanted: str) -> None:
        detail = f"{dotted(self.field.path)} must be {wanted}."
        self.problems.append(error("Invalid value", detail, f"Write {wanted} there.", at=self.field.path))

    def reject(self, reason: str, fix: str = "Remove it.") -> None:
        if self:
            self.asked.pop(self.field.path, None)  # so that its own keys are not reported too
            detail = f"{dotted(self.field.path)}: {reason}"
            self.problems.append(error("Not supported", detail, fix, at=self.field.path))

    def ignore(self, reason: str, fix: str = "") -> None:
        if self:
            self.problems.append(no_effect(f"{dotted(self.field.path)}: {reason}", fix, at=self.field.path))

    def allow(self, *values: str, because: str) -> None:
        """Rejects any value but these."""
        if self.text and self.text.lower() not in map(str.lower, values):
            self.reject(because, f"Write {values[0]}, or remove it.")

    def unread(self) -> Iterator[tuple["OpenKeys", str]]:
        """Yields the non-empty keys that were never read, each with the nearest known name."""
        if isinstance(self.field.value, list):
            for item in self.items():
                yield from item.unread()
        elif known := self.asked.get(self.field.path):
            for key, inner in self.field.entries().items():
                if key in known:
                    yield from self._at(inner).unread()
                elif self._at(inner):
                    yield self._at(inner), did_you_mean(key, known)

    def _at(self, inner: Field) -> "OpenKeys":
        return OpenKeys(inner, self.problems, self.asked)

    def _is(self, kind: type | UnionType, wanted: str) -> bool:
        if self and not isinstance(self.field.value, kind):
            self.invalid(wanted)
        return isinstance(self.field.value, kind)
