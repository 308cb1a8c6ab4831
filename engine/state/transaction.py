"""Writing one cluster's state, under its lock."""

import contextlib
from collections.abc import Callable
from types import TracebackType

from msgspec.structs import replace

from muster.engine.state import documents, scrubbing, tracking
from muster.engine.state.blobs import BELONGINGS, Conflict
from muster.engine.state.lock import Superseded, now, who
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store, history_item, key_of
from muster.schemas.diagnostics import MusterError, error

HISTORY_LENGTH = 100


class Transaction:
    """One cluster's state while its lock is held. Nothing else writes state.

    With `repairing`, the document is not decoded: `document` holds its bytes, and `current` starts as None.
    """

    def __init__(
        self, store: Store, name: str, operation: str, lock_timeout: float = 0.0, *, repairing: bool = False
    ) -> None:
        self.store, self.name = store, name
        self.current: ClusterState | None = None
        self._forgotten: ClusterState | None = None
        self._is_tracked = not store.bucket or operation == "apply"  # a bucket holds colleagues' clusters too
        self._history: list[int] | None = None
        self._in_doubt: list[bytes | None] = []  # writes that failed or were interrupted, and may have landed anyway
        store.passphrase.check(store.blobs)
        self._lock = store.lock(name)
        self._lock.acquire(operation, lock_timeout)
        try:
            self.document = store.blobs.read(key_of(name, "state.json"))
            stored = None if repairing else store.decode(name, self.document)
            if stored and tracking.catch_up(store, stored, lock_timeout):
                self.document = store.blobs.read(key_of(name, "state.json"))
                stored = store.decode(name, self.document)
            self.current = stored
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Transaction":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, value: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def close(self) -> None:
        """Frees the lock. Any thread may call it, and later writes fail."""
        try:
            self._track()  # Pulumi may have written its checkpoint since the last save
        finally:
            self._is_tracked = False
            self._lock.release()
        if forgotten := self._forgotten:  # only now, since this store may be the safe copy itself
            self._forgotten = None
            tracking.untrack(forgotten)

    def on_lost(self, callback: Callable[[], object]) -> None:
        """Called by another thread if the lock is taken away, or cannot be renewed and will soon expire.

        If that has happened already, it is called at once.
        """
        self._lock.on_lost(callback)

    def confirm(self) -> None:
        """Raises if the lock is lost. Every write here does so first."""
        self._lock.confirm()

    @property
    def state(self) -> ClusterState:
        assert self.current, "the cluster has no state yet"
        return self.current

    def save(self, state: ClusterState) -> None:
        """Replaces the document atomically, or raises with nothing written if another writer came between."""
        state = state.pruned()
        if state == self.current and not scrubbing.is_owed(state, self.document):
            return
        self.supersede(self.current, state)

    def supersede(self, previous: ClusterState | None, state: ClusterState) -> None:
        """Writes `state` as the document that comes after `previous`, even if they are alike."""
        serial = previous.serial + 1 if previous else 1
        moment = now()
        spent = previous.spent_by(moment) if previous else state.spent
        state = replace(state, serial=serial, updated_at=moment, updated_by=who(), spent=spent)
        state = scrubbing.before_write(self.store, state, self.put)
        content = documents.encode(state)
        try:
            self.swap_document(content)
        except Superseded:
            raise
        except MusterError as problem:
            from muster.engine.state.rescue import rescue

            raise MusterError(*problem.diagnostics, rescue(state, content)) from None
        self.current = state
        self._track()
        self._add_to_history(content)

    def update(self, **fields: object) -> None:
        self.save(replace(self.state, **fields))

    def put(self, item: str, content: bytes | None) -> None:
        self.confirm()
        self.store.blobs.write(key_of(self.name, item), content)

    def clear(self, folder: str) -> None:
        self.confirm()
        self.store.blobs.clear(key_of(self.name, folder))

    def forget(self, *, purged: bool = False) -> None:
        """Removes all but the history. The document goes first: the rest is useless without it."""
        scrubbing.scrub(self.store, self.name, self.put)
        self.swap_document(None)
        self._forgotten = None if purged else self.current
        self.current = None
        self.clear_leftovers()

    def clear_leftovers(self) -> None:
        self.put("keys.json", None)
        for folder in BELONGINGS:
            self.clear(folder)

    def swap_document(self, content: bytes | None) -> None:
        self.confirm()
        earlier, self._in_doubt = self._in_doubt, [*self._in_doubt, content]
        for expected in (self.document, *earlier):
            with contextlib.suppress(Conflict):
                self.store.blobs.swap(key_of(self.name, "state.json"), expected, content)
                self.document, self._in_doubt = content, []
                return
        self._in_doubt = earlier
        detail = f"Something else wrote the state of {self.name} while this process held its lock."
        raise Superseded(error("State changed underneath", detail, "Run the command again."))

    def _track(self) -> None:
        if self._is_tracked and (state := self.current):
            tracking.track(self.store, state)

    def _add_to_history(self, content: bytes) -> None:
        if self._history is None:
            self._history = self.store.history(self.name)
        self._history.append(max(self._history, default=0) + 1)
        self.store.blobs.write(key_of(self.name, history_item(self._history[-1])), content)
        while len(self._history) > HISTORY_LENGTH:
            self.store.blobs.write(key_of(self.name, history_item(self._history.pop(0))), None)
