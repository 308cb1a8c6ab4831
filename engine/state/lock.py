"""The per-cluster lock, which names its holder."""

import contextlib
import getpass
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec.structs import replace

from muster.engine.state import documents
from muster.engine.state.blobs import Blobs, Conflict
from muster.engine.state.heartbeat import TAKEN, Heartbeat
from muster.schemas.diagnostics import MusterError, error

RECORDING = "record"
"""An operation that holds the lock for one write, and so is worth waiting for."""
_RECORDING_TIMEOUT = 10
LEASE = 60.0
"""Seconds after its last renewal at which a lock may be taken over."""


def now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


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
    lease: float = 0.0  # none, from a release that did not renew its locks
    renewals: int = 0
    expired: bool = False  # what the reader found; it is never stored

    def __str__(self) -> str:
        return f"{self.who} (pid {self.pid}), for {self.operation} since {self.since}. The lock's id is {self.id}"

    @property
    def is_dead(self) -> bool:
        """The lock may be ignored: its lease had run out, or this process can see that the holder has gone."""
        from muster.stacks.processes import ProcessId

        is_here = self.pid_space == (_booted_pid_space() if self.lease else _pid_space())
        return self.expired or (is_here and ProcessId(self.pid, self.birth).find() is None)


class Locked(MusterError):
    def __init__(self, cluster: str, holder: Holder) -> None:
        unlock = f"run `muster force-unlock {holder.id}`"
        gone = f"the lock expires within {holder.lease:g} s, or {unlock}" if holder.lease else unlock
        fix = f"Wait for it, or pass --lock-timeout. If that process is gone, {gone}."
        super().__init__(error("Cluster is locked", f"{cluster} is held by {holder}.", fix))


class Superseded(MusterError):
    """Another process has taken over, so what this one knew is not worth keeping."""


class Lock:
    def __init__(self, blobs: Blobs, cluster: str, key: str) -> None:
        self._blobs, self._cluster, self._key = blobs, cluster, key
        self._id = uuid.uuid4().hex[:12]
        self._heartbeat = Heartbeat(LEASE, self._renew)
        self._releasing = threading.Lock()

    def holder(self) -> Holder | None:
        return self._judged(self._blobs.read(self._key))

    def acquire(self, operation: str, timeout: float = 0.0) -> None:
        from muster.stacks.processes import ProcessId

        me, space, lease = ProcessId.of(os.getpid()), _booted_pid_space(), self._heartbeat.lease
        for waited in _polling():
            stored = self._blobs.read(self._key)
            holder = self._judged(stored)
            if holder is None or holder.is_dead:
                mine = Holder(1, self._id, who(), operation, now(), me.pid, me.birth, space, lease)
                with contextlib.suppress(Conflict), self._heartbeat.starting():
                    self._blobs.swap(self._key, stored, documents.encode(mine))
                    return
            elif waited >= max(_RECORDING_TIMEOUT * (holder.operation == RECORDING), timeout):
                raise Locked(self._cluster, holder)

    def wait_until_free(self, seconds: float) -> None:
        for waited in _polling():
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
            elif not self._if_held_by(self._id):
                heartbeat.lose()
        if not heartbeat.is_beating:
            detail = f"The lock on {self._cluster} {heartbeat.loss}, so this process stopped before its next write."
            kind = Superseded if heartbeat.loss == TAKEN else MusterError
            raise kind(error("Lock lost", detail, "Run the command again."))

    def release(self) -> None:
        """A second caller waits for the first, whose thread may be a daemon that an exit would cut short."""
        with self._releasing:
            if self._heartbeat.stop():
                with contextlib.suppress(MusterError):  # it expires, and the error would hide what the command did
                    self.force(self._id)

    def force(self, lock_id: str) -> bool:
        while held := self._if_held_by(lock_id):
            with contextlib.suppress(Conflict):  # with a renewal
                self._blobs.swap(self._key, held[0], None)
                return True
        return False

    def _renew(self) -> bool:
        while held := self._if_held_by(self._id):
            stored, holder = held
            with contextlib.suppress(Conflict):  # with an earlier renewal that was slow
                self._blobs.swap(self._key, stored, documents.encode(replace(holder, renewals=holder.renewals + 1)))
                return True
        return False

    def _if_held_by(self, lock_id: str) -> tuple[bytes, Holder] | None:
        stored = self._blobs.read(self._key)
        holder = self._decode(stored)
        return (stored, holder) if stored and holder and holder.id == lock_id else None

    def _judged(self, stored: bytes | None) -> Holder | None:
        """The age is the store's own measure, so no two machines' clocks are ever compared."""
        holder = self._decode(stored)
        if holder and holder.lease and self._blobs.age(self._key) > holder.lease:
            return replace(holder, expired=True)
        return holder

    def _decode(self, stored: bytes | None) -> Holder | None:
        if stored is None:
            return None
        fix = "If no muster is running, delete it."
        return documents.decode(stored, Holder, newest=1, file=self._blobs.describe(self._key), what="lock", fix=fix)


def _polling() -> Iterator[float]:
    """Yields the seconds waited so far, at growing and uneven intervals so that waiters do not move in step."""
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        time.sleep(min(0.02 + waited / 5, 2) * random.uniform(0.5, 1))


def _pid_space() -> str:
    """What a lock without a lease has. Processes on one machine with the same value see the same pids."""
    namespace, machine = Path("/proc/self/ns/pid"), Path("/etc/machine-id")
    machine_id = machine.read_text().strip() if machine.exists() else ""
    return f"{user_name()}@{os.uname().nodename}/{machine_id}/{namespace.readlink() if namespace.exists() else ''}"


def _booted_pid_space() -> str:
    """CI runners that were cloned from one image may differ in nothing but their boot."""
    import psutil

    boot = Path("/proc/sys/kernel/random/boot_id")
    return f"{_pid_space()}/{boot.read_text().strip() if boot.exists() else psutil.boot_time()}"
