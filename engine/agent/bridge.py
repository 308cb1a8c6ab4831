"""Calls the bash functions in old_*.sh that have yet to move to Python."""

from __future__ import annotations

import os
import re
import selectors
import shlex
import subprocess
import tempfile
import threading

from . import context, pieces, programs
from .context import AGENT, HOME, NODE
from .messages import Refused, remote


def _script(words: list[str]) -> str:
    sources = "".join(f". {shlex.quote(str(path))}\n" for path in sorted(AGENT.glob("old_*.sh")))
    return f"{sources}node={shlex.quote(str(NODE))}\ncd\n{shlex.join(words)}\n"


def call(*words: str) -> str:
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as script, tempfile.TemporaryFile(dir="/dev/shm") as out:
        script.write(os.fsencode(_script(list(words))))
        script.flush()
        with context.waiting():
            code = subprocess.call(["bash", "--norc", script.name], stdout=out, stderr=out, env=context.environment())
        out.seek(0)
        said = os.fsdecode(out.read())
    if code:
        raise Refused(said.strip() or f"{words[0]} exited {code}.")
    return said


def become(*words: str) -> None:
    programs.become(["bash", "--norc", "-c", _script(list(words))])


@remote
def stream(words: list[str], stdin: pieces.Range | None) -> int:
    call = context.current()
    call.is_work = bool(re.match("sync_|set_buckets|set_container|execute|launch", words[0]))
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as script:
        script.write(os.fsencode(_script(words)))
        script.flush()
        pipe = subprocess.PIPE
        shell = subprocess.Popen(
            ["bash", "--norc", script.name], stdin=pipe, stdout=pipe, stderr=pipe, cwd=HOME, env=context.environment()
        )
        assert shell.stdin and shell.stdout and shell.stderr
        data = b"".join(pieces.read([stdin])) if stdin else b""

        def feed() -> None:
            assert shell.stdin
            try:
                with shell.stdin:
                    shell.stdin.write(data)
            except OSError:
                pass

        threading.Thread(target=feed, daemon=True).start()
        waiting = selectors.PollSelector()
        waiting.register(shell.stdout, selectors.EVENT_READ, 1)
        waiting.register(shell.stderr, selectors.EVENT_READ, 2)
        try:
            while waiting.get_map():
                with context.waiting():
                    ready = waiting.select(1)
                if not ready and shell.poll() is not None:
                    break
                if not ready:
                    context.send(b"", 2)
                for key, _ in ready:
                    if chunk := os.read(key.fd, 1 << 16):
                        context.send(chunk, key.data)
                    else:
                        waiting.unregister(key.fd)
        except context.Abandoned:
            if words[0] == "follow":
                shell.kill()
            elif words[0] == "execute":
                globals()["call"]("kill_processes", f"{NODE}/execute.{shell.pid}")
            raise
        return shell.wait()
