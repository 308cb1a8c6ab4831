"""A cluster's earlier documents, and the manifests that they name."""

import contextlib

from muster.engine.state.store import Store, history_item, key_of
from muster.schemas.diagnostics import MusterError

HISTORY_LENGTH = 100


class History:
    """Adds to one cluster's history. The caller holds its lock."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._numbers: list[int] | None = None

    def add(self, content: bytes) -> None:
        if self._numbers is None:
            self._numbers = self._store.history(self._name)
        numbers, blobs = self._numbers, self._store.blobs
        numbers.append(max(numbers, default=0) + 1)
        blobs.write(self._key(history_item(numbers[-1])), content)
        while len(numbers) > HISTORY_LENGTH:
            blobs.write(self._key(history_item(numbers.pop(0))), None)
        if numbers[-1] % HISTORY_LENGTH == 0:  # seldom, since it reads every entry
            self._delete_unused_manifests(numbers)

    def _delete_unused_manifests(self, numbers: list[int]) -> None:
        blobs = self._store.blobs
        with contextlib.suppress(MusterError):  # the next time will do
            entries = blobs.map(lambda number: blobs.read(self._key(history_item(number))) or b"", numbers)
            for file in blobs.children(self._key("manifests")):
                if not any(file.removesuffix(".json").encode() in entry for entry in entries):
                    blobs.write(self._key(f"manifests/{file}"), None)

    def _key(self, item: str) -> str:
        return key_of(self._name, item)
