"""Joins a tunnel to standard input and output, for a program that OpenSSH runs as its ProxyCommand."""

import contextlib
import os
import socket
import threading

from muster.stacks.transport.link import CHUNK, Tunnel


def relay(tunnel: Tunnel) -> None:
    """Copies both ways until the far end or the output closes."""

    def send_input() -> None:
        with contextlib.suppress(OSError):
            while data := os.read(0, CHUNK):
                tunnel.socket.sendall(data)
            tunnel.socket.shutdown(socket.SHUT_RDWR)

    threading.Thread(target=send_input, daemon=True).start()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as output:
        while data := tunnel.socket.recv(CHUNK):
            output.write(data)
            output.flush()
