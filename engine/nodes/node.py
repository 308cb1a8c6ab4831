"""One host: calls the functions in agent/ on it, and reconnects when the connection drops."""

import contextlib
import io
import os
import shlex
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from muster.engine.nodes.calls import Caller
from muster.engine.nodes.logins import Logins
from muster.engine.nodes.masking import Masker
from muster.engine.state.machine_settings import edit_endpoint
from muster.engine.state.model import Member
from muster.schemas.diagnostics import MusterError, error, failure
from muster.schemas.machine_settings import Edit
from muster.stacks.machines import Endpoint
from muster.stacks.provider import Capabilities
from muster.stacks.retry import Retry, full_jitter
from muster.stacks.transport.link import ConnectionFailed, Link, Sink
from muster.stacks.transport.openssh_connection import OpenSshConnection

T = TypeVar("T")
Call = Sequence[str]
"""A function of the agent, and its arguments."""

PARALLEL = 32  # logins, or uploads, at a time
_MAX_DROPS = 20


def private_folder(lineage: str, member_id: str) -> str:
    """Returns muster's folder on a node, relative to the home."""
    return f".muster/{lineage}/{member_id}"


class Unreachable(MusterError):
    """A node does not answer. `down` is set when the cloud says that its machine no longer runs."""

    def __init__(self, member: Member, summary: str, detail: str, fix: str, *, down: bool) -> None:
        super().__init__(error(summary, f"Rank {member.rank} ({member.machine.key}) {detail}", fix))
        self.down = down


@dataclass(frozen=True)
class Facts:
    home: str
    uid: int
    gid: int
    boot: str
    configured: str
    synced: str
    half_synced: bool
    secrets: tuple[bytes, ...]  # all that scripts here were ever given

    def absolute(self, path: str) -> str:
        return self.home + path[1:] if path.startswith("~") else path


@dataclass(frozen=True)
class Access:
    """What the nodes of one cluster share."""

    lineage: str
    private_key: str
    login_timeout: float
    silence: int
    upload_timeout: int
    is_running: Callable[[Member], bool]
    console: Callable[[Member], str]
    logins: Logins
    inferred_secrets: tuple[str, ...] = ()
    on_login: Callable[[Member], None] | None = None  # called before anything is sent
    reveal: Edit = lambda key, text: text  # gives a proxy command its credentials
    handshakes: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(PARALLEL))
    closed: threading.Event = field(default_factory=threading.Event)


class Node:
    def __init__(self, member: Member, access: Access, capabilities: Capabilities) -> None:
        self.member, self.rank, self.capabilities = member, member.rank, capabilities
        self.host_key = member.host.host_key
        self.folder = private_folder(access.lineage, member.id)
        self.upload_timeout = access.upload_timeout
        self._access, self._login_key = access, (self.folder, member.host.endpoint)
        self._connection: Caller | None = None
        self._facts: Facts | None = None
        self._connecting = threading.RLock()
        self._users: Counter[Caller] = Counter()
        self._counting = threading.Lock()
        self._secrets: set[bytes] = set()

    @property
    def facts(self) -> Facts:
        self._connected()
        assert self._facts
        return self._facts

    def connect(self, login_timeout: float | None = None) -> None:
        self._connected(login_timeout)

    def hide(self, secrets: Iterable[str]) -> None:
        self._secrets |= set(map(os.fsencode, secrets))

    def masker(self) -> Masker:
        return Masker({*self._secrets, *self.facts.secrets})

    def release(self) -> None:
        """Closes the connection, unless it is idle and the command's later stages share it."""
        with self._counting:
            if not self._users and self._connection is self._access.logins.get(self._login_key):
                self._connection = None
        self.close()

    def disconnect(self) -> None:
        """Closes the connection, whichever stage has opened it."""
        if shared := self._access.logins.get(self._login_key):
            shared.close()
        self.close()

    def close(self) -> None:
        with self._counting:
            links, self._connection = {self._connection, *self._users}, None
        for link in filter(None, links):
            link.close()

    def call(self, function: str, *arguments: str, stdin: Iterable[bytes] | None = None) -> bytes:
        """Returns the function's output. It is called again after a drop, so it must be safe to repeat.

        `stdin` is then read again from its start.
        """

        def once() -> bytes:
            with self._link() as link:
                return self._collect(link, function, arguments, stdin)

        return self.persist(once)

    def call_for_list(self, function: str, *arguments: str, stdin: Iterable[bytes] | None = None) -> list[str]:
        """Calls a function that ends each item with a NUL."""
        return [os.fsdecode(item) for item in self.call(function, *arguments, stdin=stdin).split(b"\0")[:-1]]

    def call_in_turn(self, calls: Iterable[Call]) -> None:
        """Makes several calls in one round trip, up to the first that fails."""
        self.call("in_turn", *map(shlex.join, calls))

    def stream(self, function: str, *arguments: str, on_stdout: Sink, on_stderr: Sink) -> int:
        """Calls once. Raises ConnectionFailed on a drop, which `persist` retries. A heartbeat is empty stderr."""
        with self._link() as link:
            return link.invoke(function, arguments, None, on_stdout, on_stderr)

    def persist(self, action: Callable[[], T], progress: Callable[[], int] = int) -> T:
        """Repeats the action after each drop. Only drops in quick succession, with no progress, count against it."""
        drops = 0
        while True:
            began, before = time.monotonic(), progress()
            try:
                return action()
            except ConnectionFailed as problem:
                was_brief = time.monotonic() - began < 2 * self._access.silence + 60
                drops = drops + 1 if was_brief and progress() == before else 1
                if drops >= _MAX_DROPS:
                    raise self._unreachable(problem) from None

    @contextlib.contextmanager
    def _link(self) -> Iterator[Caller]:
        """Yields the connection. After a failure the next call gets a new one, and other threads' calls go on."""
        link = self._connected()
        with self._counting:
            self._users[link] += 1
        has_failed = False
        try:
            yield link
        except ConnectionFailed:
            has_failed = True
            raise
        finally:
            with self._counting:
                self._users -= Counter([link])
                if has_failed and self._connection is link:
                    self._connection = None
                if link is not self._connection and link not in self._users:
                    link.close()

    def _connected(self, login_timeout: float | None = None) -> Caller:
        with self._connecting:
            if not (connection := self._connection) or connection.is_closed:  # as another stage may leave it
                login_timeout = min(login_timeout or self._access.login_timeout, self._access.login_timeout)
                retrying = Retry(
                    ConnectionFailed,
                    full_jitter(0.2, 5),
                    when=lambda problem: not problem.final and self._access.is_running(self.member),
                    timeout=login_timeout,
                )
                try:
                    self._connection = connection = retrying(self._connect, login_timeout)
                except ConnectionFailed as problem:
                    raise self._unreachable(problem) from None
            return connection

    def _connect(self, login_timeout: float) -> Caller:
        if self._access.closed.is_set():
            raise failure("Interrupted")
        if not (self.member.running and (endpoint := self.member.host.endpoint)):
            raise ConnectionFailed("Node has no address", "Run `muster apply` again.", final=True)
        with self._access.handshakes:
            # Where sshd allows one session, a second call would fail and close the connection under the first.
            if (shared := self._access.logins.get(self._login_key)) and not shared.calls:
                with contextlib.suppress(ConnectionFailed):  # it has broken since the last stage
                    return self._greet(shared)
            caller = self._greet(Caller(self._dial(endpoint, login_timeout), self.folder))
        self._access.logins.share(self._login_key, caller)
        return caller

    def _greet(self, caller: Caller) -> Caller:
        """Reads the node's facts, which another command may have changed since this connection was last used."""
        try:
            if self._access.on_login:
                self._access.on_login(self.member)
            self.host_key = caller.link.host_key
            greeting = self._collect(caller, "hello", self._access.inferred_secrets, None)
            home, uid, gid, *words = greeting.split(b"\0")
        except BaseException:
            caller.close()
            raise
        boot, configured, synced, half_synced = (word.decode(errors="replace") for word in words[:4])
        account = (os.fsdecode(home), int(uid), int(gid))
        self._facts = Facts(*account, boot, configured, synced, bool(half_synced), tuple(words[4:]))
        return caller

    def _dial(self, endpoint: Endpoint, login_timeout: float) -> Link:
        try:
            endpoint = edit_endpoint(endpoint, self._access.reveal)
        except MusterError as problem:  # which must not keep a destroy from going on without the node
            cause = problem.diagnostics[0]
            raise ConnectionFailed(cause.summary, f"{cause.detail} {cause.fix}", final=True) from None
        limits = (login_timeout, self._access.silence)
        if endpoint.route:
            return OpenSshConnection(endpoint.route, *limits)
        from muster.stacks.transport.fabric_connection import FabricConnection  # imports Fabric

        return FabricConnection(endpoint, self._access.private_key, self.host_key, *limits)

    def _unreachable(self, problem: ConnectionFailed) -> Unreachable:
        if not self._access.is_running(self.member):
            return Unreachable(self.member, "Node is down", "is not running.", "Run `muster apply`.", down=True)
        endpoint = self.member.host.endpoint
        where = f" at {endpoint.user}@{endpoint.address}:{endpoint.port}" if endpoint else ""
        console = "\n".join(Masker(self._secrets).text(self._access.console(self.member).encode()).splitlines()[-10:])
        detail = f"cannot be reached{where}." + (f" Its console ends:\n{console}" if console else "")
        return Unreachable(self.member, problem.summary, detail, problem.advice, down=False)

    def _collect(self, caller: Caller, function: str, arguments: Iterable[str], stdin: Iterable[bytes] | None) -> bytes:
        stdout, stderr = io.BytesIO(), io.BytesIO()
        status = caller.invoke(function, arguments, stdin, stdout.write, stderr.write)
        if status:
            masker = Masker({*self._secrets, *(self._facts.secrets if self._facts else ())})
            said = masker.text(stderr.getvalue()).strip()[-2000:] or f"{function} exited {status}."
            fix = f"Fix that on the node (`muster ssh NAME --rank {self.rank}`), and apply again."
            raise failure("A node refused a step", f"Rank {self.rank}: {said}", fix)
        return stdout.getvalue()
