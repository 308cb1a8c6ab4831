"""The entry point. It imports next to nothing before it has taken over the signals."""

import gc
import os
import signal
import sys
import time
from typing import NoReturn

from muster.stacks.interrupts import keep_interrupts

_GRACE = 5.0  # GitHub's runner sends its second signal after 7.5 s
_YOUNG_OBJECTS = 200_000  # at the default of 700, the collector keeps searching modules and state that all stay
_interrupted_at: list[float] = []


def _interrupt(number: int, frame: object) -> None:
    """Raises KeyboardInterrupt once for a signal that arrives twice, from a terminal and from a wrapper."""
    if not _interrupted_at or time.monotonic() - _interrupted_at[-1] > _GRACE:
        _interrupted_at.append(time.monotonic())
        raise KeyboardInterrupt


def _open_closed_outputs() -> None:
    """Opens /dev/null for a closed stdout or stderr, or the next file that is opened would get what is printed."""
    for number, name in ((1, "stdout"), (2, "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w"))


def main() -> NoReturn:
    _open_closed_outputs()
    gc.set_threshold(_YOUNG_OBJECTS)
    keep_interrupts()
    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    try:
        for number in signals:
            if signal.getsignal(number) != signal.SIG_IGN:  # as nohup leaves it
                signal.signal(number, _interrupt)
        from muster.engine.cli import commands

        sys.exit(commands.run())
    except KeyboardInterrupt:
        sys.exit("error: Interrupted")
    finally:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)
        gc.freeze()  # or the interpreter would take every module apart before it exits
