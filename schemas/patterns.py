"""Path patterns with git's meaning, for ignore files and for `watch`."""

import functools
import io
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dulwich.ignore import Pattern


class Patterns:
    """The lines of an ignore file. dulwich is imported, and a line compiled, only when it is needed."""

    def __init__(self, lines: Iterable[str]) -> None:
        self._lines: list[bytes] = []
        if text := _encoded("\n".join(lines)):
            from dulwich.ignore import read_ignore_patterns

            self._lines = list(read_ignore_patterns(io.BytesIO(text)))
        self._filters = [(line, part) for line in self._lines for part in _required_parts(line)]
        self._file_filters = [(line, part) for line, part in self._filters if not line.endswith(b"/")]

    def __bool__(self) -> bool:
        return any(map(_compiled, self._lines))

    def match_names(self, prefix: str, names: Collection[str], folders: Collection[str]) -> dict[str, bool]:
        """Matches one folder's names, and omits those that no pattern matches. A substring rules most lines out."""
        found: dict[str, bool] = {}
        joined = "/".join(names) if self._filters else ""
        for line, part in self._filters if folders else self._file_filters:
            if part in joined and (pattern := _compiled(line)):
                candidates = (name for name in names if part in name)
                named = (name for name in candidates if pattern.matches(_encoded(prefix + name), name in folders))
                found |= dict.fromkeys(named, pattern.is_exclude)
        return found

    def match(self, path: str, is_folder: bool) -> bool | None:
        """Whether the last pattern that matches this very path selects it. None if no pattern matches."""
        name = _encoded(path)
        for line in reversed(self._lines):
            if (pattern := _compiled(line)) and pattern.matches(name, is_folder):
                return pattern.is_exclude
        return None

    def selects(self, file: str) -> bool:
        """Whether a file is selected, by itself or else by the nearest folder around it."""
        path, is_folder = file.removeprefix("/"), False
        while path and (verdict := self.match(path, is_folder)) is None:
            path, is_folder = path.rpartition("/")[0], True
        return bool(path and verdict)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


@functools.lru_cache(maxsize=1 << 14)
def _compiled(line: bytes) -> "Pattern | None":
    from dulwich.ignore import Pattern
    from dulwich.wildmatch import MalformedPattern

    try:
        return Pattern(line)
    except MalformedPattern:  # git, too, skips a malformed line
        return None


def _required_parts(pattern: bytes) -> list[str]:
    """Returns strings of which a matching path's last name contains one: `.pyc` and `.pyo` for `*.py[co]`."""
    line = pattern.decode(errors="replace")
    plain, _, bracketed = line.removeprefix("!").rstrip("/").partition("[")
    last = plain.rpartition("/")[2]
    if "\\" in line or "**" in last or "/" in bracketed or not line.isascii():
        return [""]
    pieces = last.replace("?", "*").split("*")
    letters, end, _ = bracketed.partition("]")
    return [pieces[-1] + letter for letter in letters] if end and letters.isalnum() else [max(pieces, key=len)]
