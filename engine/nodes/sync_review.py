"""Decides, for one node, what a sync may do to each file that lies in its way."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from muster.engine.agent.inspecting import Inspection, NodeFile
from muster.engine.agent.sync_record import HALF_SENT
from muster.engine.files.file_tree import FOLDER, is_in_git
from muster.engine.nodes.sync_records import Difference, digest_in, kind_of

_KINDS = {"f": "file", "l": "link", "d": FOLDER}
_WRITTEN_BY_MUSTER = ("/.ssh/config", "/.ssh/authorized_keys")
_CACHES = ("/__pycache__/", "/.pytest_cache/", "/.mypy_cache/", "/.ruff_cache/")


@dataclass
class Review:
    """What a sync may do on one node. A path that is in none of these sets is absent, or as muster sent it.

    An adopted file is one that the node already had with the right content, as when a job's output was copied into
    the project. It stays the node's own: no sync removes it.
    """

    difference: Difference
    seen: Inspection
    adopted: set[str] = field(default_factory=set)  # once this sync is done
    matching: set[str] = field(default_factory=set)  # adopted now, and so not sent
    kept: set[str] = field(default_factory=set)  # obsolete, but not as muster sent them
    copied: set[str] = field(default_factory=set)  # replaced, after a copy is made
    moved: set[str] = field(default_factory=set)  # the same, for what must first be out of the way
    conflicts: set[str] = field(default_factory=set)  # those of the last two that need consent
    blocked: set[str] = field(default_factory=set)  # a folder in a file's place, or a link in a folder's
    ignored: set[str] = field(default_factory=set)

    @property
    def unguarded(self) -> frozenset[str]:
        """The paths that may change between the review and the sync with nothing lost."""
        return frozenset().union(self.matching, self.kept, self.copied, self.moved, self.ignored)


def review(difference: Difference, seen: Inspection, matched: Collection[str], from_git: Collection[str]) -> Review:
    """Sorts the paths. `matched` had the right content earlier in this apply; `from_git` are as checked out."""
    result, new = Review(difference, seen), difference.new
    result.adopted = {path for path in seen.adopted if path in new and path not in difference.sent}
    paths = [path for path in seen.files if path in difference.reviewed]
    adopted = set(seen.adopted)
    # What shows below a link lies somewhere else. The link either goes first, or blocks the sync.
    links = tuple(f"{path}/" for path in paths if seen.files[path].kind == "l" and new.get(path) == FOLDER)
    if links:
        result.ignored.update(path for path in difference.at_risk if path.startswith(links))
    for path in paths:
        file = seen.files[path]
        if path.startswith(links):
            continue
        if file.kind == "d":
            result.ignored.add(path)
            if new.get(path, FOLDER) != FOLDER and difference.old.get(path) != FOLDER and not file.is_empty_folder:
                result.blocked.add(path)
        elif path in matched:  # a job that saved once more as it was stopped keeps the newer file
            result.matching.add(path)
        elif path in from_git and path in new and path not in difference.old:
            result.moved.add(path)
        elif path in adopted or not _is_as_sent(result, path, file):
            _decide(result, path, file)
    result.adopted |= result.matching
    result.blocked.update(folder for folder in difference.emptied if _holds_other_files(result, folder))
    return result


def _holds_other_files(result: Review, folder: str) -> bool:
    if folder not in result.seen.files or result.seen.files[folder].kind != "d":
        return False
    inside = (path for path in result.seen.files if path.startswith(f"{folder}/"))
    return any(path in result.kept or path not in result.difference.old for path in inside)


def _is_as_sent(result: Review, path: str, file: NodeFile) -> bool:
    seen, old = result.seen, result.difference.old.get(path, "")
    if old == HALF_SENT:  # the sync that was cut off had reviewed whatever was there before
        if seen.last_unpacked < math.inf:
            return file.changed <= seen.last_unpacked or file.modified == seen.last_unpacked
        return _has_new_content(result, path, file) and seen.writer_of(file) != "run"
    return file.digest == digest_in(old) or file.digest in seen.claimed.get(path, ())


def _has_new_content(result: Review, path: str, file: NodeFile) -> bool:
    wanted = result.difference.new.get(path, "")
    return _KINDS.get(file.kind) == kind_of(wanted) and file.digest == digest_in(wanted)


def _decide(result: Review, path: str, file: NodeFile) -> None:
    wanted = result.difference.new.get(path)
    if is_in_git(path):  # git itself rewrites these, and a stale reference would misname the commit
        if wanted and (path.endswith("/index") or _has_new_content(result, path, file)):
            result.ignored.add(path)
        else:
            result.moved.add(path)
    elif not wanted:
        result.kept.add(path)
    elif kind_of(wanted) == "file" and any(cache in path for cache in _CACHES):  # which every run makes anew
        result.ignored.add(path)
    elif _has_new_content(result, path, file):
        if file.is_program == wanted.startswith("program"):
            result.matching.add(path)
        else:  # it is sent for the sake of its mode
            result.adopted.add(path)
    elif wanted == FOLDER and file.kind == "l":
        result.blocked.add(path)
    else:
        is_replaced_in_place = kind_of(wanted) == "file" or file.kind == "l"
        (result.copied if is_replaced_in_place else result.moved).add(path)
        if _needs_consent(result, path, file):
            result.conflicts.add(path)


def _needs_consent(result: Review, path: str, file: NodeFile) -> bool:
    difference, writer = result.difference, result.seen.writer_of(file)
    old = difference.old.get(path, "")
    if writer in ("setup", "image") or path.endswith(_WRITTEN_BY_MUSTER):
        return False
    if writer == "run":
        return True
    was_in_the_project = file.digest == digest_in(old)
    may_be_cut_short = old == HALF_SENT and result.seen.last_unpacked == math.inf
    return not (was_in_the_project or may_be_cut_short or path in difference.repaired)
