"""Requires consent to replace files that have changed on a node, and reports what became of them."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator

from muster.engine.agent import copies
from muster.engine.agent.inspecting import Query
from muster.engine.files.file_tree import is_in_git
from muster.engine.nodes.inspection import SharedArgument, inspect
from muster.engine.nodes.node import Node
from muster.schemas.diagnostics import Diagnostic, MusterError, failure, listed, note

CONFLICT = "This would overwrite files that changed on a node"
_MAX_NAMED = 20

RanksByPaths = dict[tuple[str, ...], list[int]]


def is_conflict(problem: MusterError) -> bool:
    """Whether consent is all that is missing."""
    return {found.summary for found in problem.diagnostics if found.severity == "error"} == {CONFLICT}


class Overwrites:
    """One apply's consent, and its account of the nodes' files that it has replaced or kept."""

    def __init__(self, cluster: str, is_allowed: bool) -> None:
        self._cluster, self._is_allowed = cluster, is_allowed
        self.folder = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}.{time.time_ns() % 10**6:06}"
        self._replaced: RanksByPaths = defaultdict(list)
        self._kept: RanksByPaths = defaultdict(list)

    def require_consent(self, node: Node, paths: Collection[str]) -> None:
        if paths and not self._is_allowed:
            detail = f"Rank {node.rank} has its own version of {listed(_shown(node, paths), _MAX_NAMED)}."
            fix = (
                "To keep the node's, delete or ignore the local file, or fetch the node's with `muster cp`. "
                "To replace it and keep a copy, pass --allow-overwrite."
            )
            raise failure(CONFLICT, detail, fix)

    def check(self, node: Node, changed: Collection[str]) -> None:
        """Raises unless these files, which differ from what muster put there, may be replaced."""
        if changed and not self._is_allowed:
            seen = inspect(node, SharedArgument(Query(unhashed=list(changed))))
            found = {path: seen.files[path] for path in changed if path in seen.files}
            conflicts = [path for path, file in found.items() if seen.writer_of(file) in ("run", "other")]
            self.require_consent(node, conflicts)

    def move_aside(self, node: Node, changed: Collection[str]) -> None:
        """Checks the files, and moves them among the node's copies."""
        if changed:
            self.check(node, changed)
            node.call(copies.move_aside, self.folder, list(changed))
            self.record(node, replaced=changed)

    def record(self, node: Node, replaced: Collection[str] = (), kept: Collection[str] = ()) -> None:
        for paths, account in ((replaced, self._replaced), (kept, self._kept)):
            if shown := _shown(node, [path for path in paths if not is_in_git(path)]):
                account[shown].append(node.rank)

    def notes(self, lineage: str) -> Iterator[Diagnostic]:
        for paths, ranks in self._replaced.items():
            detail = f"{self._where(ranks)} had changed {listed(paths, _MAX_NAMED)}."
            folder = f"~/.muster/{lineage}/*/overwritten/{self.folder}"
            yield note("Changed files replaced", f"{detail} Copies are in {folder}.")
        for paths, ranks in self._kept.items():
            detail = f"{self._where(ranks)} keeps its own {listed(paths, _MAX_NAMED)}, which muster no longer sends."
            yield note("Changed files kept", detail)

    def _where(self, ranks: list[int]) -> str:
        return f"{self._cluster}, on rank {listed(sorted(ranks))},"


def _shown(node: Node, paths: Collection[str]) -> tuple[str, ...]:
    home = f"{node.facts.home}/"
    return tuple(sorted(f"~/{path.removeprefix(home)}" if path.startswith(home) else path for path in paths))
