"""Runs the command on a pseudo-terminal."""

import contextlib
import os
import pty


def on_a_terminal(lab, *words, typed):
    ours, theirs = pty.openpty()
    size = {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    process = lab.start(*words, stdin=theirs, stdout=theirs, stderr=theirs, env=size)
    os.close(theirs)
    os.write(ours, typed.encode())
    screen = b""
    with contextlib.suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    return process.wait(), screen.decode()
