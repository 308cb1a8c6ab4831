"""The way to a node's sshd: through the login node's forwarding or, where that is closed, through a step of the job.

As a program it is OpenSSH's ProxyCommand: `tunnel SITE JOB ADDRESS PORT`.
"""

import contextlib
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import msgspec

from muster.schemas.diagnostics import MusterError, error
from muster.stacks.errors import CloudError
from muster.stacks.machines import Site
from muster.stacks.slurm import login_node
from muster.stacks.slurm.login_node import LoginNode
from muster.stacks.transport import proxy_command

_FORWARDING_TIMEOUT, _STEP_TIMEOUT = 5, 60
_GREETING = b"SSH-2.0-"
# Whichever side closes first ends the step.
_RELAY = 'exec 3<>"/dev/tcp/$0/$1" 4<&0 || exit; { cat <&4 >&3; kill $$; } & exec cat <&3'
_not_forwarding: set[str] = set()


class ProgramTunnel:
    """A local program whose input and output lead to an sshd."""

    def __init__(self, words: Sequence[str]) -> None:
        self.socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the program)
        with theirs:
            end = theirs.fileno()
            self._program = subprocess.Popen(words, stdin=end, stdout=end, stderr=self._errors, start_new_session=True)

    def is_greeted(self, timeout: float) -> bool:
        """Waits for the server's first line, and drops what the user's shell has printed before it."""
        self.socket.settimeout(timeout)
        with contextlib.suppress(OSError):
            while seen := self.socket.recv(len(_GREETING), socket.MSG_PEEK):
                if seen == _GREETING:
                    self.socket.settimeout(None)
                    return True
                if not _GREETING.startswith(seen):
                    self.socket.recv(1)
                elif self._program.poll() is not None:
                    break
        return False

    def close(self) -> str:
        self.socket.close()
        self._program.kill()
        self._program.wait()
        self._errors.seek(0)
        return "; ".join(self._errors.read().decode(errors="replace").splitlines()[-2:])


def open_tunnel(login: LoginNode, job: str, address: str, port: int) -> ProgramTunnel:
    if login.ssh and login.host not in _not_forwarding:
        target = f"[{address}]:{port}"
        if (tunnel := ProgramTunnel(login.ssh.session_command("-W", target))).is_greeted(_FORWARDING_TIMEOUT):
            return tunnel
        tunnel.close()
    step = ["--overlap", "--nodes=1", "--ntasks=1", "--unbuffered", "--mpi=none", "--job-name=muster-relay"]
    srun = [*login.call("srun_command").lines, f"--jobid={job}", *step, "bash", "-c", _RELAY, address, str(port)]
    if (tunnel := ProgramTunnel([*login.words, shlex.join(srun)])).is_greeted(_STEP_TIMEOUT):
        _not_forwarding.add(login.host)
        return tunnel
    detail = f"Neither forwarding nor srun leads from {login.title} to {address}:{port}. {tunnel.close()}"
    raise CloudError("transient", error("Cannot reach the node", detail.strip(), "Run the command again."))


def command(site: Site, job: str, address: str, port: int) -> list[str]:
    return [sys.executable, "-P", "-m", __name__, msgspec.json.encode(site).decode(), job, address, str(port)]


def _serve(site: str, job: str, address: str, port: str) -> None:
    tunnel = open_tunnel(login_node.of(msgspec.json.decode(site, type=Site)), job, address, int(port))
    with contextlib.closing(tunnel):
        proxy_command.relay(tunnel)


if __name__ == "__main__":
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # ssh sends it as it ends, and there is a connection to close
    try:
        _serve(*sys.argv[1:])
    except MusterError as problem:
        sys.exit(f"muster: {problem}")
