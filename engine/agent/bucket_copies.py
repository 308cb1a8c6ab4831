"""Buckets that are copied to the node. Its file `copied/NAME` holds the inputs of each one's last copy."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Iterator

from . import context, folders, programs, rclone, streams
from .context import NODE, SHARED
from .files import load, publish
from .messages import Refused, message, remote


@message
@dataclass(frozen=True)
class Copy:
    place: str
    source: str
    target: str
    name: str
    inputs: str  # it is made once for these

    @property
    def record(self) -> Path:
        return SHARED / "copied" / self.name

    @property
    def is_made(self) -> bool:
        return load(self.record) == self.inputs


@remote
def edits_at_risk(copy: Copy) -> list[str]:
    """Returns the files that were changed on this node, and that the copy would replace."""
    if copy.is_made:
        return []
    since = (copy.record.stat() if copy.record.exists() else context.first_login()).st_mtime_ns
    if not (changed := list(_changed_files(copy.target, since))):
        return []
    rclone.provide(copy.place, needs_fuse=False)
    rclone.await_access(copy.place, copy.source)
    source = f"bucket:{copy.source}"
    if changed == [copy.target]:
        in_bucket = streams.digest_of_output(rclone.command(copy.place, "cat", source))
        return [] if in_bucket == streams.digest_of_file(copy.target) else changed
    names = os.fsencode("".join(f"/{os.path.relpath(path, copy.target)}\n" for path in changed))
    options = ("--one-way", "--differ", "-", "--error", "-", "--files-from-raw", "-")
    checked = rclone.run(copy.place, "check", *options, source, copy.target, stdin=names)
    if not checked.stdout:
        checked.require(f"Cannot compare {copy.target} with its bucket")
    return [f"{copy.target}/{name}" for name in os.fsdecode(checked.stdout).split("\n")[:-1]]


def make(copy: Copy) -> None:
    """Copies, unless that is done. One object becomes the target, and a prefix fills it."""
    if copy.is_made:
        return
    rclone.provide(copy.place, needs_fuse=False)
    has_content = rclone.await_access(copy.place, copy.source)
    folders.make_root(os.path.dirname(copy.target))
    source = f"bucket:{copy.source}"
    if re.search(r'"IsDir": *false', rclone.run(copy.place, "lsjson", "--stat", source).text):
        _copy_object(copy)
    elif has_content or "/" not in copy.source:
        folders.make_root(copy.target)
        rclone.run(copy.place, "copy", source, copy.target).require(f"Cannot copy {copy.source}")
    else:
        raise Refused(f"Nothing is at {copy.source}.")
    copy.record.parent.mkdir(exist_ok=True)
    publish(copy.record, copy.inputs)


def _copy_object(copy: Copy) -> None:
    if os.path.isdir(copy.target) and not programs.as_user_or_root("rmdir", copy.target):
        raise Refused(f"{copy.source} is one object, and the folder {copy.target} is in its way.")
    draft = NODE / f"bucket.{os.urandom(4).hex()}"
    try:
        rclone.run(copy.place, "copyto", f"bucket:{copy.source}", str(draft)).require(f"Cannot copy {copy.source}")
        if not programs.run("mv", "-f", draft, copy.target, is_slow=True).ok:
            moved = programs.run("sudo", "-n", "mv", "-f", draft, copy.target, is_slow=True)
            moved.require(f"Cannot write {copy.target}")
    finally:
        draft.unlink(missing_ok=True)


def _changed_files(target: str, since: int) -> Iterator[str]:
    if os.path.isfile(target) and os.stat(target).st_ctime_ns > since:
        yield target
    for folder, _, names in os.walk(target):
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                found = os.lstat(path)
                if stat.S_ISREG(found.st_mode) and found.st_ctime_ns > since:
                    yield path
