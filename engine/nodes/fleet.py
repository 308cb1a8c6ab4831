"""Holds a cluster's hosts, and runs an action on many of them at once."""

import contextlib
import resource
import threading
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from muster.engine.nodes.logins import Logins
from muster.engine.nodes.node import Access, Node
from muster.engine.state.keys import ClusterKeys
from muster.engine.state.model import ClusterState, Member
from muster.schemas.diagnostics import MusterError, failure
from muster.stacks.provider import Catalog, Provisioner
from muster.stacks.transport.link import SILENCE_TIMEOUT

T = TypeVar("T")
Item = TypeVar("Item")

_UPLOAD_TIMEOUT = 600
_PEER_TIMEOUT = 300
_MIN_SILENCE = 3  # nodes send a heartbeat every two seconds
_FILES_PER_NODE = 4
_OTHER_FILES = 128
_SIGNAL_INTERVAL = 0.2


def peer_timeout(state: ClusterState) -> int:
    return state.spec.seconds("MUSTER_PEER_TIMEOUT", _PEER_TIMEOUT)


def ensure_open_files(nodes: int) -> None:
    """Raises this process's limit on open files, or says that it cannot be raised enough."""
    needed = _OTHER_FILES + _FILES_PER_NODE * nodes
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(needed, 8192) if hard == resource.RLIM_INFINITY else min(max(needed, 8192), hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    if 0 <= soft < needed:
        detail = f"{nodes} nodes need {needed} open files, and this process may have {soft}."
        raise failure("Too few open files", detail, "Raise the hard limit (ulimit -Hn).")


def in_parallel(items: Iterable[Item], action: Callable[[Item], T]) -> list[T | MusterError]:
    """Returns each item's result or failure, in order. The threads are daemons, so that an interrupt need not wait."""
    work = list(items)
    results: dict[int, T | MusterError] = {}
    bugs: list[BaseException] = []

    def attempt(index: int) -> None:
        try:
            results[index] = action(work[index])
        except MusterError as problem:
            results[index] = problem
        except BaseException as bug:
            bugs.append(bug)

    threads = [threading.Thread(target=attempt, args=(index,), daemon=True) for index in range(len(work))]
    for thread in threads:
        thread.start()
    for thread in threads:
        # Any thread may get a signal, but only the main one runs its handler, and it must wake up to do so.
        while thread.is_alive():
            thread.join(_SIGNAL_INTERVAL)
    if bugs:
        raise bugs[0]
    return [results[index] for index in range(len(work))]


def succeeded(results: list[T | MusterError]) -> list[T]:
    """Returns the results, or raises one error that holds all the failures."""
    if failures := [result for result in results if isinstance(result, MusterError)]:
        merged = MusterError(*dict.fromkeys(found for problem in failures for found in problem.diagnostics))
        raise failures[0] if len(results) == 1 else merged
    return [result for result in results if not isinstance(result, MusterError)]


class Fleet:
    """A cluster's hosts. Connections open on first use."""

    def __init__(
        self,
        state: ClusterState,
        keys: ClusterKeys,
        catalog: Catalog,
        provisioner: Provisioner,
        login_timeout: float | None,
        logins: Logins | None,
        on_login: Callable[[Member], None] | None,
    ) -> None:
        ensure_open_files(len(state.members))
        self.state, self.keys, self.catalog, self._provisioner = state, keys, catalog, provisioner
        self._running: tuple[float, set[str]] | None = None
        self._own_logins = Logins()
        self._observing = threading.Lock()
        login_timeout = login_timeout or state.spec.seconds("MUSTER_SSH_TIMEOUT", int(provisioner.login_timeout))
        uploads = state.spec.seconds("MUSTER_UPLOAD_TIMEOUT", _UPLOAD_TIMEOUT)
        silence = max(_MIN_SILENCE, state.spec.seconds("MUSTER_SILENCE_TIMEOUT", SILENCE_TIMEOUT))
        login = (state.lineage, keys.client.private(), login_timeout, silence, uploads, self._is_running, self._console)
        access = Access(*login, logins or self._own_logins, tuple(state.spec.inferred_secrets), on_login, keys.reveal)
        self._closed = access.closed
        self.nodes = [Node(member, access, catalog.capabilities(member.machine.shape)) for member in state.members]

    def close(self) -> None:
        self._closed.set()
        for node in self.nodes:
            node.release()
        self._own_logins.close()

    def disconnect(self) -> None:
        """Closes the connections to the machines that may be restarted, which a static host never is."""
        for node in self.nodes:
            if not node.capabilities.is_shared:
                node.disconnect()

    @property
    def is_closed(self) -> bool:
        return self._closed.is_set()

    def pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise failure("Interrupted")

    def select(self, ranks: Iterable[int] | None) -> list[Node]:
        """Returns the nodes with these ranks, in rank order."""
        if ranks is None:
            return self.nodes
        wanted = sorted(set(ranks))
        if missing := [rank for rank in wanted if not 0 <= rank < len(self.nodes)]:
            detail = f"{self.state.name} has no rank {missing[0]}."
            raise failure("No such rank", detail, f"Use 0 to {len(self.nodes) - 1}.")
        return [self.nodes[rank] for rank in wanted]

    def _console(self, member: Member) -> str:
        with contextlib.suppress(MusterError):
            return self._provisioner.console(self.state.identity, member.machine.id or "")
        return ""

    def _is_running(self, member: Member) -> bool:
        """Asks the cloud, once in a while for all nodes, so that nobody waits for a machine that is gone."""
        with self._observing:
            if not self._running or time.monotonic() - self._running[0] > 3:
                try:
                    live = self._provisioner.observe(self.state.identity)
                except MusterError:
                    return True
                self._running = (time.monotonic(), {machine.key for machine in live if machine.power == "running"})
            return member.machine.key in self._running[1]
