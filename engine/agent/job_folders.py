"""Each submitted job's own folder: a copy of its snapshot, with what setup and the mounts put in the workdir.

When the job ends, only what it wrote stays there. The rest becomes a spare, which the next job brings up to date, so
that a start costs only what differs. A folder's record lists each path with its hash and how it was left.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import stat
from pathlib import Path
from typing import Dict

from . import container_record, context, programs, snapshots
from .container_record import on_host
from .context import NODE, boot_id
from .files import load, locked, publish
from .setup_files import COPIED, LINKED, SetupFiles
from .snapshots import FOLDER, OBJECTS

_MOST_SPARES = 2

_Record = Dict[str, str]  # "STAMP KIND" by path. Flat, since it is read and written between two jobs on a GPU


def parents() -> tuple[Path, Path]:
    """Returns where the folders lie without a container, and with one."""
    return context.node() / "jobs", container_record.JOBS


def folder_of(step: str) -> Path:
    """Returns it as the host sees it. It stays where it was made, even if the container has come or gone since."""
    forms = (parent / f"{step}{suffix}" for parent in parents() for suffix in ("", ".record"))
    return next((path.parent for path in forms if path.exists()), parents()[container_record.exists()]) / step


def as_scripts_see(path: Path) -> str:
    if container_record.exists():
        return f"{container_record.LOGS_INSIDE}/{path.relative_to(container_record.LOGS)}"
    return str(path)


def workdir_for_scripts(workdir: str) -> str:
    container = container_record.read()
    return container.place_of(workdir) if container else on_host(workdir)


def build(step: str, snapshot: str, workdir: str, mounted: list[str], is_checkout: bool) -> None:
    """Makes the folder, unless that is done. `mounted` are the paths from the workdir that are shared in any case."""
    folder = folder_of(step)
    if folder.exists():
        return
    folder.parent.mkdir(exist_ok=True)
    snapshots.check_after_boot()
    draft, manifest = folder.with_suffix(".draft"), snapshots.read(snapshot)
    shutil.rmtree(draft, ignore_errors=True)
    wanted = {**_from_the_workdir(workdir, manifest, mounted), **manifest}
    record = _take_spare(draft)
    _update(str(draft), record, wanted, workdir)
    if is_checkout:
        copied = programs.run("git", "-C", on_host(workdir), "checkout-index", "-aq", f"--prefix={draft}/")
        if copied.complaint:  # it is quiet about the files that are there already
            copied.require("Cannot copy the workdir's repository")
    publish(folder.with_suffix(".record"), json.dumps(record))
    draft.rename(folder)


def _from_the_workdir(workdir: str, manifest: dict[str, str], mounted: list[str]) -> dict[str, str]:
    found = SetupFiles(on_host(workdir), manifest).found
    for mount in (mount for mount in mounted if mount not in manifest):
        found = {path: kind for path, kind in found.items() if not path.startswith(f"{mount}/")}
        found.update({str(parent): FOLDER for parent in list(Path(mount).parents)[:-1]}, **{mount: LINKED})
    seen_at = workdir_for_scripts(workdir)
    return {path: f"{LINKED} {seen_at}/{path}" if kind == LINKED else kind for path, kind in found.items()}


def _take_spare(draft: Path) -> _Record:
    for listed in draft.parent.glob("*.spare-record"):
        with contextlib.suppress(OSError, ValueError):  # another job was quicker
            (boot, gone), record = map(json.loads, load(listed).splitlines())
            listed.with_suffix(".spare").rename(draft)
            listed.unlink()
            if boot == boot_id():  # or a power cut may have emptied some of it
                for path in gone:
                    del record[path]
                return dict(record)
            shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(exist_ok=True)
    return {}


def _update(top: str, record: _Record, wanted: dict[str, str], workdir: str) -> None:
    outdated = [path for path, entry in record.items() if entry.partition(" ")[2] != wanted.get(path)]
    for path in sorted(outdated, reverse=True):
        (os.rmdir if record.pop(path).startswith(FOLDER) else os.unlink)(f"{top}/{path}")
    for path in sorted(wanted.keys() - record.keys()):
        kind, target = wanted[path], f"{top}/{path}"
        os.makedirs(target if kind == FOLDER else os.path.dirname(target), exist_ok=True)
        if kind.startswith(LINKED):
            os.symlink(kind.partition(" ")[2], target)
        elif kind.startswith(COPIED):
            _copy_or_link(workdir, path, target)
        elif kind != FOLDER:
            _place(OBJECTS / snapshots.object_name(path, kind), kind, target)
        record[path] = f"{_stamp(os.lstat(target))} {kind}"


def _copy_or_link(workdir: str, path: str, target: str) -> None:
    try:
        shutil.copy2(f"{on_host(workdir)}/{path}", target)
    except (PermissionError, FileNotFoundError):  # only a container's root may read it, or it has just gone
        os.symlink(f"{workdir_for_scripts(workdir)}/{path}", target)


def _place(content: Path, file_hash: str, target: str) -> None:
    """Copies, since a job that wrote through a hard link would change the files of the others."""
    if file_hash.startswith("link"):
        os.symlink(load(content), target)
        return
    if snapshots.is_git_object(file_hash):
        with contextlib.suppress(OSError):
            os.link(content, target)
            return
    snapshots.clone(content, target)
    mode = content.stat().st_mode & 0o666
    os.chmod(target, mode | (mode & 0o444) >> 2 if file_hash.startswith("program") else mode)


def _stamp(status: os.stat_result) -> str:
    if stat.S_ISDIR(status.st_mode):
        return FOLDER
    return f"{status.st_ino}:{status.st_mode}:{status.st_size}:{status.st_mtime_ns}"


def retire(step: str) -> None:
    """Leaves in the folder only what the job wrote. It may be cut off at any point, and called again."""
    folder = folder_of(step)
    if folder.with_suffix(".record").exists():
        with locked(NODE / "jobs.lock"):
            _retire(folder)


def _retire(folder: Path) -> None:
    listed, ending = folder.with_suffix(".record"), folder.with_suffix(".ending")
    if not (listed.exists() and (folder.exists() or ending.exists())):
        return
    if not ending.exists():
        folder.rename(ending)
    text = load(listed)
    gone = json.loads(text)
    _move_own_files(str(ending), str(folder), "", gone)
    listed.unlink()
    if len(list(folder.parent.glob("*.spare-record"))) >= _MOST_SPARES:
        shutil.rmtree(ending, ignore_errors=True)
    else:
        ending.rename(folder.with_suffix(".spare"))
        publish(folder.with_suffix(".spare-record"), f"{json.dumps([boot_id(), list(gone)])}\n{text}")


def _move_own_files(top: str, kept_in: str, prefix: str, record: _Record) -> None:
    """Moves out what the job wrote, and strikes from the record what is as it was."""
    for item in list(os.scandir(f"{top}/{prefix}")):
        path = prefix + item.name
        if path in record and record[path].partition(" ")[0] == _stamp(item.stat(follow_symlinks=False)):
            if record.pop(path).startswith(FOLDER):
                _move_own_files(top, kept_in, f"{path}/", record)
        elif item.name != "__pycache__" or not programs.as_user_or_root("rm", "-rf", item.path):
            os.makedirs(f"{kept_in}/{prefix}", exist_ok=True)
            _move(item.path, f"{kept_in}/{path}")


def _move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except PermissionError:  # a container's root has made it
        programs.run("sudo", "-n", "mv", "-T", source, target).require(f"Cannot move {source}")
