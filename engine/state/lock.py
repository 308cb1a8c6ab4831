"""The per-cluster lock, which names its holder."""

import contextlib
import getpass
import os
import random
import threading
import uuid
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from muster.engine.state import documents
from muster.engine.state.blobs import Blobs, Conflict
from muster.engine.state.heartbeat import TAKEN, Heartbeat
from muster.schemas.diagnostics import MusterError, error
from muster.stacks.retry import poll, sleep

RECORDING = "record"
"""An operation that holds the lock for one write, and so is worth waiting for."""
_RECORDING_TIMEOUT = 10
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
LEASE = 60.0
"""Seconds after its last renewal at which a lock may be taken over."""
BUCKET_TRUST = 3.0
"""Seconds for which a holder that has seen its lock in a bucket writes without another look. `force` waits as long."""


def now() -> str:
    return datetime.now(UTC).strftime(_TIME_FORMAT)


def time_of(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime(_TIME_FORMAT)


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's uid may have no account
        return str(os.getuid())


def who() -> str:
    actor = os.environ.get("GITHUB_ACTOR") or os.environ.get("GITLAB_USER_LOGIN")
    return f"{actor or user_name()}@{os.uname().nodename}"


class Holder(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    id: str
    who: str
    operation: str
    since: str
    pid: int
    birth: str
    pid_space: str
    lease: float
    renewals: int = 0
    expired: bool = False  # set on reading, and never stored

    def __str__(self) -> str:
        return f"{self.who} (pid {self.pid}), for {self.operation} since {self.since}. The lock's id is {self.id}"

    @property
    def is_dead(self) -> bool:
        """Whether the lock may be taken over: its lease has run out, or its process on this machine has gone."""
        from muster.stacks.processes import ProcessId

        return self.expired or (self.pid_space == _pid_space() and ProcessId(self.pid, self.birth).find() is None)


class Locked(MusterError):
    def __init__(self, cluster: str, holder: Holder) -> None:
        gone = f"the lock expires within {holder.lease:g} s, or run `muster force-unlock {holder.id}`"
        fix = f"Wait for it, or pass --lock-timeout. If that process is gone, {gone}."
        super().__init__(error("Cluster is locked", f"{cluster} is held by {holder}.", fix))


class LockTakenOver(MusterError):
    """Another process has taken the cluster over, so this one's unsaved state is dropped."""


class Lock:
    def __init__(self, blobs: Blobs, cluster: str, key: str) -> None:
        self._blobs, self._cluster, self._key = blobs, cluster, key
        self._id = uuid.uuid4().hex[:12]
        self._heartbeat = Heartbeat(LEASE, self._renew)
        self._releasing = threading.Lock()
        self._trust = BUCKET_TRUST if blobs.bucket else 0.0
        self._written: bytes | None = None

    @property
    def is_held(self) -> bool:
        return self._heartbeat.is_beating

    @property
    def is_new(self) -> bool:
        """Whether it was taken so recently that it needs no second look."""
        return self.is_held and self._heartbeat.age < self._trust

    def holder(self) -> Holder | None:
        return self._with_expiry(self._blobs.read(self._key))

    def acquire(self, operation: str, timeout: float = 0.0) -> None:
        if self._blobs.bucket and self.try_acquire(operation):  # it is mostly free, and a look first takes as long
            return
        for waited in poll(_backoff):
            stored = self._blobs.read(self._key)
            holder = self._with_expiry(stored)
            if holder is None or holder.is_dead:
                if self.try_acquire(operation, stored):
                    return
            elif waited >= timeout and (holder.operation != RECORDING or waited >= _RECORDING_TIMEOUT):
                raise Locked(self._cluster, holder)

    def try_acquire(self, operation: str, expected: bytes | None = None) -> bool:
        """Takes the lock if nobody has it, or if it is still the `expected` one. Returns whether it did."""
        content = self._as_holder(operation)
        with contextlib.suppress(Conflict), self._heartbeat.starting():
            self._blobs.swap(self._key, expected, content)
            self._written = content
            return True
        return False

    def _as_holder(self, operation: str) -> bytes:
        from muster.stacks.processes import ProcessId

        me, lease = ProcessId.of(os.getpid()), self._heartbeat.lease
        return documents.encode(Holder(1, self._id, who(), operation, now(), me.pid, me.birth, _pid_space(), lease))

    def wait_until_free(self, seconds: float) -> None:
        for waited in poll(_backoff):
            holder = self.holder()
            if holder is None or holder.operation == RECORDING or holder.is_dead:
                return
            if waited >= seconds:
                raise Locked(self._cluster, holder)

    def on_lost(self, callback: Callable[[], object]) -> None:
        self._heartbeat.on_lost(callback)

    def confirm(self) -> None:
        """Raises unless the lock is held, with enough of its lease left for a write."""
        heartbeat = self._heartbeat
        if heartbeat.is_beating:
            if heartbeat.is_overdue:
                heartbeat.beat()
            elif not heartbeat.was_seen_within(self._trust):
                heartbeat.check(self._is_ours)
        if not heartbeat.is_beating:
            detail = f"The lock on {self._cluster} {heartbeat.loss}, so this process stopped before its next write."
            kind = LockTakenOver if heartbeat.loss == TAKEN else MusterError
            raise kind(error("Lock lost", detail, "Run the command again."))

    def look_ahead(self) -> None:
        """Looks at a lock in a bucket beside other requests, so that the next `confirm` need not."""
        if self._trust:
            with contextlib.suppress(MusterError):
                self._heartbeat.check(self._is_ours)

    def _is_ours(self) -> bool:
        holder = self._decode(self._blobs.read(self._key))
        return holder is not None and holder.id == self._id

    def release(self) -> None:
        """Releases the lock. A second caller waits for the first, which may be a daemon thread that exit would kill."""
        with self._releasing:
            if self._heartbeat.stop():
                with contextlib.suppress(MusterError):  # it expires, and the error would hide what the command did
                    self._delete_own()

    def _delete_own(self) -> None:
        # Otherwise it is read first: a service that speaks S3 may ignore the condition of a deletion.
        if self._heartbeat.was_seen_within(self._trust) and not self._heartbeat.is_lost:
            with contextlib.suppress(Conflict):  # a renewal came in between
                self._blobs.swap(self._key, self._written, None)
                return
        self._rewrite(self._id, lambda _: None)

    def force(self, lock_id: str) -> bool:
        """Deletes the lock, if it has this id. Returns whether it did.

        In a bucket it first holds the lock itself, until the ousted holder can no longer take it for its own.
        """
        if not self._trust:
            return self._rewrite(lock_id, lambda _: None)
        if not self._rewrite(lock_id, lambda _: self._as_holder(RECORDING)):
            return False
        sleep(self._trust)
        self._rewrite(self._id, lambda _: None)
        return True

    def _renew(self) -> bool:
        return self._rewrite(self._id, lambda holder: documents.encode(replace(holder, renewals=holder.renewals + 1)))

    def _rewrite(self, lock_id: str, new_content: Callable[[Holder], bytes | None]) -> bool:
        while (holder := self._decode(stored := self._blobs.read(self._key))) and holder.id == lock_id:
            with contextlib.suppress(Conflict):  # a renewal came in between
                self._blobs.swap(self._key, stored, content := new_content(holder))
                self._written = content
                return True
        return False

    def _with_expiry(self, stored: bytes | None) -> Holder | None:
        """Decodes the holder, and judges its lease by the store's clock, so that no two clocks are compared."""
        holder = self._decode(stored)
        return holder and replace(holder, expired=self._blobs.age(self._key) > holder.lease)

    def _decode(self, stored: bytes | None) -> Holder | None:
        if stored is None:
            return None
        fix = "If no muster is running, delete it."
        return documents.decode(stored, Holder, newest=1, file=self._blobs.describe(self._key), what="lock", fix=fix)


def _backoff(tries: int) -> float:
    """Returns growing and uneven waits, so that waiters do not move in step."""
    return min(0.02 * 1.15 ** min(tries - 1, 40), 2) * random.uniform(0.5, 1)


def _pid_space() -> str:
    """Returns a value that processes share if they see the same pids. Cloned CI runners differ only in their boot."""
    import psutil

    namespace, machine = Path("/proc/self/ns/pid"), Path("/etc/machine-id")
    boot = Path("/proc/sys/kernel/random/boot_id")
    machine_id = machine.read_text().strip() if machine.exists() else ""
    namespace_id = namespace.readlink() if namespace.exists() else ""
    boot_id = boot.read_text().strip() if boot.exists() else psutil.boot_time()
    return f"{user_name()}@{os.uname().nodename}/{machine_id}/{namespace_id}/{boot_id}"
