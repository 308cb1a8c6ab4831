"""Looks at files before muster replaces or removes them, and tells who last wrote each."""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import stat
from dataclasses import dataclass, field, replace
from typing import Iterable, Iterator, Literal

from . import as_root, context, pieces, signatures, staging, sync_record
from .context import HOME, NODE
from .files import load_list, present
from .messages import message, remote

Writer = Literal["run", "setup", "image", "other"]

_KINDS = {stat.S_IFREG: "f", stat.S_IFDIR: "d", stat.S_IFLNK: "l"}


@message
@dataclass(frozen=True)
class Query:
    """What to look at. A path may start with `~`."""

    roots: list[str] = field(default_factory=list)  # if one is not this user's to write, sudo does the looking
    expected: dict[str, str] = field(default_factory=dict)  # paths to hash, with any digest that is no news
    folders: list[str] = field(default_factory=list)  # of which only those that are something else are news
    emptied: list[str] = field(default_factory=list)  # folders to list, to any depth
    unhashed: list[str] = field(default_factory=list)


@message
@dataclass(frozen=True)
class NodeFile:
    kind: str  # f, d, l or ?
    is_program: bool
    is_empty_folder: bool
    modified: float
    changed: float  # its ctime
    stamp: int  # its share of the inspection's
    digest: str | None  # None unless it is a link or a readable file, and was to be hashed


@message
@dataclass(frozen=True)
class Inspection:
    """The answer to a query. It leaves out what is absent or as expected, so its size does not grow with the sync."""

    files: dict[str, NodeFile]
    stamp: int  # of all the paths that were to be hashed
    adopted: list[str]
    claimed: dict[str, list[str]]  # on a static host, the digests that any cluster has sent to a path
    first_login: float
    last_unpacked: float
    runs: list[list[float]]  # the start and the end of each
    setups: list[list[float]]

    def writer_of(self, file: NodeFile) -> Writer:
        """Returns who last wrote the file, by its times. Whatever changed while a job ran is taken for the job's."""
        if file.changed <= self.first_login:
            return "image"
        # Unpacking or downloading a file may give it a time from before the machine.
        written = file.changed if file.modified < self.first_login else file.modified
        if any(start <= written <= end for start, end in self.runs):
            return "run"
        if any(start <= written <= end for start, end in self.setups):
            return "setup"
        return "other"

    def stamp_without(self, paths: Iterable[str]) -> int:
        """Returns what `stamp_of` gives for the other hashed paths, as long as none of them changes."""
        stamp = self.stamp
        for path in self.files.keys() & paths:
            stamp ^= self.files[path].stamp
        return stamp


@remote
def inspect(asked: Query | pieces.Range) -> Inspection:
    query: Query = pieces.read_value(asked) if isinstance(asked, pieces.Range) else asked
    lists = (query.roots, query.folders, query.emptied, query.unhashed)
    roots, folders, emptied, unhashed = (list(_absolute(paths)) for paths in lists)
    query = Query(roots, dict(zip(_absolute(query.expected), query.expected.values())), folders, emptied, unhashed)
    if any(os.path.isdir(root) and not os.access(root, os.W_OK) for root in roots) and as_root.is_possible():
        return as_root.call(contextlib.nullcontext, look, query)
    return look(query)


@remote
def look(query: Query) -> Inspection:
    """Answers a query whose paths are absolute."""
    files = {path: _described(status) for path, status in present(query.folders) if not stat.S_ISDIR(status.st_mode)}
    adopted = sync_record.adopted()
    # What lies below a link, or in a folder that is to go, is judged together with that.
    lists_all = bool(query.emptied) or any(file.kind == "l" for file in files.values())
    inner = [path for folder in query.emptied for path in _inside(folder)]
    files.update((path, _described(status)) for path, status in present([*query.unhashed, *inner]))
    total, always_listed = 0, set(adopted)
    for path, status in present(query.expected):
        context.require_caller()
        stamp, digest = _stamp(path, status), signatures.digest_at(path, status)
        total ^= stamp
        if lists_all or digest != query.expected[path] or path in always_listed or path in files:
            is_empty = stat.S_ISDIR(status.st_mode) and _is_empty(path)
            files[path] = replace(_described(status), stamp=stamp, digest=digest, is_empty_folder=is_empty)
    first_login = context.first_login().st_mtime
    return Inspection(files, total, adopted, _claims(files), first_login, sync_record.last_unpacked(), *periods())


@remote
def stamp_of(paths: list[str]) -> int:
    """Returns a number that changes whenever one of the paths does."""
    total = 0
    for path, status in present(paths):
        total ^= _stamp(path, status)
    return total


@remote
def edited(manifest: pieces.Range) -> dict[str, str]:
    """Returns each synced path that differs from the manifest, as "edited" or "gone", unless a step did that."""
    hashes: dict[str, str] = pieces.read_value(manifest)
    paths = dict(zip(_absolute(hashes), hashes))
    found = signatures.sign(list(paths))
    differing = [at for at, path in paths.items() if found.get(at) != hashes[path]]
    if differing and (sent := sync_record.read()):  # a file that is withheld may still be in the manifest
        differing = [at for at in differing if sent.get(at) == hashes[paths[at]]]
    successes = list(_periods_of_success())
    unexplained = (at for at in differing if not any(start < _last_change(at) <= end for start, end in successes))
    return {paths[at]: "edited" if at in found else "gone" for at in unexplained}


def _absolute(paths: Iterable[str]) -> Iterator[str]:
    home = context.environment()["HOME"]
    return (home + path[1:] if path.startswith("~") else path for path in paths)


def _stamp(path: str, status: os.stat_result) -> int:
    text = f"{status.st_mode} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {path}"
    return int.from_bytes(hashlib.sha256(os.fsencode(text)).digest()[:16], "big")


def _described(status: os.stat_result) -> NodeFile:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "?")
    is_program = kind == "f" and bool(status.st_mode & stat.S_IXUSR)
    return NodeFile(kind, is_program, False, status.st_mtime, status.st_ctime, 0, None)


def _inside(folder: str) -> Iterator[str]:
    if not os.path.islink(folder):
        for parent, folders, files in os.walk(folder):
            yield from (f"{parent}/{name}" for name in (*folders, *files) if not staging.is_staged(name))


def _is_empty(folder: str) -> bool:
    try:
        with os.scandir(folder) as listing:
            return next(listing, None) is None
    except OSError:
        return False


def _claims(files: dict[str, NodeFile]) -> dict[str, list[str]]:
    claimed: dict[str, list[str]] = {}
    if files and (NODE / "placed").exists():
        for listing in HOME.glob(".muster/*/*/placed"):
            for file_hash, _, path in (entry.partition(" ") for entry in load_list(listing)):
                if path in files:
                    claimed.setdefault(path, []).append(file_hash.partition(":")[2])
    return claimed


def _launches() -> list[tuple[float, str]]:
    """Returns when each step was launched, and its folder, the earliest first. Submitted jobs work elsewhere."""
    everywhere = NODE.parent.glob("*/steps/*") if context.SHARES_HOME else NODE.glob("steps/*")
    markers = (f"{step}/agent.sh" for step in everywhere if not step.name.startswith("job-"))
    return sorted((status.st_mtime, os.path.dirname(path)) for path, status in present(markers))


def periods() -> tuple[list[list[float]], list[list[float]]]:
    """Returns when runs ran, and when other steps did. A step with no exit lasts until the next one's launch."""
    launches = _launches()
    runs: list[list[float]] = []
    setups: list[list[float]] = []
    for (start, step), (next_start, _) in zip(launches, [*launches[1:], (math.inf, "")]):
        end = next((status.st_mtime for _, status in present([f"{step}/exit"])), next_start)
        (runs if os.path.basename(step).startswith("run-") else setups).append([start, end])
    return runs, setups


def _periods_of_success() -> Iterator[tuple[float, float]]:
    for start, step in _launches():
        with contextlib.suppress(OSError), open(f"{step}/exit", "rb") as ending:
            if ending.read(2) == b"0 ":
                yield start, os.fstat(ending.fileno()).st_mtime


def _last_change(path: str) -> float:
    while not os.path.exists(path):  # a removal shows in its folder's time
        path = os.path.dirname(path)
    return os.lstat(path).st_ctime
