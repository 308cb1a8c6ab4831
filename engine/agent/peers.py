"""This agent's links to the agents of other nodes, over the nodes' own SSH. Relays, gangs and autostop share them."""

from __future__ import annotations

import binascii
import contextlib
import functools
import hashlib
import os
import queue
import socket
import subprocess
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Sequence, TypeVar

from . import context, duties, installation, programs
from .caller import Caller
from .context import HOME, NODE
from .messages import Refused, Request, decode, encode, remote, request
from .wire import Envelope, Failure, Kind

if TYPE_CHECKING:
    from .messages import P

T = TypeVar("T")
Item = TypeVar("Item")

_CONNECT_TIMEOUT = 5
_SILENCE = 60
_AT_ONCE = 32  # each may be an ssh process
_REMEMBERED = 60  # seconds for which a peer that took long to fail is not tried again for a client
_DENIALS = ("Permission denied", "Host key")
_SSH_FAILED = 255
_KEY_HEADER = 106  # bytes of an Ed25519 key's file, up to the random number that differs in each copy
_SSH_OPTIONS = (
    "BatchMode=yes",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
    "Ciphers=aes128-gcm@openssh.com,aes256-gcm@openssh.com,aes128-ctr,aes256-ctr",
)

_links: dict[str, Caller] = {}
_logging_in: dict[str, threading.Lock] = {}
_slow_failures: dict[str, tuple[float, NoAnswer]] = {}


class NoAnswer(Exception):
    """A call to a peer has failed."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.text)
        self.failure = failure

    @property
    def is_silence(self) -> bool:
        """Whether nothing answered, so that the peer may be gone. One that turns a login down is there."""
        return self.failure.kind in ("silent", "dropped")


def call(peer: str, function: Callable[P, T], /, *arguments: P.args, **keywords: P.kwargs) -> T:
    """Calls a function on the node with this id. Raises NoAnswer for any failure."""
    result: T = send(peer, request(function, *arguments, **keywords))
    return result


def send(peer: str, wanted: Request) -> Any:
    with context.waiting():
        return _ask(open_link_to(peer) or _log_in_once(peer, _SILENCE, 20), wanted, _SILENCE)


def on_each(items: Sequence[Item], action: Callable[[Item], object], at_once: int = _AT_ONCE) -> None:
    """Runs the action for many at once, and raises the first failure when all have ended."""
    from concurrent.futures import ThreadPoolExecutor

    with context.waiting(), ThreadPoolExecutor(
        at_once, initializer=context.enter, initargs=(context.current(),)
    ) as pool:
        for future in [pool.submit(action, item) for item in items]:
            future.result()


def open_link_to(peer: str) -> Caller | None:
    caller = _links.get(peer)
    return caller if caller and not caller.link.is_closed else None


def link_to(peer: str, silence: int) -> Caller:
    """Logs in for a client, which can dial the node itself and so should not wait long."""
    since, earlier = _slow_failures.get(peer, (0.0, None))
    began = time.monotonic()
    if earlier and began - since < _REMEMBERED:
        raise earlier
    try:
        return _log_in_once(peer, silence, _CONNECT_TIMEOUT)
    except NoAnswer as problem:
        if time.monotonic() - began >= min(silence, _CONNECT_TIMEOUT):
            _slow_failures[peer] = (time.monotonic(), problem)
        raise


def close_unused(seconds: float) -> None:
    for caller in list(_links.values()):
        if not caller.is_busy and time.monotonic() - caller.last_used >= seconds:
            caller.link.close()


def close_all() -> None:
    for caller in list(_links.values()):
        caller.link.close()


def forget_addresses() -> None:
    """Tries every peer afresh, since the list of them has changed."""
    _slow_failures.clear()


@remote
def prove(challenge: str) -> str:
    """Shows that this node has the cluster's key for peers."""
    return _proof(NODE.name, challenge)


def _proof(peer: str, challenge: str) -> str:
    encoded = b"".join((NODE / "peer_key").read_bytes().splitlines()[1:-1])
    key = hashlib.blake2b(binascii.a2b_base64(encoded)[_KEY_HEADER:]).digest()
    return hashlib.blake2b(f"{peer} {challenge}".encode(), key=key).hexdigest()


def _log_in_once(peer: str, silence: int, connect_timeout: int) -> Caller:
    if duties.is_leaving.is_set():
        raise NoAnswer(Failure("unusable", "muster is leaving this host."))
    with _logging_in.setdefault(peer, threading.Lock()):
        if not (caller := open_link_to(peer)):
            try:
                caller = _links[peer] = _log_in(peer, silence, connect_timeout)
            except (OSError, EOFError, Refused, installation.NoPython) as problem:
                raise NoAnswer(Failure("unusable", str(problem))) from None
        return caller


def _log_in(peer: str, silence: int, connect_timeout: int, *, may_install: bool = True) -> Caller:
    """Opens a link. The peer's host key may be new to this node, so it must prove that it is of this cluster."""
    folder = str((NODE.parent / peer).relative_to(HOME))
    start = functools.partial(_Ssh, peer, connect_timeout)
    challenge = os.urandom(16).hex()
    proof = _proof(peer, challenge)
    ssh = start(installation.attach_command(folder))
    caller = Caller(ssh)
    try:
        if _ask(caller, request(prove, challenge), max(silence, connect_timeout)) != proof:
            raise NoAnswer(Failure("unusable", "Another machine has its address."))
    except NoAnswer:
        caller.link.close()
        if caller.link.has_framed:
            raise
        if not (may_install and installation.MISSING in caller.link.noise):
            raise NoAnswer(ssh.failure(os.fsdecode(caller.link.noise).strip())) from None
        # Not on a host that muster has left, where another node's lines may still let this key in.
        installation.install(lambda command: start(f"test -e ~/{folder}/peer_key && {command}"), folder, silence)
        return _log_in(peer, silence, connect_timeout, may_install=False)
    return caller


def _ask(caller: Caller, wanted: Request, silence: int) -> Any:
    frames: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
    caller.open(caller.reserve(), Envelope([], silence), encode([wanted]), lambda *frame: frames.put(frame))
    kind, payload = frames.get()
    if kind != Kind.DONE:
        raise NoAnswer(decode(payload))
    return decode(payload)


class _Ssh:
    """A command on a peer. Its input and outputs are one socket, whose shutdown wakes both of a link's threads."""

    def __init__(self, peer: str, connect_timeout: int, command: str) -> None:
        if not (ssh := programs.find("ssh")):
            raise Refused("It has no ssh client.")
        options = [word for option in (*_SSH_OPTIONS, f"ConnectTimeout={connect_timeout}") for word in ("-o", option)]
        self._socket, theirs = socket.socketpair()
        self._errors, their_errors = socket.socketpair()
        self._errors.setblocking(False)
        with theirs, their_errors:
            their_errors.setblocking(False)  # so that a login which keeps complaining loses words, and does not stall
            self._process = subprocess.Popen(
                [ssh, "-F", str(NODE / "ssh_config"), "-T", *options, peer, command],
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=their_errors.fileno(),
                cwd=HOME,
                env=context.environment(),
            )
        self._has_ended = False

    def read(self) -> bytes:
        data = b""
        with contextlib.suppress(ConnectionResetError):
            data = self._socket.recv(1 << 18)
        self._has_ended = not data
        return data

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self._has_ended else 0)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._process.kill()
        self._process.wait()

    def failure(self, printed: str) -> Failure:
        """Says why the login gave no link."""
        said = ""
        with contextlib.suppress(OSError):
            said = os.fsdecode(self._errors.recv(1 << 16)).strip()
        code = self._process.wait()
        is_silent = (code == _SSH_FAILED or code < 0) and not any(denial in said for denial in _DENIALS)
        last_line = (said or printed).rpartition("\n")[2][-300:]
        return Failure("silent" if is_silent else "unusable", last_line or "The login timed out.")
