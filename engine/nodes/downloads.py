"""Copies what differs of one artifact from one node."""

import hashlib
import os
from collections import deque
from pathlib import PurePosixPath
from typing import IO

from muster.engine.agent import artifacts
from muster.engine.agent.artifacts import Listing
from muster.engine.files.fetched import Destination
from muster.engine.files.file_tree import DIGEST_LENGTH, FETCHED_MARKER
from muster.engine.nodes.node import Node

_TRIES = 3


class Download:
    """`run` leaves in `changing` the files that were written to each time they were read, and so were not taken."""

    def __init__(self, node: Node, listing: Listing, destination: Destination) -> None:
        self._node, self._listing, self._destination = node, listing, destination
        self.files = self.size = 0
        self.changing: list[str] = []
        self._left: deque[str] = deque()
        self._draft: IO[bytes] | None = None
        self._version, self._digest = "", hashlib.sha256()

    def run(self) -> None:
        node, destination = self._node, self._destination
        self.changing = self._differing()
        try:
            for _ in range(_TRIES):
                self._left, self.changing = deque(self.changing), []
                node.persist(self._read_rest, lambda: self.size)
        finally:
            if self._draft:
                self._draft.close()
        for path, target in self._listing.links.items():
            destination.put_link(path, target)

    def _differing(self) -> list[str]:
        versions, destination = self._listing.versions, self._destination
        wanted = (path for path in sorted(versions) if not PurePosixPath(path).name.startswith(FETCHED_MARKER))
        new = [path for path in wanted if not destination.has(path, self._on_node(versions[path]))]
        alike = [path for path in new if destination.size_at(path) == int(versions[path].split()[0])]
        digests = self._node.call(artifacts.digests, self._listing.root, alike) if alike else []
        pairs = zip(alike, digests, strict=True)
        same = {path for path, digest in pairs if destination.adopt(path, self._on_node(versions[path]), digest)}
        return [path for path in new if path not in same]

    def _on_node(self, version: str) -> str:
        return f"{self._node.folder} {version}"

    def _read_rest(self) -> None:
        if self._left:
            begun = [self._version, self._draft.tell()] if self._draft else []
            self._node.stream(self._on_output, artifacts.read, self._listing.root, list(self._left), begun)

    def _on_output(self, descriptor: int, data: bytes) -> None:
        if descriptor == artifacts.BEGINS:
            self._begin(*data.decode().rsplit(" ", 1))
        elif descriptor == artifacts.ENDS:
            self._end(self._left.popleft(), data)
        elif self._draft:
            self.size += self._draft.write(data)
            self._digest.update(data)

    def _begin(self, version: str, offset: str) -> None:
        if offset == "0":
            if self._draft:
                self._draft.close()
            self._version, self._digest, self._draft = version, hashlib.sha256(), self._destination.draft.open("wb")

    def _end(self, path: str, outcome: bytes) -> None:
        draft, self._draft = self._draft, None
        if draft:
            draft.close()
        if outcome == b"changed":
            self.changing.append(path)
        elif outcome == b"whole":
            _, modified, mode = map(int, self._version.split())
            self._destination.draft.chmod(mode & 0o777 | 0o600)
            os.utime(self._destination.draft, ns=(modified, modified))
            self._destination.put_file(path, self._on_node(self._version), self._digest.hexdigest()[:DIGEST_LENGTH])
            self.files += 1
