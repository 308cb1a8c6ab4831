"""Runs the command on a pseudo-terminal."""

import contextlib
import os
import pty


def on_a_terminal(lab, *words, typed="", env=None, **options):
    """`options` are those of `Lab.start`, and may take a stream off the terminal."""
    ours, theirs = pty.openpty()
    size = {"TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    process = lab.start(*words, env=size | (env or {}), **streams | options)
    os.close(theirs)
    os.write(ours, typed.encode())
    screen = b""
    with contextlib.suppress(OSError):  # how Linux ends a terminal's output
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    return process.wait(), screen.decode()
