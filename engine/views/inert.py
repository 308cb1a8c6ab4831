"""Escapes other people's text, so that it is safe to print."""

import os
import re

from click import unstyle

_INVISIBLE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# GitHub's runner obeys `::name::` at a line's start and `##[name]` anywhere. Its comparisons may skip characters
# that have no width, so all that is not printable ASCII counts as filler here.
_MODERN_COMMAND = r"((?:^|[\r\n])[^!-~\r\n]*):(?=[^ -~\r\n]*:)"
_LEGACY_COMMAND = r"(#[^ -~\r\n]*#[^ -~\r\n]*)\["


def inert(text: str) -> str:
    """Escapes text into one line that can neither control a terminal nor forge another line."""
    if text.isprintable() and ":" not in text and "#" not in text:  # most is, and a table may have 100,000 cells
        return text
    return for_log(_INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], text))


def defused(text: str) -> str:
    """Escapes GitHub's workflow commands. The escapes are JSON's, so a JSON document keeps its meaning."""
    return re.sub(_LEGACY_COMMAND, r"\1\\u005b", re.sub(_MODERN_COMMAND, r"\1\\u003a", text))


def in_github_actions() -> bool:
    return os.environ.get("GITHUB_ACTIONS") == "true"


def for_log(text: str) -> str:
    """Escapes workflow commands in GitHub Actions, and changes nothing elsewhere."""
    if not in_github_actions():
        return text
    # click drops colours from what it prints to a pipe, which could join the halves of a command.
    return defused(unstyle(text).replace("\x1b", "\\x1b"))
