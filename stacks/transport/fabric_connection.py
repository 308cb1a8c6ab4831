"""One SSH connection, through Fabric. Paramiko's errors are classified here."""

import contextlib
import functools
import io
import logging
import os
import re
import signal
import socket
import subprocess
import tempfile
from typing import Any

import fabric
import paramiko

from muster.stacks.machines import Endpoint
from muster.stacks.transport.channel import ChannelSession, TimedSocket
from muster.stacks.transport.eager_channel import EagerChannel
from muster.stacks.transport.link import SILENCE_TIMEOUT, ConnectionFailed, Tunnel, dropped

logging.getLogger("paramiko").addHandler(logging.NullHandler())

_CONNECT_TIMEOUT = 15
_LOGIN_TIMEOUT = 30
_FAST_CIPHER = "aes128-gcm@openssh.com"

_not_eager: set[tuple[str, int]] = set()  # servers that did not open an eager channel, and are asked step by step


@functools.lru_cache
def _parsed(private_key: str) -> paramiko.PKey:
    return paramiko.Ed25519Key.from_private_key(io.StringIO(private_key))


def _transport(*details: Any, **settings: Any) -> paramiko.Transport:
    transport = paramiko.Transport(*details, **settings)
    options = transport.get_security_options()
    options.ciphers = sorted(options.ciphers, key=lambda cipher: cipher != _FAST_CIPHER)
    return transport


class _PinnedKey(paramiko.MissingHostKeyPolicy):
    """Accepts only the host key that the machine first showed, whatever its address is today."""

    def __init__(self, pinned: str | None) -> None:
        self.key = pinned

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        shown = f"{key.get_name()} {key.get_base64()}"
        if self.key not in (None, shown):
            advice = "Another machine may have this address. If the node was rebuilt, replace it with --replace."
            raise ConnectionFailed("SSH host key changed", advice, final=True)
        self.key = shown


class _Proxy:
    """Runs a ProxyCommand on one end of a socket pair, which times out and closes as Paramiko's wrapper does not."""

    def __init__(self, endpoint: Endpoint) -> None:
        tokens = {"h": endpoint.address, "p": str(endpoint.port), "r": endpoint.user, "%": "%"}
        command = re.sub(r"%([hpr%])", lambda match: tokens[match[1]], endpoint.proxy_command or "")
        self.socket, theirs = socket.socketpair()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the command)
        with theirs:
            self._process = subprocess.Popen(
                command, shell=True, stdin=theirs.fileno(), stdout=theirs.fileno(), stderr=self._stderr, process_group=0
            )

    def close(self) -> str:
        """Kills the command, and returns the last lines of its stderr."""
        if self._stderr.closed:
            return ""
        self.socket.close()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # not waited for yet, so the id is still ours
        self._process.wait()
        with self._stderr:
            self._stderr.seek(0)
            return "; ".join(self._stderr.read().decode(errors="replace").splitlines()[-2:])


class FabricConnection:
    def __init__(
        self,
        endpoint: Endpoint,
        private_key: str,
        host_key: str | None,
        timeout: float,
        silence: int = SILENCE_TIMEOUT,
        tunnel: Tunnel | None = None,
    ) -> None:
        banner_timeout = max(5, min(timeout, silence))
        options = {
            "pkey": _parsed(private_key),
            "transport_factory": _transport,
            "allow_agent": False,
            "look_for_keys": False,
            "banner_timeout": banner_timeout,
            "auth_timeout": 2 * (banner_timeout + _LOGIN_TIMEOUT),  # so the socket's deadline comes first
        }
        # Empty, so that ~/.ssh/config and fabric.yaml do not affect muster. Threads cannot share it.
        config = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)
        self._fabric = fabric.Connection(endpoint.address, endpoint.user, endpoint.port, config, connect_kwargs=options)
        self._socket: TimedSocket | None = None
        self._place = (endpoint.address, endpoint.port)
        self._first: EagerChannel | None = None
        self._proxy = tunnel or (_Proxy(endpoint) if endpoint.proxy_command else None)
        policy = _PinnedKey(host_key)
        self._fabric.client.set_missing_host_key_policy(policy)
        try:
            connected = self._proxy.socket if self._proxy else _connect(endpoint, timeout)
            self._socket = self._fabric.connect_kwargs["sock"] = TimedSocket(connected, silence)
            with self._socket.waiting(banner_timeout + min(silence, _LOGIN_TIMEOUT)):
                self._fabric.open()
        except BaseException as problem:
            transport = self._fabric.client.get_transport()
            is_open = bool(transport and transport.is_active())
            stderr = self._proxy.close() if self._proxy else ""
            self.close()
            if isinstance(problem, OSError | EOFError | paramiko.SSHException):
                timed_out = self._socket and self._socket.timed_out
                raise _classify(TimeoutError() if timed_out else problem, stderr, is_open) from None
            raise
        self.host_key = policy.key

    def close(self) -> None:
        if self._first and not self._first.was_opened:
            _not_eager.add(self._place)
        self._fabric.client.close()
        if self._socket:
            self._socket.close()
        if self._proxy:
            self._proxy.close()

    def start(self, command: str) -> ChannelSession:
        sock, transport = self._socket, self._fabric.transport
        assert sock
        try:
            with sock.waiting():
                if not (self._first or self._place in _not_eager) and "OpenSSH" in transport.remote_version:
                    self._first = EagerChannel(transport)
                    return ChannelSession(sock, self._first, command)
                try:
                    channel = transport.open_session(timeout=sock.limit)
                except paramiko.ChannelException:  # sshd frees a session late, and until then MaxSessions counts it
                    channel = transport.open_session(timeout=sock.limit)
            return ChannelSession(sock, channel, command)
        except paramiko.ChannelException:
            raise ConnectionFailed("SSH session refused", "Check MaxSessions in the node's sshd_config.") from None
        except (OSError, EOFError, paramiko.SSHException):
            raise dropped() from None


def _connect(endpoint: Endpoint, timeout: float) -> socket.socket:
    sock = socket.create_connection((endpoint.address, endpoint.port), max(1, min(timeout, _CONNECT_TIMEOUT)))
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def _classify(problem: Exception, stderr: str, is_open: bool) -> ConnectionFailed:
    if isinstance(problem, paramiko.AuthenticationException):
        if not is_open:  # Paramiko says the same of a connection that broke during the login
            return dropped()
        advice = "Check network.ssh_user against the image, and ~/.ssh/authorized_keys on the node."
        return ConnectionFailed("SSH key denied", advice)
    if isinstance(problem, ConnectionRefusedError) or "Connection refused" in stderr:
        return ConnectionFailed("SSH connection refused", "The machine answers, but sshd does not: check its console.")
    if isinstance(problem, TimeoutError) or isinstance(problem.__context__, TimeoutError) or "timed out" in stderr:
        return ConnectionFailed("SSH timed out", "Nothing answers: check the firewall, the route and network.ssh_from.")
    if "protocol banner" in str(problem) and not stderr:
        advice = "sshd may be starting, or at its limit of connections: check MaxStartups and PerSourcePenalties."
        return ConnectionFailed("SSH connection closed before the login", advice)
    cause = stderr or str(problem) or type(problem).__name__
    return ConnectionFailed("SSH connection failed", f"The cause was: {cause}")
