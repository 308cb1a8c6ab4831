"""Copies files from a service's head to the hosts that join it, by way of this machine. A plan does not show it."""

import shlex
import uuid

from muster.engine.state.model import HOST_SCRIPTS
from muster.engine.steps.step import HostApply, Step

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


class Download(Step):
    name = "download_head_files"

    def prepare(self, host: HostApply) -> None:
        """Packs the files on the head, leaving out those that it lacks. The other hosts have not begun yet."""
        from muster.engine.agent import commands
        from muster.engine.nodes.sources import Source

        applying, head, paths = host.applying, host.node, host.spec.head_files
        if head.rank or not (paths and any(c.type in HOST_SCRIPTS and any(c.ranks) for c in applying.changes)):
            return
        words = shlex.join(at.removeprefix("~").removeprefix("/") or "." if at[0] == "~" else at for at in paths)
        script = f'cd && for at in {words}; do [[ ! -e $at ]] || printf "%s\\0" "$at"; done | tar -cPf - --null -T -'
        script += "; (($? <= 1))"  # 1: a file changed meanwhile
        archive = applying.scratch() / "head.tar"

        def read(start: int, size: int) -> bytes:
            with archive.open("rb") as tar:
                tar.seek(start)
                return tar.read(size)

        def receive() -> None:
            with archive.open("wb") as tar:
                head.stream(lambda descriptor, data: tar.write(data), commands.pipe, script, None)

        head.persist(receive)
        applying.head_archive = Source(uuid.uuid4().hex, archive.stat().st_size, read)


class Upload(Step):
    name = "upload_head_files"

    def prepare(self, host: HostApply) -> None:
        from muster.engine.agent import commands

        if (archive := host.applying.head_archive) and host.scripts:
            script = _UNPACK_KEEPING_ORIGINALS if host.node.capabilities.is_shared else "cd && tar -xPpmf -"
            host.node.call(commands.pipe, script, host.node.offer(archive))
