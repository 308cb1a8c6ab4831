"""Blobs in a bucket, with compare-and-swap built on conditional writes."""

import contextlib
import functools
import hashlib
import re
import uuid
from collections.abc import Callable, Iterable
from typing import NamedTuple

from muster.engine.state.blobs import STORE_MARKER, Conflict, R, T, together
from muster.engine.state.request_threads import map_in_threads
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks import registry
from muster.stacks.retry import Retry, exponential
from muster.stacks.state_bucket import ABSENT, StateBucket, StoreUnavailable, VersionMismatch

TRIES = 7
FIRST_PAUSE = 0.1
LOCK_TIMEOUT = 60
"""Seconds after which no new try starts, since a stalled one is slow to fail."""
_ADDRESS = re.compile(r"(\w+)://([a-z0-9][a-z0-9._-]+[a-z0-9])((?:/(?!\.\.?(?:/|$))[\w.=@+-]+)*)/?", re.ASCII)


class _Seen(NamedTuple):
    digest: bytes | None
    version: str


_NOTHING = _Seen(None, ABSENT)


class BucketBlobs:
    """A store in S3 or Cloud Storage. Nothing is returned or written until the store's marker has been found."""

    def __init__(self, address: str) -> None:
        if not (parts := _ADDRESS.fullmatch(address)):
            scheme = address.partition(":")[0].lower()
            fix = f"Write {scheme}://BUCKET or {scheme}://BUCKET/PREFIX, with letters, digits and . _ - in each part."
            raise failure("Invalid store address", "It is not a bucket with a prefix.", fix)  # it may hold a password
        self._scheme, self._name = parts[1], parts[2]
        self._prefix = f"{parts[3]}/".lstrip("/")
        self.bucket: str | None = f"{self._scheme}://{self._name}"
        self._seen: dict[str, _Seen] = {}
        self._marker: bytes | None = None
        self._assumes_marker = False
        self._contents_ahead: dict[str, bytes | None] = {}
        self._children_ahead: dict[str, list[str]] = {}

    @property
    def _retry(self) -> Retry[StoreUnavailable]:
        """The retry policy. Its waits outgrow the second that Cloud Storage wants between writes of an object."""
        waits = exponential(FIRST_PAUSE, 4, jitter=3 * FIRST_PAUSE)
        return Retry(StoreUnavailable, waits, tries=TRIES, timeout=LOCK_TIMEOUT)

    @functools.cached_property
    def _service(self) -> StateBucket:
        return registry.open_state_bucket(self._scheme, self._name)

    def marker(self) -> bytes:
        self._marker = self._marker or self._get(STORE_MARKER)
        if not self._marker:
            self._keys("", deep=False)  # raises if it is the bucket that is missing
            root = self.describe("").rstrip("/")
            fix = f"Check the address. For a new store, run `muster state init --state {root}`."
            raise failure("Not a state store", f"{root} has not been made a store.", fix)
        return self._marker

    def assume_marker(self) -> None:
        self._assumes_marker = True

    def initialise(self, marker: bytes) -> bool:
        if stored := self._get(STORE_MARKER):
            return False
        if self._keys("clusters/", deep=False):
            detail = f"{self.describe('clusters/')} holds files, and the store's marker, {STORE_MARKER}, is missing."
            fix = "Copy the marker from a backup or from a new store with the same passphrase, or choose a prefix."
            raise failure("Not a new store", detail, fix)
        self._check_conditions()
        with contextlib.suppress(Conflict):
            self._swap(STORE_MARKER, stored, marker)
            return True
        return False

    def read(self, key: str) -> bytes | None:
        with contextlib.suppress(KeyError):
            return self._contents_ahead[key]
        if self._marker:
            return self._get(key)
        reads: list[Callable[[], bytes | None]] = [self.marker, lambda: self._get(key)]
        return self.map(lambda read: read(), reads)[1]

    def read_ahead(self, keys: Iterable[str], folders: Iterable[str]) -> None:
        def fetch(name: str, *, is_folder: bool) -> None:
            try:
                if is_folder:
                    self._children_ahead[name] = self.children(name)
                else:
                    self._contents_ahead[name] = self.read(name)
            except StoreUnavailable:
                raise
            except MusterError:  # it is raised again if this is ever needed
                pass

        reads = [functools.partial(fetch, key, is_folder=False) for key in keys]
        together(self, *reads, *(functools.partial(fetch, folder, is_folder=True) for folder in folders))

    def drop_read_ahead(self, prefix: str) -> None:
        for ahead in (self._contents_ahead, self._children_ahead):
            for name in list(ahead):
                if name.startswith(prefix):
                    ahead.pop(name, None)

    def swap(self, key: str, expected: bytes | None, new: bytes | None) -> None:
        if not self._assumes_marker:
            self.marker()
        self._swap(key, expected, new)

    def write(self, key: str, content: bytes | None) -> None:
        self.marker()
        self._retry(self._store, key, content, None)

    def age(self, key: str) -> float:
        return self._retry(self._service.age, self._prefix + key)

    def children(self, prefix: str) -> list[str]:
        with contextlib.suppress(KeyError):
            return list(self._children_ahead[prefix])
        self.marker()
        return sorted({name.rstrip("/") for name in self._keys(f"{prefix}/".lstrip("/"), deep=False)} - {""})

    def walk(self, prefix: str) -> list[str]:
        self.marker()
        return sorted(name for name in self._keys(f"{prefix}/", deep=True) if name and not name.endswith("/"))

    def clear(self, prefix: str) -> None:
        self.map(lambda name: self.write(f"{prefix}/{name}", None), self.walk(prefix))

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        _ = self._service  # before the threads, or each might open its own
        return map_in_threads(function, items)

    def describe(self, key: str) -> str:
        return f"{self.bucket}/{self._prefix}{key}"

    def pulumi_url(self, prefix: str) -> str:
        self.marker()
        return self._retry(self._service.pulumi_url, self._prefix + prefix)

    def _swap(self, key: str, expected: bytes | None, new: bytes | None) -> None:
        """Compares and swaps. That takes one request if this process was the last to see the key."""
        wanted, may_have_written = _digest(expected), False

        def try_write(seen: _Seen) -> bool:
            nonlocal may_have_written
            if seen.digest != wanted:
                return False
            try:
                self._store(key, new, seen.version)
            except VersionMismatch:
                return False
            except StoreUnavailable:
                may_have_written = True
                raise
            return True

        def attempt() -> None:
            if (expected, new) != (None, None) and try_write(self._seen.get(key, _NOTHING)):
                return
            seen = self._fetch(key)[1]
            if seen.digest == _digest(new) and (may_have_written or expected == new):
                return  # an earlier try succeeded, and only its reply was lost
            if not try_write(seen):
                raise Conflict(key)

        self._retry(attempt)

    def _get(self, key: str) -> bytes | None:
        return self._retry(self._fetch, key)[0]

    def _fetch(self, key: str) -> tuple[bytes | None, _Seen]:
        found = self._service.get(self._prefix + key)
        seen = self._seen[key] = _Seen(_digest(found.content), found.version)
        return found.content, seen

    def _store(self, key: str, content: bytes | None, version: str | None) -> None:
        self._contents_ahead.pop(key, None)
        self._children_ahead.pop(key.rpartition("/")[0], None)
        if content is None:
            self._service.delete(self._prefix + key, version)
            self._seen[key] = _NOTHING
        else:
            self._seen[key] = _Seen(_digest(content), self._service.put(self._prefix + key, content, version))

    def _keys(self, prefix: str, *, deep: bool) -> list[str]:
        start = self._prefix + prefix
        return [key.removeprefix(start) for key in self._retry(self._service.keys, start, deep=deep)]

    def _check_conditions(self) -> None:
        """Raises if the service ignores conditional writes, as some that speak S3 do: all would get the lock."""
        key = f"{self._prefix}{STORE_MARKER}.{uuid.uuid4().hex}"
        old = self._retry(self._service.put, key, b"old", None)
        try:
            self._retry(self._service.put, key, b"new", None)
            for version in (ABSENT, old):
                with contextlib.suppress(VersionMismatch):
                    self._retry(self._service.put, key, b"refused", version)
                    detail = f"{self.bucket} accepted a write whose condition was false, so it cannot hold a lock."
                    raise failure("No conditional writes", detail, "Use another service, or a newer version of it.")
        finally:
            self._retry(self._service.delete, key, None)


def _digest(content: bytes | None) -> bytes | None:
    return None if content is None else hashlib.sha256(content).digest()
