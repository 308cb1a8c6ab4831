"""One SSH connection, through Fabric. Errors are classified here, where they enter."""

import contextlib
import functools
import io
import logging
import socket
from typing import Any

import fabric
import paramiko

from muster.stacks.machines import Endpoint
from muster.stacks.transport.channel import ChannelSession
from muster.stacks.transport.link import SILENCE_TIMEOUT, ConnectionFailed, dropped
from muster.stacks.transport.proxy import Proxy
from muster.stacks.transport.timed_socket import TimedSocket

logging.getLogger("paramiko").addHandler(logging.NullHandler())

_CONNECT_TIMEOUT = 15
_LOGIN_TIMEOUT = 30
_FAST_CIPHER = "aes128-gcm@openssh.com"


@functools.lru_cache
def _parsed(private_key: str) -> paramiko.PKey:
    return paramiko.Ed25519Key.from_private_key(io.StringIO(private_key))


def _transport(*details: Any, **settings: Any) -> paramiko.Transport:
    transport = paramiko.Transport(*details, **settings)
    options = transport.get_security_options()
    options.ciphers = sorted(options.ciphers, key=lambda cipher: cipher != _FAST_CIPHER)
    return transport


class _PinnedKey(paramiko.MissingHostKeyPolicy):
    """Compares with the key that this machine first showed, whatever its address is today."""

    def __init__(self, pinned: str | None) -> None:
        self.key = pinned

    def missing_host_key(self, client: paramiko.SSHClient, hostname: str, key: paramiko.PKey) -> None:
        shown = f"{key.get_name()} {key.get_base64()}"
        if self.key not in (None, shown):
            advice = "Another machine may have this address. If the node was rebuilt, replace it with --replace."
            raise ConnectionFailed("SSH host key changed", advice, final=True)
        self.key = shown


class Connection:
    def __init__(
        self, endpoint: Endpoint, private_key: str, host_key: str | None, timeout: float, silence: int = SILENCE_TIMEOUT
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
        # An empty one, so that ~/.ssh/config and fabric.yaml do not steer muster. Threads cannot share it.
        config = fabric.Config(ssh_config=paramiko.SSHConfig(), lazy=True)
        self._fabric = fabric.Connection(endpoint.address, endpoint.user, endpoint.port, config, connect_kwargs=options)
        self._link: TimedSocket | None = None
        self._proxy = Proxy(endpoint) if endpoint.proxy_command else None
        policy = _PinnedKey(host_key)
        self._fabric.client.set_missing_host_key_policy(policy)
        try:
            connected = self._proxy.socket if self._proxy else _dial(endpoint, max(1, min(timeout, _CONNECT_TIMEOUT)))
            self._link = self._fabric.connect_kwargs["sock"] = TimedSocket(connected, silence)
            with self._link.waiting(banner_timeout + min(silence, _LOGIN_TIMEOUT)):
                self._fabric.open()
        except BaseException as problem:
            transport = self._fabric.client.get_transport()
            is_open = bool(transport and transport.is_active())
            said = self._proxy.close() if self._proxy else ""
            self.close()
            if isinstance(problem, OSError | EOFError | paramiko.SSHException):
                timed_out = self._link and self._link.timed_out
                raise _classified(TimeoutError() if timed_out else problem, said, is_open) from None
            raise
        self.host_key = policy.key

    def close(self) -> None:
        self._fabric.client.close()
        if self._link:
            self._link.close()
        if self._proxy:
            self._proxy.close()

    def start(self, command: str) -> ChannelSession:
        assert self._link
        return ChannelSession(self._link, self._open_session(self._link), command)

    def _open_session(self, link: TimedSocket) -> paramiko.Channel:
        transport = self._fabric.transport
        try:
            with link.waiting():
                # sshd frees a session a moment after its end, and until then MaxSessions counts it.
                with contextlib.suppress(paramiko.ChannelException):
                    return transport.open_session(timeout=link.limit)  # type: ignore[no-any-return]
                return transport.open_session(timeout=link.limit)  # type: ignore[no-any-return]
        except paramiko.ChannelException:
            raise ConnectionFailed("SSH session refused", "Check MaxSessions in the node's sshd_config.") from None
        except (OSError, EOFError, paramiko.SSHException):
            raise dropped() from None


def _dial(endpoint: Endpoint, timeout: float) -> socket.socket:
    link = socket.create_connection((endpoint.address, endpoint.port), timeout)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return link


def _classified(problem: Exception, proxy_said: str, is_open: bool) -> ConnectionFailed:
    if isinstance(problem, paramiko.AuthenticationException):
        if not is_open:  # Paramiko says the same of a link that broke during the login
            return dropped()
        return ConnectionFailed(
            "SSH key denied", "Check network.ssh_user against the image, and ~/.ssh/authorized_keys on the node."
        )
    if isinstance(problem, ConnectionRefusedError) or "Connection refused" in proxy_said:
        return ConnectionFailed("SSH connection refused", "The machine answers, but sshd does not: check its console.")
    if isinstance(problem, TimeoutError) or isinstance(problem.__context__, TimeoutError) or "timed out" in proxy_said:
        return ConnectionFailed("SSH timed out", "Nothing answers: check the firewall, the route and network.ssh_from.")
    if "protocol banner" in str(problem) and not proxy_said:
        advice = "sshd may be starting, or at its limit of connections: check MaxStartups and PerSourcePenalties."
        return ConnectionFailed("SSH connection closed before the login", advice)
    return ConnectionFailed(
        "SSH connection failed", f"The cause was: {proxy_said or str(problem) or type(problem).__name__}"
    )
