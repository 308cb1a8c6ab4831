"""A command in a pod, over the API server's WebSocket. Its input and output are one socket here."""

import base64
import contextlib
import json
import os
import select
import socket
import ssl
import threading

from wsproto import events
from wsproto.connection import Connection, ConnectionType
from wsproto.utilities import ProtocolError

from muster.stacks.kubernetes import names
from muster.stacks.kubernetes.api import Api

_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_CHUNK = 1 << 18
_BACKLOG = 1 << 20  # bytes that wait in each direction, before that side is no longer read
_KEPT_ERRORS = 4096
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class ExecStream:
    """One thread does all that goes over the connection, since TLS cannot be read and written by two at once."""

    def __init__(self, api: Api, pod: str, script: str) -> None:
        query = [("container", names.CONTAINER), *((stream, "true") for stream in ("stdin", "stdout", "stderr"))]
        query += (("command", word) for word in ("bash", "-pc", script))
        headers = {
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
            "Sec-WebSocket-Protocol": "v5.channel.k8s.io, v4.channel.k8s.io",
        }
        self._response = api.send("GET", f"{api.path('pods', pod)}/exec", params=query, headers=headers)
        self.socket, self._local = socket.socketpair()
        self._frames = Connection(ConnectionType.CLIENT)
        self._to_pod, self._from_pod = bytearray(), bytearray()
        self._channel: int | None = None  # of the message that is under way
        self._errors = self._status = b""
        self._has_ended = False
        threading.Thread(target=self._pump, daemon=True).start()

    @property
    def has_succeeded(self) -> bool:
        return b'"Success"' in self._status

    def close(self) -> str:
        """Ends the command's input, and returns why it failed, if it has."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.socket.close()
        said = "; ".join(self._errors.decode(errors="replace").splitlines()[-2:])
        with contextlib.suppress(ValueError):
            said = said or json.loads(self._status).get("message", "")
        return said

    def _pump(self) -> None:
        stream = self._response.extensions["network_stream"]
        remote = stream.get_extra_info("socket")
        # Any failure ends the stream, which is how its reader learns of it.
        with self._local, contextlib.closing(self._response), contextlib.suppress(Exception):
            self._receive(stream.read(_CHUNK))  # the server begins with an empty message, which httpx may hold
            remote.setblocking(False)
            self._local.setblocking(False)
            while self._from_pod or not self._has_ended:
                self._move(remote)

    def _move(self, remote: ssl.SSLSocket) -> None:
        """Moves what can be moved, and waits if that is nothing."""
        reads_remote = not self._has_ended and len(self._from_pod) < _BACKLOG
        reads_local = not self._has_ended and len(self._to_pod) < _BACKLOG
        has_read = False
        with contextlib.suppress(*_WOULD_BLOCK):
            if reads_local:
                if not (data := self._local.recv(_CHUNK)):
                    raise EOFError
                self._to_pod += self._frames.send(events.BytesMessage(bytes([_STDIN]) + data))
        try:
            with contextlib.suppress(*_WOULD_BLOCK):
                if reads_remote:
                    self._receive(remote.recv(_CHUNK))
                    has_read = True  # TLS may hold more, which no poll would show
            with contextlib.suppress(*_WOULD_BLOCK):
                if self._to_pod and not self._has_ended:
                    del self._to_pod[: remote.send(self._to_pod)]
        except (OSError, ProtocolError):
            self._has_ended = True
        with contextlib.suppress(*_WOULD_BLOCK):
            if self._from_pod:
                del self._from_pod[: self._local.send(self._from_pod)]
        if not has_read and (self._from_pod or not self._has_ended):
            self._wait(remote)

    def _wait(self, remote: ssl.SSLSocket) -> None:
        poller = select.poll()
        sides = [(self._local, self._to_pod, self._from_pod), (remote, self._from_pod, self._to_pod)]
        for side, filled, drained in sides[:1] if self._has_ended else sides:
            may_read = len(filled) < _BACKLOG and not self._has_ended
            if wanted := (select.POLLIN if may_read else 0) | (select.POLLOUT if drained else 0):
                poller.register(side, wanted)
        poller.poll()

    def _receive(self, data: bytes) -> None:
        self._frames.receive_data(data or None)
        for event in self._frames.events():
            if isinstance(event, events.Ping):
                self._to_pod += self._frames.send(event.response())
            elif isinstance(event, events.CloseConnection):
                self._has_ended = True
            elif isinstance(event, events.BytesMessage):
                self._take(bytes(event.data), is_last=event.message_finished)

    def _take(self, data: bytes, *, is_last: bool) -> None:
        if self._channel is None and data:
            self._channel, data = data[0], data[1:]
        if self._channel == _STDOUT:
            self._from_pod += data
        elif self._channel == _STDERR:
            self._errors = (self._errors + data)[-_KEPT_ERRORS:]
        elif self._channel == _STATUS:
            self._status += data
        if is_last:
            self._channel = None
