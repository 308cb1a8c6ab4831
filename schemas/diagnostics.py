"""A user's mistake as data: what is wrong, where, and how to fix it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

FieldPath = tuple[str | int, ...]


class Diagnostic(Struct, frozen=True):
    """An error, warning or note. `summary` is fixed for each kind of problem; `detail` and `fix` are specific."""

    severity: Literal["error", "warning", "note"]
    summary: str
    detail: str = ""
    fix: str = ""
    field: FieldPath = ()
    file: str | None = None
    line: int | None = None
    column: int | None = None


def error(summary: str, detail: str = "", fix: str = "", *, at: FieldPath = (), file: str | None = None) -> Diagnostic:
    return Diagnostic("error", summary, detail, fix, at, file)


def warning(summary: str, detail: str = "", fix: str = "", *, at: FieldPath = ()) -> Diagnostic:
    return Diagnostic("warning", summary, detail, fix, at)


def note(summary: str, detail: str = "", fix: str = "", *, at: FieldPath = ()) -> Diagnostic:
    return Diagnostic("note", summary, detail, fix, at)


class MusterError(Exception):
    """Anything that went wrong and is not a bug in muster."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__("\n".join(f"{d.summary}: {d.detail}" for d in diagnostics if d.severity == "error"))
        self.diagnostics = diagnostics


def failure(summary: str, detail: str = "", fix: str = "", *, at: FieldPath = ()) -> MusterError:
    return MusterError(error(summary, detail, fix, at=at))


def no_effect(detail: str, fix: str = "", *, at: FieldPath) -> Diagnostic:
    return warning("Key has no effect", detail, fix, at=at)


def has_errors(diagnostics: Iterable[Diagnostic]) -> bool:
    return any(d.severity == "error" for d in diagnostics)


def raise_errors(diagnostics: Iterable[Diagnostic]) -> None:
    """Raises the diagnostics, warnings included, if any is an error."""
    found = tuple(diagnostics)
    if has_errors(found):
        raise MusterError(*found)


@contextlib.contextmanager
def collecting(problems: list[Diagnostic]) -> Iterator[None]:
    """Adds a MusterError's diagnostics to `problems` and continues, so that one run reports every error."""
    try:
        yield
    except MusterError as problem:
        problems += problem.diagnostics


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Suggests the nearest known name as a fix. Returns "" if none is near."""
    import difflib

    if len(word) > 200:
        return ""
    spellings = {name.lower(): name for name in known}

    def similarity(name: str) -> tuple[float, float]:
        """Scores a name. In a tie, the name with the same letters wins: they were only swapped."""
        matcher = difflib.SequenceMatcher(None, name, word.lower())
        return matcher.ratio(), matcher.quick_ratio()

    near = difflib.get_close_matches(word.lower(), spellings)
    return f'Did you mean "{spellings[max(near, key=similarity)]}"?' if near else ""


def clipped(diagnostic: Diagnostic) -> Diagnostic:
    """Shortens a long detail, which may quote a value of any length."""
    detail = diagnostic.detail
    return replace(diagnostic, detail=f"{detail[:700]} ... {detail[-200:]}") if len(detail) > 1000 else diagnostic


def dotted(path: FieldPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 5) -> str:
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
