"""The files that submitted jobs are to get, kept from the submit until each starts.

A snapshot is a manifest in `snapshots/`: paths from the job's folder, with their hashes. The contents lie in
`objects/`, once each. Those that the workdir holds are copied from there, so that only the rest crosses the network.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Iterator

from . import context, duties, pieces, signatures, sync_record
from .container_record import on_host
from .context import NODE, boot_id
from .files import load, locked, publish
from .messages import Refused, message, remote
from .sync_record import GONE
from .unpacking import File

FOLDER = "folder"
OBJECTS = NODE / "objects"
_MANIFESTS = NODE / "snapshots"
_LOCK, _BOOT = NODE / "snapshots.lock", NODE / "snapshots.boot"
_UNUSED_FOR = 3600  # seconds; a submit that is under way has not listed its snapshot yet
_FICLONE = 0x40049409


@message
@dataclass(frozen=True)
class Snapshot:
    id: str
    workdir: str
    changes: dict[str, str]  # to what was synced to the workdir
    is_whole: bool  # or else `changes` is the manifest itself


def id_of(manifest: dict[str, str]) -> str:
    return signatures.digest_of(json.dumps(manifest, sort_keys=True).encode())


def inside(record: dict[str, str], folder: str) -> dict[str, str]:
    """Returns what a record has below a folder, by path from there."""
    start = len(folder) + 1
    return {path[start:]: file_hash for path, file_hash in record.items() if path.startswith(f"{folder}/")}


def is_git_object(file_hash: str) -> bool:
    """Whether the hash is only a size. Such a file is named by its content, and nothing writes to it."""
    return file_hash != FOLDER and len(file_hash.partition(":")[2]) != signatures.DIGEST_LENGTH


def object_name(path: str, file_hash: str) -> str:
    if is_git_object(file_hash):
        return hashlib.sha256(os.fsencode(f"{path} {file_hash}")).hexdigest()[:40]
    return file_hash.partition(":")[2]


def read(snapshot_id: str) -> dict[str, str]:
    if not (text := load(_MANIFESTS / snapshot_id)):
        raise Refused("The job's files are no longer on this node.")
    manifest: dict[str, str] = json.loads(text)
    return manifest


@remote
@context.work
def prepare(given: Snapshot | pieces.Range, in_use: list[str]) -> list[str] | None:
    """Keeps a snapshot, and returns the paths whose content is to be sent. None asks for the whole manifest."""
    snapshot: Snapshot = pieces.read_value(given) if isinstance(given, pieces.Range) else given
    workdir = on_host(snapshot.workdir)
    changed = {**({} if snapshot.is_whole else inside(sync_record.read(), workdir)), **snapshot.changes}
    manifest = {path: file_hash for path, file_hash in changed.items() if file_hash != GONE}
    if id_of(manifest) != snapshot.id:
        return None
    for folder in (OBJECTS, _MANIFESTS):
        folder.mkdir(mode=0o700, exist_ok=True)
    check_after_boot()
    with locked(_LOCK):
        publish(_MANIFESTS / snapshot.id, json.dumps(manifest))
        held, missing = set(os.listdir(OBJECTS)), []
        for path, file_hash in manifest.items():
            if file_hash != FOLDER and (name := object_name(path, file_hash)) not in held:
                held.add(name)
                if not _take(f"{workdir}/{path}", file_hash, name):
                    missing.append(path)
    duties.start("snapshots", lambda: _drop_unused(in_use))
    return missing


@remote
@context.work
def receive(files: list[Any] | pieces.Range, source: pieces.Range, links: dict[str, str]) -> None:
    """Stores what `prepare` asked for. Each File's path, and each key of `links`, is an object's name."""
    wanted = list(map(File._make, pieces.read_value(files) if isinstance(files, pieces.Range) else files))
    chunks = pieces.read(source.part(file.start, file.size) for file in wanted)
    for file in wanted:
        with _new_object(file.path) as draft, draft.open("wb") as stream:
            while stream.tell() < file.size:
                stream.write(next(chunks))
            draft.chmod(file.mode | 0o400)
    for name, target in links.items():
        publish(OBJECTS / name, target)


def check_after_boot() -> None:
    """Drops the objects that a power cut has damaged. They are not flushed, since each can be sent again."""
    with locked(_LOCK):
        if load(_BOOT) != boot_id():
            for path in OBJECTS.glob("*"):
                found = path.stat()
                is_hashed = len(path.name) == signatures.DIGEST_LENGTH
                if signatures.digest_at(str(path), found) != path.name if is_hashed else not found.st_size:
                    path.unlink()
            publish(_BOOT, boot_id())


def clone(source: str | Path, target: str | Path) -> None:
    """Copies a file's content. That takes no space where the file system can share blocks."""
    with open(source, "rb", buffering=0) as original, open(target, "wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            shutil.copyfileobj(original, copy, pieces.PIECE)


def _take(path: str, file_hash: str, name: str) -> bool:
    """Copies a file of the workdir's, if it has that hash. The copy is what is checked, since a job may be writing."""
    try:
        found, wanted = os.lstat(path), file_hash.partition(":")[2]
        if stat.S_ISLNK(found.st_mode) and signatures.digest_of(target := os.readlink(os.fsencode(path))) == wanted:
            publish(OBJECTS / name, target)
            return True
        if not stat.S_ISREG(found.st_mode):
            return False
        with _new_object(name) as draft:
            clone(path, draft)
            draft.chmod(stat.S_IMODE(found.st_mode) | 0o400)
            copied = draft.lstat()
            if (
                str(copied.st_size) if is_git_object(file_hash) else signatures.digest_at(str(draft), copied)
            ) != wanted:
                raise Refused("It differs.")
    except (OSError, Refused):
        return False
    return True


@contextlib.contextmanager
def _new_object(name: str) -> Iterator[Path]:
    draft = NODE / f"object.{os.urandom(6).hex()}"
    try:
        yield draft
        draft.replace(OBJECTS / name)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _drop_unused(in_use: list[str]) -> None:
    with locked(_LOCK):
        oldest = time.time() - _UNUSED_FOR
        unused = [path for path in _MANIFESTS.iterdir() if path.name not in in_use and path.stat().st_mtime < oldest]
        if not unused:
            return
        for path in unused:
            path.unlink()
        needed = {object_name(*item) for path in _MANIFESTS.iterdir() for item in read(path.name).items()}
        for name in set(os.listdir(OBJECTS)) - needed:
            (OBJECTS / name).unlink()
