"""A connection through a command, as OpenSSH's ProxyCommand makes one."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile

from muster.stacks.machines import Endpoint


class Proxy:
    """Runs the command on one end of a socket pair, which times out and closes where Paramiko's wrapper does not."""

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
