"""How the agent gets onto a node and is started there, by the client or by a relay."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import re
import shlex
from pathlib import Path
from typing import Callable, Iterator

from . import ticker
from .context import AGENT
from .messages import Refused, name_of
from .wire import Stream

MISSING = b"muster-agent: missing"
_INSTALLER = "install.sh"
_CHUNK = 1 << 16


@functools.lru_cache(maxsize=None)
def _sources() -> dict[str, bytes]:
    names = sorted(name for name in os.listdir(AGENT) if name.endswith((".py", ".sh")))
    return {name: (AGENT / name).read_bytes() for name in names}


@functools.lru_cache(maxsize=None)
def version() -> str:
    """Names this agent by its content. Each version has a folder of its own on a node."""
    digest = hashlib.sha256()
    for name, text in _sources().items():
        digest.update(b"%s %d\n%s" % (name.encode(), len(text), text))
    return f"v{digest.hexdigest()[:16]}"


def attach_command(folder: str) -> str:
    """Returns the command that reaches the agent of the node whose folder, from the home, this is."""
    attach = '"$a/muster-agent" -I -S "$a/attach.py"'
    return _in_bash(folder, f'[[ -x $a/muster-agent ]] && exec {attach}; echo "{MISSING.decode()}"')


def command_line(function: Callable[..., object], *words: str) -> list[str]:
    """Returns the words that run a remote function on this node, in a process of its own."""
    start = [str(AGENT / "muster-agent"), "-I", "-S", "-X", "utf8", str(AGENT / "start.py")]
    return [*start, name_of(function), *words]


def shell_function(name: str, function: Callable[..., object]) -> str:
    return f'{name}() {{ {shlex.join(command_line(function))} "$@"; }}\n'


class NoPython(Exception):
    """The node needs an interpreter, for the kind of machine that `uname -m` gives."""


def install(start: Callable[[str], Stream], folder: str, silence: int, python: Path | None = None) -> None:
    """Sends the agent, with the tar of an interpreter if one is given. Raises EOFError if the stream breaks."""
    unpack = 'umask 077; d=$a.$$; mkdir -p "$d" && tar -xmf - -C "$d" && exec bash --norc "$d/install.sh" "$a"'
    stream = start(_in_bash(folder, f'exec 2>&1; {unpack}; rm -rf "$d"; echo "muster-agent: not unpacked"'))
    said = b""
    # Twice the usual silence, since the last write returns while the buffers on the way are still full.
    with _closed_at_a_stall(stream, 2 * silence) as note_progress, contextlib.suppress(OSError):
        with contextlib.suppress(OSError):  # tar has given up, and says why
            for chunk in _package(python):
                stream.write(chunk)
                note_progress()
        while not re.search(rb"muster-agent: .*\n", said) and (data := stream.read()):
            said = (said + data)[-4096:]
    if found := re.search(rb"muster-agent: no Python for (\S*)", said):
        raise NoPython(found[1].decode(errors="replace"))
    if b"muster-agent: " not in said:
        raise EOFError
    if b"muster-agent: installed" not in said:
        raise Refused(f"Cannot install muster's agent: {os.fsdecode(said.partition(b'muster-agent: ')[0][-300:])}")


@contextlib.contextmanager
def _closed_at_a_stall(stream: Stream, seconds: int) -> Iterator[Callable[[], None]]:
    left, is_open = seconds, True

    def note_progress() -> None:
        nonlocal left
        left = seconds

    def tick() -> bool:
        nonlocal left
        left -= 1
        if is_open and left < 0:
            stream.close()
        return is_open and left >= 0

    ticker.watch(tick)
    try:
        yield note_progress
    finally:
        is_open = False
        if left >= 0:
            stream.close()


def _in_bash(folder: str, script: str) -> str:
    # Any login shell can parse this line. Without --norc, a bash below sshd would read ~/.bashrc.
    return f"bash --norc -c 'a=~/{folder}/agent/{version()}; {script}'"


def _package(python: Path | None) -> Iterator[bytes]:
    """Yields a tar. The installer comes last, since tar takes a stream that was cut between two files for whole."""
    import tarfile

    files = {**({"python.tar": python.read_bytes()} if python else {}), **_sources()}
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name in sorted(files, key=_INSTALLER.__eq__):
            header = tarfile.TarInfo(name)
            header.size, header.mode = len(files[name]), 0o600
            archive.addfile(header, io.BytesIO(files[name]))
    packed.seek(0)
    return iter(functools.partial(packed.read, _CHUNK), b"")
