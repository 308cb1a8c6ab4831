"""Sections whose keys Ray leaves open, and which no schema can therefore close."""

import dataclasses
import re
from collections.abc import Iterator
from types import UnionType

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, FieldPath, did_you_mean, dotted, error, warning
from muster.schemas.document import Field

_BLANK = re.compile(r"\$\{?\w+\}?|\{\{.*\}\}|<.*>")


@dataclasses.dataclass(frozen=True)
class OpenKeys:
    """A field that checks its type as it is read, and remembers which of its keys were asked for."""

    field: Field
    problems: list[Diagnostic]
    asked: dict[FieldPath, list[str]] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return self.field.value not in (None, "", [], {})

    def __getitem__(self, key: str) -> "OpenKeys":
        self._is(dict, "a mapping")
        self.skip(key)
        return self._at(self.field[key])

    def skip(self, key: str) -> None:
        """For a key that is read elsewhere."""
        self.asked.setdefault(self.field.path, []).append(key)

    def items(self) -> list["OpenKeys"]:
        return [self._at(item) for item in self.field.items()]

    def nothing(self) -> "OpenKeys":
        """Stands in for a list's missing item."""
        return self._at(replace(self.field, path=(*self.field.path, 0), value=None))

    def pairs(self) -> dict[str, str]:
        self._is(dict, "a mapping")
        return {key: self._at(value).script for key, value in self.field.entries().items()}

    @property
    def script(self) -> str:
        """Text that is passed on as it stands."""
        return self.field.text if self._is(str | int | float, "a single value") else ""

    @property
    def text(self) -> str:
        if _BLANK.search(text := self.script.strip()):
            detail = f"{dotted(self.field.path)} is {text}, and nothing fills variables in a Ray file."
            self.problems.append(error("Blank to fill in", detail, "Write the value there.", at=self.field.path))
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

    def refuse(self, reason: str, fix: str = "Remove it.") -> None:
        if self:
            self.asked.pop(self.field.path, None)  # its own keys need no further word
            self.problems.append(error("Not supported", self._about(reason), fix, at=self.field.path))

    def pass_over(self, reason: str, fix: str = "") -> None:
        if self:
            self.problems.append(warning("Key has no effect", self._about(reason), fix, at=self.field.path))

    def allow(self, *values: str, because: str) -> None:
        """For a setting of which muster has only some values."""
        if self.text and self.text.lower() not in map(str.lower, values):
            self.refuse(because, f"Write {values[0]}, or remove it.")

    def unread(self) -> Iterator[tuple["OpenKeys", str]]:
        """The keys that hold something and that no one asked for, each with the nearest known name."""
        if isinstance(self.field.value, list):
            for item in self.items():
                yield from item.unread()
        elif known := self.asked.get(self.field.path):
            for key, inner in self.field.entries().items():
                if key in known:
                    yield from self._at(inner).unread()
                elif self._at(inner):
                    yield self._at(inner), did_you_mean(key, known)

    def _about(self, reason: str) -> str:
        return f"{dotted(self.field.path)}: {reason}"

    def _at(self, inner: Field) -> "OpenKeys":
        return OpenKeys(inner, self.problems, self.asked)

    def _is(self, kind: type | UnionType, wanted: str) -> bool:
        if self and not isinstance(self.field.value, kind):
            self.invalid(wanted)
        return isinstance(self.field.value, kind)
