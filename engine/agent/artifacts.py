"""A job's artifacts: uploading them, letting a client fetch them, and knowing which are not safe yet.

A step's folder gets `sent` and `fetched` once that has been done after its end. `results/` has a file for each
submitted job that lacks one of the two, and its step's `results` says where it ran and which subfolder it gets.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import shutil
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import bucket_uploads, container_record, containers, context, duties, folders, job_folders, signatures, steps
from .container_record import on_host
from .context import NODE, SHARED
from .files import load, locked, publish
from .messages import Refused, at_rest, message, remote

BEGINS, ENDS = 2, 3
"""The descriptors on which `read` frames each file: its version and offset, and then whether it kept that version."""

_SENDING, _COPIED_OUT = SHARED / "uploads.lock", NODE / "copied-out"
_CHUNK = 1 << 18


@message
@dataclass(frozen=True)
class Listing:
    """What one artifact holds, by path from `root`."""

    root: str
    versions: dict[str, str] = field(default_factory=dict)  # "SIZE TIME MODE"
    links: dict[str, str] = field(default_factory=dict)  # that stay inside it. The others are followed


def subfolder(rank: int, size: int, number: int | None = None) -> str:
    """Returns where below its destination a rank's artifact goes. Only a submitted job has a number."""
    parts = [f"job-{number}" if number else "", f"rank-{rank}" if size > 1 else ""]
    return "/".join(filter(None, parts))


def expect(step: str, workdir: str, below: str, has_artifacts: bool) -> None:
    """Notes a submitted job. With no `workdir` it has no folder of its own, and so no artifacts."""
    folder = steps.folder(step)
    folder.mkdir(mode=0o700, exist_ok=True)
    publish(folder / "results", json.dumps({"workdir": workdir, "subfolder": below}))
    if not (has_artifacts and workdir):
        (folder / "fetched").touch()
    if workdir and (has_artifacts or bucket_uploads.recorded()):
        _pending().mkdir(exist_ok=True)
        (_pending() / step).touch()


def _pending() -> Path:
    return context.node() / "results"


def _lacking(mark: str, counts_run: bool) -> list[str]:
    """Returns the jobs that have ended, and whose steps have no such mark."""
    jobs = [
        *filter(None, [steps.last("run") if counts_run else ""]),
        *sorted(path.name for path in _pending().glob("*")),
    ]
    unmarked = (step for step in jobs if not (steps.folder(step) / mark).exists())
    return [step for step in unmarked if steps.status(step).kind not in ("running", "absent")]


def unfetched(counts_run: bool) -> list[str]:
    return _lacking("fetched", counts_run)


def unsent() -> list[str]:
    return _lacking("sent", True) if bucket_uploads.recorded() else []


@remote
@at_rest
def mark_fetched(step: str) -> None:
    _mark(step, "fetched")


def _mark(step: str, mark: str) -> None:
    folder = steps.folder(step)
    if steps.status(step).kind not in ("running", "absent"):
        (folder / mark).touch()
        if (folder / "fetched").exists() and ((folder / "sent").exists() or not bucket_uploads.recorded()):
            (_pending() / step).unlink(missing_ok=True)


def start_sending() -> None:
    def send_quietly() -> None:
        with contextlib.suppress(Refused, OSError):  # the timer and the next client try again
            send_pending()

    if bucket_uploads.recorded():
        duties.start(f"uploads {os.urandom(4).hex()}", send_quietly)


def is_sending() -> bool:
    with contextlib.suppress(FileNotFoundError), _SENDING.open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as problem:
            return isinstance(problem, BlockingIOError)
    return False


@remote
@at_rest
def send_pending() -> None:
    """Uploads the artifacts of the jobs that have ended. Also a command, which a job's supervisor runs last."""
    with locked(_SENDING):
        for step in unsent():
            _send(step)


@remote
@at_rest
def send(step: str) -> None:
    """Uploads what a job has so far."""
    with locked(_SENDING):
        _send(step)


def _send(step: str) -> None:
    has_ended = steps.status(step).kind != "running"
    for upload in bucket_uploads.recorded():
        if (source := _find(step, upload.path)) and os.path.exists(source):
            _list(source)  # which makes it readable
            bucket_uploads.send(upload, source, _subfolder_of(step))
    if has_ended:
        _mark(step, "sent")


def _subfolder_of(step: str) -> str:
    if noted := load(steps.folder(step) / "results"):
        return str(json.loads(noted)["subfolder"])
    if context.SHARES_HOME:  # where all ranks have the same files
        return ""
    variables = load(NODE / "env")
    rank, size = (re.findall(rf"export MUSTER_{name}=(\d+)", variables)[0] for name in ("NODE_RANK", "NUM_NODES"))
    return subfolder(int(rank), int(size))


def _find(step: str, path: str) -> str | None:
    """Returns where the host has a path of the spec's. A submitted job owns only those that lie in the workdir."""
    if noted := load(steps.folder(step) / "results"):
        workdir = json.loads(noted)["workdir"]
        if steps.status(step).kind != "running":
            job_folders.retire(step)  # which moves its files, and must not have been cut off
        is_own = workdir and f"{path}/".startswith(f"{workdir}/")
        return f"{job_folders.folder_of(step)}{path[len(workdir) :]}" if is_own else None
    container = container_record.read()
    if not container or any(f"{path}/".startswith(f"{target}/") for target in container.bound):
        return on_host(path)
    return _copy_out(container, path)


def _copy_out(container: container_record.Container, path: str) -> str | None:
    """Copies to the host what only the container's own disk has."""
    folder = _COPIED_OUT / signatures.digest_of(os.fsencode(path))
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    copy, place = folder / os.path.basename(path), container.place_of(path)
    copied = container.engine.run("cp", f"{container.id}:{place}", str(copy), is_slow=True)
    if not copied.ok and re.search(r"(?i)no such file|could not (be )?f(ou|i)nd", copied.complaint):
        return None
    copied.require(f"Cannot copy {path} out of the container")
    return str(copy)


@remote
@at_rest
@context.work
def listing(step: str, path: str) -> Listing | None:
    """Lists a job's artifact, or returns None if it has made none."""
    source = _find(step, path)
    return _list(source) if source and os.path.exists(source) else None


def _list(source: str) -> Listing:
    if not os.path.isdir(source):
        found = Listing(os.path.dirname(source))
        found.versions[os.path.basename(source)] = _version(os.stat(_readable(source)))
        return found
    found = Listing(source)
    _walk(found, "", {os.path.realpath(source)})
    return found


def _walk(found: Listing, prefix: str, above: set[str]) -> None:
    for item in list(os.scandir(_readable(f"{found.root}/{prefix}".rstrip("/")))):
        path = prefix + item.name
        with contextlib.suppress(FileNotFoundError):  # the job has just removed it, or the link leads nowhere
            if item.is_symlink() and _stays_inside(prefix, target := os.readlink(item.path)):
                found.links[path] = target
            elif item.is_file():
                found.versions[path] = _version(os.stat(_readable(item.path)))
            elif item.is_dir() and not any(f"{each}/".startswith(_real(item.path)) for each in above):
                _walk(found, f"{path}/", {*above, os.path.realpath(item.path)})


def _real(folder: str) -> str:
    return os.path.realpath(folder).rstrip("/") + "/"


def _stays_inside(prefix: str, target: str) -> bool:
    return os.path.normpath(os.path.join(prefix, target)).split("/")[0] not in ("", "..")


def _readable(path: str) -> str:
    """Takes over what a container's root, or sudo, has kept to itself."""
    if not os.access(path, os.R_OK) and os.stat(path).st_uid != os.getuid() and not containers.reclaim([path]):
        folders.take_with_sudo([path])
    return path


def _version(status: os.stat_result) -> str:
    return f"{status.st_size} {status.st_mtime_ns} {stat.S_IMODE(status.st_mode) & 0o777}"


@remote
@at_rest
@context.work
def digests(root: str, paths: list[str]) -> list[str | None]:
    real = (os.path.realpath(f"{root}/{path}") for path in paths)
    return [signatures.digest_at(path, os.stat(path)) if os.path.exists(path) else None for path in real]


@remote
@at_rest
@context.work
def read(root: str, paths: list[str], begun: list[Any]) -> None:
    """Sends the files in turn. `begun` is the first one's version and offset, if an earlier call broke off."""
    for path in paths:
        try:
            file = Path(root, path).open("rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            context.send(b"gone", ENDS)
            continue
        with file:
            status = os.fstat(file.fileno())
            at = begun[1] if path == paths[0] and begun[:1] == [_version(status)] else 0
            context.send(f"{_version(status)} {at}".encode(), BEGINS)
            while at < status.st_size and (chunk := os.pread(file.fileno(), min(_CHUNK, status.st_size - at), at)):
                context.send(chunk)
                at += len(chunk)
            context.send(b"whole" if _version(os.fstat(file.fileno())) == _version(status) else b"changed", ENDS)
