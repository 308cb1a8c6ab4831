"""One SSH connection through the user's own OpenSSH client: a master, and a session of it for each command."""

import contextlib
import os
import socket
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from muster.schemas.diagnostics import MusterError
from muster.stacks import retry
from muster.stacks.machines import SshRoute
from muster.stacks.transport import ssh_client, ssh_login
from muster.stacks.transport.link import CHUNK, SILENCE_TIMEOUT, ConnectionFailed

# Kills the master and its proxies when the master exits or our pipe closes, and so also when muster is killed.
_WATCHDOG = '{ "$@" </dev/null; kill 0; } & read -r line; kill 0'
_LOGIN_TIMEOUT = 30  # beyond the silence that any connection is allowed
_MAX_FOLDER_LENGTH = 60  # a socket's path has about 100 bytes, of which ssh needs 17


class OpenSshConnection:
    """`file` stands in for ~/.ssh/config. The first of the user's `masters` that is alive is used, and left open."""

    host_key = None  # the user's known_hosts decides, and muster pins nothing

    def __init__(
        self,
        route: SshRoute,
        timeout: float,
        silence: int = SILENCE_TIMEOUT,
        file: Path | None = None,
        masters: Sequence[str] = (),
    ) -> None:
        self._silence = silence
        is_too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_FOLDER_LENGTH
        self._folder = tempfile.TemporaryDirectory(prefix="muster-", dir="/tmp" if is_too_long else None)
        self._socket = Path(self._folder.name, "master")
        self._master: subprocess.Popen[bytes] | None = None
        try:
            self._login = ssh_login.Login(route, self._socket.parent, min(timeout, ssh_login.CONNECT_TIMEOUT), file)
            if alive := next(filter(self._is_alive, map(Path, masters)), None):
                self._socket = alive
            else:
                self._open()
        except BaseException as problem:
            self.close()
            if isinstance(problem, MusterError):
                why = problem.diagnostics[0]
                raise ConnectionFailed(why.summary, f"{why.fix} {why.detail}", final=True) from None
            raise

    def _is_alive(self, master: Path) -> bool:
        return not ssh_client.run(self._command(master, "-O", "check")).returncode

    def _open(self) -> None:
        log = self._socket.with_name("log")
        with log.open("wb") as stderr:
            self._master = master = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "sh", *self._command(self._socket, "-M", "-N")],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=stderr,
                env=ssh_client.environment(),
                start_new_session=True,
            )
        for _ in retry.poll(0.01, self._silence + _LOGIN_TIMEOUT):
            if self._socket.exists():
                return
            if master.poll() is not None:
                break
        raise self._login.classify(log.read_text(errors="replace") or "The login timed out.")

    def _command(self, master: Path, *options: str) -> list[str]:
        return self._login.command("-S", str(master).replace("%", "%%"), *options)

    def session_command(self, *options: str) -> list[str]:
        """Returns the words of an ssh that goes through this connection."""
        # Without its master a session would connect by itself, which this proxy prevents.
        return self._command(self._socket, "-o", "ProxyCommand=false", *options)

    def close(self) -> None:
        if master := self._master:
            assert master.stdin
            master.stdin.close()
            master.wait()
        self._folder.cleanup()

    def start(self, command: str) -> "ProgramSession":
        return ProgramSession([*self.session_command(), command])


class ProgramSession:
    """A command run by a local program. Its input and output are one socket, whose shutdown wakes both threads."""

    def __init__(self, words: list[str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the session)
        self._has_ended = False
        with theirs:
            end = theirs.fileno()
            self._ssh = subprocess.Popen(words, stdin=end, stdout=end, stderr=self._errors, start_new_session=True)

    def read(self) -> bytes:
        data = b""
        with contextlib.suppress(ConnectionResetError):  # it has left some input unread
            data = self._socket.recv(CHUNK)
        self._has_ended = not data
        return data

    def write(self, data: bytes) -> None:
        self._socket.sendall(data)

    def close(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._ssh.wait(1 if self._has_ended else 0)
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._ssh.kill()
        self._ssh.wait()

    def complaint(self, printed: bytes) -> bytes:
        if not 0 <= self._ssh.wait() < ssh_login.FAILED:
            return b""
        self._errors.seek(0)
        return printed + self._errors.read() or b"nothing"
