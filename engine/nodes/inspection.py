"""What lies on a node at the paths that muster is about to write, and who last wrote it."""

import hashlib
import itertools
import math
import os
import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from muster.engine.files.file_tree import DIGEST_LENGTH, digest_of
from muster.engine.nodes.node import Node
from muster.schemas.diagnostics import failure

Writer = Literal["run", "setup", "image", "other"]
Period = tuple[float, float]

_LARGEST_ARGUMENT = 1 << 16
_ESCAPES = {b"n": b"\n", b"r": b"\r", b"\\": b"\\"}


@dataclass
class NodeFile:
    kind: str  # find's letter: f, d, l and so on
    is_program: bool
    size: int
    modified: float
    changed: float  # its ctime
    stamp: bytes  # as the node printed it
    digest: str | None  # None if it is neither a link nor a readable file


@dataclass
class Inspection:
    files: dict[str, NodeFile]
    adopted: frozenset[str]
    claimed: dict[str, set[str]]  # on a static host, the digests that any cluster has sent to a path
    first_login: float
    last_unpacked: float  # when an unfinished sync last wrote; infinite if it was not seen to stop
    runs: list[Period]
    setups: list[Period]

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

    def stamps_of(self, paths: Iterable[str]) -> str:
        """Returns the digest that the node computes for these paths, as long as none of them changes."""
        return hashlib.sha256(b"".join(self.files[path].stamp for path in paths if path in self.files)).hexdigest()


def shell_arrays(**arrays: Iterable[str]) -> str:
    return "".join(f"{name}=({shlex.join(items)})\n" for name, items in arrays.items())


def inspect(node: Node, request: str) -> Inspection:
    """Inspects files in one call. The request is `shell_arrays` of `paths` to hash, `folders` and `roots`."""
    if len(request) <= _LARGEST_ARGUMENT:
        answer = node.call_bash("sync_inspect", request)
    else:
        answer = node.call_bash("sync_inspect", stdin=[os.fsencode(request)])
    items = iter(answer.split(b"\0"))
    stamps, (sums,), adopted, claims = (list(itertools.takewhile(bool, items)) for _ in range(4))
    files = dict(_files(stamps))
    for digest, path in _sums(sums[1:]):
        if path in files:
            files[path].digest = digest
    claimed: dict[str, set[str]] = defaultdict(set)
    for claim in claims:
        file_hash, _, path = os.fsdecode(claim).partition(" ")
        claimed[path].add(digest_in(file_hash))
    own_folder = f"{node.facts.home}/{node.folder}"
    if not (lineage_folder := files.get(posixpath.dirname(own_folder))):
        detail = f"Rank {node.rank} gave no answer about its files, so none is replaced."
        raise failure("Cannot inspect a node's files", detail, "Install GNU findutils there.")
    # That folder is made at the first login, and a cloud's machine never has a second node to put in it.
    first_login = -math.inf if node.capabilities.is_shared else lineage_folder.modified
    last_unpacked = _last_unpacked(files, own_folder)
    runs, setups = _periods(files, own_folder)
    return Inspection(files, frozenset(map(os.fsdecode, adopted)), claimed, first_login, last_unpacked, runs, setups)


def digest_in(file_hash: str) -> str:
    return file_hash.partition(":")[2]


def _files(stamps: list[bytes]) -> Iterator[tuple[str, NodeFile]]:
    for line, target in zip(stamps[::2], stamps[1::2], strict=True):
        kind, mode, size, modified, changed, path = os.fsdecode(line).split(" ", 5)
        digest = digest_of(target[1:]) if kind == "l" else None
        is_program, stamp = kind == "f" and bool(int(mode, 8) & 0o100), b"%s\0%s\0" % (line, target)
        yield path, NodeFile(kind, is_program, int(size), float(modified), float(changed), stamp, digest)


def _sums(listing: bytes) -> Iterator[tuple[str, str]]:
    """Reads what sha256sum prints. A line that starts with a backslash has an escaped name."""
    for line in filter(None, listing.split(b"\n")):
        if line.startswith(b"\\"):
            line = re.sub(rb"\\([nr\\])", lambda escape: _ESCAPES[escape[1]], line[1:])
        digest, _, path = os.fsdecode(line).partition("  ")
        yield digest[:DIGEST_LENGTH], path


def _last_unpacked(files: dict[str, NodeFile], own_folder: str) -> float:
    names = ("synced.pending", "extracting", "extracted")
    pending, began, failed = (files.get(f"{own_folder}/{name}") for name in names)
    if began and began.size and not (failed and failed.modified >= began.modified):
        return math.inf
    return max((marker.modified for marker in (pending, began, failed) if marker), default=0.0)


def _periods(files: dict[str, NodeFile], own_folder: str) -> tuple[list[Period], list[Period]]:
    """Returns when runs ran, and when other steps did. A step with no exit lasts until the next one's launch."""
    launches = sorted(
        (file.modified, posixpath.dirname(path))
        for path, file in files.items()
        if path.startswith(f"{own_folder}/steps/") and path.endswith("/agent.sh")
    )
    runs: list[Period] = []
    setups: list[Period] = []
    for (start, step), (next_start, _) in itertools.pairwise([*launches, (math.inf, "")]):
        ending = files.get(f"{step}/exit")
        periods = runs if posixpath.basename(step).startswith("run-") else setups
        periods.append((start, ending.modified if ending else next_start))
    return runs, setups
