"""Files that the head's setup makes, and the other nodes need. They go by way of this machine."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from muster.engine.files.archive import FileRange
from muster.engine.nodes.node import Node
from muster.stacks.transport.link import ConnectionFailed

# On a static host, its owner's version is kept. A home that it shares with the head is left alone.
_UNPACK_KEEPING_ORIGINALS = """cd && archive=$(mktemp) && trap 'rm -f "$archive"' EXIT && cat >"$archive" || exit 1
differs=''
while IFS= read -r path; do
    if [[ -f $path ]]; then
        tar -xOPf "$archive" --no-wildcards -- "$path" | cmp -s - "$path" && continue
        [[ -e $path.before-muster ]] || cp -p -- "$path" "$path.before-muster" || exit 1
    fi
    [[ -d $path ]] || differs=1
done < <(tar -tPf "$archive" --quoting-style=literal)
[[ ! $differs ]] || tar -xPpmf "$archive" --no-overwrite-dir
"""


def pack(head: Node, paths: Sequence[str], archive: Path) -> None:
    """Downloads these paths from the head as a tar file, leaving out those that it lacks."""
    words = shlex.join(path.removeprefix("~").removeprefix("/") or "." if path[0] == "~" else path for path in paths)
    script = f'cd && for path in {words}; do [[ ! -e $path ]] || printf "%s\\0" "$path"; done | tar -cPf - --null -T -'

    def receive() -> None:
        stderr = bytearray()
        with archive.open("wb") as stream:
            if head.stream("pipe", script, on_stdout=stream.write, on_stderr=stderr.extend) > 1:  # 1: a file changed
                raise ConnectionFailed("Cannot read the head's files", stderr.decode(errors="replace")[-500:])

    head.persist(receive)


def unpack(node: Node, archive: Path) -> None:
    script = _UNPACK_KEEPING_ORIGINALS if node.capabilities.is_shared else "cd && tar -xPpmf -"
    node.call("pipe", script, stdin=FileRange(str(archive), 0, archive.stat().st_size))
