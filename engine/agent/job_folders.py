"""Each submitted job's own folder: a copy of its snapshot, with links to what setup and the mounts put in the workdir.

When the job ends, only what it wrote stays there. The rest becomes a spare, which the next job brings up to date, so
that a start costs only what differs. A folder's record lists each path with its hash and how it was left.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import shutil
import stat
from pathlib import Path
from typing import Any, Dict, Iterator, List

from . import container_record, inspecting, programs, snapshots, steps
from .container_record import on_host
from .context import NODE
from .files import load, publish
from .snapshots import FOLDER, OBJECTS

JOBS = NODE / "jobs"
_SHARED = "shared"  # stands for the hash of a link to the workdir
_MOST_SPARES = 2
_LOOKED_AT = 1000  # files of a folder, to tell whether setup made it

_Record = Dict[str, List[Any]]


def folder_of(step: str) -> Path:
    """Returns it as the host sees it. A container's lies in the one folder that every container has bound."""
    return (container_record.LOGS / "jobs" if container_record.exists() else JOBS) / step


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
    draft, manifest = folder.with_suffix(".draft"), snapshots.read(snapshot)
    shutil.rmtree(draft, ignore_errors=True)
    record = _take_spare(draft)
    _update(str(draft), record, manifest)
    if is_checkout:
        copied = programs.run("git", "-C", on_host(workdir), "checkout-index", "--all", f"--prefix={draft}/")
        copied.require("Cannot copy the workdir's repository")
    for path in (*mounted, *_made_by_setup(on_host(workdir), manifest)):
        if not os.path.lexists(draft / path):
            (draft / path).parent.mkdir(parents=True, exist_ok=True)
            (draft / path).symlink_to(f"{workdir_for_scripts(workdir)}/{path}")
            record[path] = [_SHARED, *_stamp((draft / path).lstat())]
    for path in _empty_folders_of_setup(on_host(workdir)):
        if not os.path.lexists(draft / path) and ("/" not in path or record.get(os.path.dirname(path)) == [FOLDER]):
            (draft / path).mkdir()
            record[path] = [FOLDER]
    publish(folder.with_suffix(".record"), json.dumps(record))
    draft.rename(folder)


def _take_spare(draft: Path) -> _Record:
    for listed in draft.parent.glob("*.spare-record"):
        with contextlib.suppress(OSError, ValueError):  # another job was quicker
            record: _Record = json.loads(load(listed))
            listed.with_suffix(".spare").rename(draft)
            listed.unlink()
            return record
    draft.mkdir(exist_ok=True)
    return {}


def _update(top: str, record: _Record, manifest: dict[str, str]) -> None:
    for path in sorted((path for path in record if record[path][0] != manifest.get(path)), reverse=True):
        (os.rmdir if record.pop(path)[0] == FOLDER else os.unlink)(f"{top}/{path}")
    for path in sorted(manifest.keys() - record.keys()):
        file_hash, target = manifest[path], f"{top}/{path}"
        os.makedirs(target if file_hash == FOLDER else os.path.dirname(target), exist_ok=True)
        if file_hash != FOLDER:
            _place(OBJECTS / snapshots.object_name(path, file_hash), file_hash, target)
        record[path] = [file_hash, *_stamp(os.lstat(target))]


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


def _stamp(status: os.stat_result) -> list[int]:
    return [] if stat.S_ISDIR(status.st_mode) else [status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns]


def _made_by_setup(workdir: str, manifest: dict[str, str]) -> Iterator[str]:
    """Yields such paths as .venv. What a run wrote is not shared, or one job would overwrite another's checkpoint."""
    if not (setups := inspecting.periods()[1]):
        return
    for folder in ("", *(f"{path}/" for path, file_hash in manifest.items() if file_hash == FOLDER)):
        with contextlib.suppress(OSError):
            for name in () if "/.git/" in f"/{folder}" else os.listdir(f"{workdir}/{folder}"):
                if folder + name not in manifest and name not in ("__pycache__", ".git"):
                    times = itertools.islice(_file_times(f"{workdir}/{folder}{name}"), _LOOKED_AT)
                    if any(start <= changed <= end for changed in times for start, end in setups):
                        yield folder + name


def _empty_folders_of_setup(workdir: str) -> list[str]:
    """Returns the folders that setup's `mkdir` names, and those above them. A job gets empty ones."""
    script = load(steps.folder(steps.last("setup")) / "script")
    words = (word.strip("\"'") for line in re.findall(r"\bmkdir\b([^;&|\n]*)", script) for word in line.split())
    paths = (Path(word) for word in words if os.path.isdir(f"{workdir}/{word}") and not re.match(r"/|.*\.\.", word))
    return sorted({str(folder) for path in paths for folder in (path, *path.parents)} - {"."})


def _file_times(path: str) -> Iterator[float]:
    found = os.lstat(path)
    if not stat.S_ISDIR(found.st_mode):
        yield found.st_ctime
    elif not os.path.ismount(path):
        yield from (os.lstat(f"{folder}/{name}").st_ctime for folder, _, names in os.walk(path) for name in names)


def retire(step: str) -> None:
    """Leaves in the folder only what the job wrote. It may be cut off at any point, and called again."""
    folder = folder_of(step)
    listed, ending = folder.with_suffix(".record"), folder.with_suffix(".ending")
    if not listed.exists():
        return
    if not ending.exists():
        folder.rename(ending)
    untouched: _Record = {}
    _move_own_files(str(ending), str(folder), "", json.loads(load(listed)), untouched)
    listed.unlink()
    if len(list(folder.parent.glob("*.spare-record"))) >= _MOST_SPARES:
        shutil.rmtree(ending, ignore_errors=True)
    else:
        ending.rename(folder.with_suffix(".spare"))
        publish(folder.with_suffix(".spare-record"), json.dumps(untouched))


def _move_own_files(top: str, kept_in: str, prefix: str, record: _Record, untouched: _Record) -> None:
    for item in list(os.scandir(f"{top}/{prefix}")):
        path = prefix + item.name
        if path in record and record[path][1:] == _stamp(item.stat(follow_symlinks=False)):
            untouched[path] = record[path]
            if record[path][0] == FOLDER:
                _move_own_files(top, kept_in, f"{path}/", record, untouched)
        elif item.name != "__pycache__" or not programs.as_user_or_root("rm", "-rf", item.path):
            os.makedirs(f"{kept_in}/{prefix}", exist_ok=True)
            _move(item.path, f"{kept_in}/{path}")


def _move(source: str, target: str) -> None:
    try:
        os.rename(source, target)
    except PermissionError:  # a container's root has made it
        programs.run("sudo", "-n", "mv", "-T", source, target).require(f"Cannot move {source}")
