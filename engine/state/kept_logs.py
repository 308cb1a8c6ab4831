"""The end of one rank's log, as the store keeps it: its lines, with a mark wherever their time changes."""

from collections import deque
from collections.abc import Iterator

KEPT_BYTES = 1 << 20
_MARK = "\x1e"  # begins a line that holds only a time, in seconds


class KeptLog:
    """Collects lines, and drops the oldest beyond a number of lines or of characters."""

    def __init__(self, most_lines: int | None = None, size: int = KEPT_BYTES) -> None:
        self._lines: deque[tuple[int, str]] = deque()
        self._most_lines, self._size, self._used, self._time = most_lines or size, size, 0, 0

    def set_time(self, seconds: int) -> None:
        self._time = seconds

    def add(self, text: str, transient: bool = False) -> None:
        if transient:
            return
        self._lines.append((self._time, text[-self._size :].lstrip(_MARK)))
        self._used += len(self._lines[-1][1]) + 1
        while len(self._lines) > self._most_lines or self._used > self._size + 1:
            self._used -= len(self._lines.popleft()[1]) + 1

    def stored(self) -> str:
        lines, last = [], 0
        for time, text in self._lines:
            if time != last:
                lines.append(f"{_MARK}{time}")
            lines.append(text)
            last = time
        return "\n".join(lines)


def lines_of(stored: str) -> Iterator[tuple[int, str]]:
    """Yields each line with its time, which is 0 if it is not known."""
    time = 0
    for line in stored.split("\n") if stored else ():
        if line.startswith(_MARK) and line[1:].isdecimal():
            time = int(line[1:])
        else:
            yield time, line


def text_of(stored: str) -> str:
    return "\n".join(line for _, line in lines_of(stored))
