"""Finds in a failed job's logs the error that a person is looking for, which a launcher's own report has buried."""

import re
from collections.abc import Sequence

from muster.engine.state.kept_logs import text_of

_SHOWN_LINES = 20
_SHOWN_WITH_AN_ERROR = 5
_SEARCHED_LINES = 2000
_WIDEST = 2000

_ERROR = re.compile(r"(?P<rank>\[(?:rank|default)\d+\]:)? *(?:\w+\.)*\w*(?:Error|Exception|Interrupt)(?::.*)?")
_OF_A_LAUNCHER = re.compile(r"ChildFailedError|CalledProcessError|SignalException|Process(Exited|Raised)Exception")
_OF_A_BYSTANDER = re.compile(r"(?i)connection (was )?(closed|reset)|DistNetworkError|remote process exited|broken pipe")
_ROOT_CAUSE = re.compile(r"Root Cause.*?\brank +: (\d+)", re.DOTALL)


def explanation(tails: Sequence[str], rank: int) -> str:
    """Returns the sentences that quote the failed rank's error, if its last lines lack it, and those lines."""
    lines = _lines(tails[rank]) if rank < len(tails) else []
    last = "\n".join(lines[-_SHOWN_LINES:])
    found = _own_error(lines)
    if not found or _OF_A_BYSTANDER.search(lines[found[-1]]):  # a rank may end before the one that brought it down
        for other, tail in enumerate(tails):
            if (theirs := _own_error(text := _lines(tail))) and not _OF_A_BYSTANDER.search(text[theirs[-1]]):
                quoted = "\n".join(text[at] for at in theirs)
                return f" Rank {other} has this error:\n{quoted}\n...\nThe last lines of rank {rank}:\n{last}"
    if not found or found[-1] >= len(lines) - _SHOWN_LINES:
        return f" Its last lines:\n{last}" if last else ""
    quoted = "\n".join([*(lines[at] for at in found), "...", *lines[-_SHOWN_WITH_AN_ERROR:]])
    return f" Its error, and its last lines:\n{quoted}"


def _lines(tail: str) -> list[str]:
    return [line[-_WIDEST:] for line in text_of(tail).split("\n")[-_SEARCHED_LINES:]]


def _own_error(lines: list[str]) -> list[int]:
    """Returns the positions of the lines of the traceback that is most likely the cause."""
    errors = {at: found for at, line in enumerate(lines) if (found := _ERROR.fullmatch(line))}
    errors = {at: found for at, found in errors.items() if not _OF_A_LAUNCHER.search(found[0])}
    if not errors:
        return []
    blamed = _ROOT_CAUSE.search("\n".join(lines))
    label = f"[rank{blamed[1]}]:" if blamed else None
    end = max(errors, key=lambda at: (not _OF_A_BYSTANDER.search(lines[at]), errors[at]["rank"] == label, at))
    own = [at for at in range(end + 1) if lines[at].startswith(errors[end]["rank"] or "")][-_SHOWN_LINES:]
    starts = [at for at in own if "Traceback (most recent call last)" in lines[at]]
    return [at for at in own if at >= max(starts, default=0)]
