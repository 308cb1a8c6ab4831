"""Marks the lines that a machine records, so that they can be found among other output, such as its console's."""

import re

MARK = "muster-record:"
PRINT = rf'printf "\n{MARK} %s\n" "$1"'  # on a line of its own, though a login prompt may come before it
ON_CONSOLE = f"{PRINT} | sudo -n tee /dev/console >/dev/null"
_RECORD = re.compile(rf"{MARK} ([ -~]*)")


def records_in(text: str) -> str:
    return "".join(f"{line}\n" for line in _RECORD.findall(text))


def without_records(text: str) -> str:
    return _RECORD.sub("", text)
