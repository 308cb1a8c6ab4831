"""A TCP proxy on loopback that is as slow, and as unreliable, as it is told to be."""

import contextlib
import math
import queue
import socket
import struct
import threading
import time
from dataclasses import dataclass

_CHUNK = 1 << 16
_IN_FLIGHT = 64  # chunks


@dataclass
class Fault:
    """Strikes once `after` more bytes have gone `up` to the target, or `down` from it."""

    kind: str  # reset, hang_up or stall
    direction: str
    after: int


class FaultyLink:
    """All settings may change at any time. `round_trip` is in seconds, and `bandwidth` in bytes a second each way.

    `faults` strike one after another, each on the connection that carries its byte. A stalled connection takes in no
    more than the buffers hold, and never says that the other end has closed.
    """

    def __init__(self, target, *, round_trip=0.0, bandwidth=math.inf, banner_delay=0.0, at=("127.0.0.1", 0)):
        self.target, self.round_trip, self.bandwidth, self.banner_delay = target, round_trip, bandwidth, banner_delay
        self.faults, self.struck, self.connections = [], 0, []
        self.is_dead = False  # so that new connections are stalled from the start
        self._listener = socket.create_server(at)
        self.address, self.port = self._listener.getsockname()
        self._striking = threading.Lock()
        _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        self.close()

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def reset(self):
        for connection in self.connections:
            connection.reset()

    def stall(self):
        for connection in self.connections:
            connection.stall()

    def resume(self):
        for connection in self.connections:
            connection.flowing.set()

    def next_fault(self, direction, size):
        """The fault that these bytes bring about, if any."""
        with self._striking:
            if not self.faults or self.faults[0].direction != direction:
                return None
            if self.faults[0].after >= size:
                self.faults[0].after -= size
                return None
            self.struck += 1
            return self.faults.pop(0)

    def _accept(self):
        with contextlib.suppress(OSError):
            while client := self._listener.accept()[0]:
                try:
                    self.connections.append(_Connection(self, client, socket.create_connection(self.target)))
                except OSError:
                    client.close()


class _Connection:
    def __init__(self, link, client, server):
        self._link, self._ends = link, (client, server)
        self.flowing = threading.Event()
        if not link.is_dead:
            self.flowing.set()
        for direction, source, sink, delay in (("up", client, server, 0), ("down", server, client, link.banner_delay)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            wire = queue.Queue(_IN_FLIGHT)
            _start(self._read, source, wire)
            _start(self._write, direction, wire, sink, delay)

    def reset(self):
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                end.shutdown(socket.SHUT_RD)  # wakes its reader, and sends nothing
            end.close()
        self.flowing.set()

    def hang_up(self):
        for end in self._ends:
            end.shutdown(socket.SHUT_WR)

    def stall(self):
        self.flowing.clear()

    def _read(self, source, wire):
        with contextlib.suppress(OSError):
            while data := source.recv(_CHUNK):
                wire.put((time.monotonic() + self._link.round_trip / 2, data))
        wire.put((0, b""))

    def _write(self, direction, wire, sink, delay):
        time.sleep(delay)
        free_at = 0
        while (packet := wire.get())[1]:
            due, data = packet
            free_at = max(due, free_at) + len(data) / self._link.bandwidth
            time.sleep(max(0, free_at - time.monotonic()))
            self.flowing.wait()
            with contextlib.suppress(OSError):
                if sink.fileno() >= 0 and (fault := self._link.next_fault(direction, len(data))):
                    sink.sendall(data[: fault.after])
                    data = data[fault.after :]
                    getattr(self, fault.kind)()
                    self.flowing.wait()
                sink.sendall(data)
        self.flowing.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


def _start(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()
