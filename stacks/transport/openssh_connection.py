"""One SSH connection through the user's own OpenSSH client: a master, and a session of it for each command."""

import contextlib
import os
import selectors
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from muster.schemas.diagnostics import MusterError
from muster.stacks import retry
from muster.stacks.machines import SshRoute
from muster.stacks.transport import ssh_client, ssh_login
from muster.stacks.transport.link import CHUNK, POLL, SILENCE_TIMEOUT, ConnectionFailed, Sink, dropped

# Kills the master and its proxies when the master exits or our pipe closes, and so also when muster is killed.
_WATCHDOG = '{ "$@" </dev/null; kill 0; } & read -r line; kill 0'
_LOGIN_TIMEOUT = 30  # beyond the silence that any connection is allowed
_MAX_FOLDER_LENGTH = 60  # a socket's path has about 100 bytes, of which ssh needs 17


class OpenSshConnection:
    host_key = None  # the user's known_hosts decides, and muster pins nothing

    def __init__(self, route: SshRoute, timeout: float, silence: int = SILENCE_TIMEOUT) -> None:
        self._silence = silence
        is_too_long = len(os.fsencode(tempfile.gettempdir())) > _MAX_FOLDER_LENGTH
        self._folder = tempfile.TemporaryDirectory(prefix="muster-", dir="/tmp" if is_too_long else None)
        self._socket = Path(self._folder.name, "master")
        self._master: subprocess.Popen[bytes] | None = None
        try:
            self._login = ssh_login.Login(route, self._socket.parent, min(timeout, ssh_login.CONNECT_TIMEOUT))
            self._open()
        except BaseException as problem:
            self.close()
            if isinstance(problem, MusterError):
                why = problem.diagnostics[0]
                raise ConnectionFailed(why.summary, f"{why.fix} {why.detail}", final=True) from None
            raise

    def _open(self) -> None:
        log = self._socket.with_name("log")
        with log.open("wb") as stderr:
            self._master = master = subprocess.Popen(
                ["/bin/sh", "-c", _WATCHDOG, "sh", *self._command("-M", "-N")],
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

    def _command(self, *options: str) -> list[str]:
        return self._login.command("-S", str(self._socket).replace("%", "%%"), *options)

    def close(self) -> None:
        if master := self._master:
            assert master.stdin
            master.stdin.close()
            master.wait()
        self._folder.cleanup()

    def start(self, command: str) -> "_Session":
        # Without its master a session would connect by itself, which this proxy prevents.
        return _Session([*self._command("-o", "ProxyCommand=false"), command], self._silence)


class _Session:
    def __init__(self, words: list[str], silence: int) -> None:
        pipe, self._silence = subprocess.PIPE, silence
        self._ssh = subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, start_new_session=True)

    @property
    def has_ended(self) -> bool:
        return self._ssh.poll() is not None

    def exchange(
        self, chunks: Iterable[bytes], on_stdout: Sink, on_stderr: Sink, is_over: Callable[[], bool], *, last: bool
    ) -> None:
        ssh, waiting, last_activity = self._ssh, selectors.PollSelector(), time.monotonic()
        assert ssh.stdin and ssh.stdout and ssh.stderr
        writes = _writes(ssh.stdin.fileno(), chunks)
        waiting.register(ssh.stdin, selectors.EVENT_WRITE)
        waiting.register(ssh.stdout, selectors.EVENT_READ, on_stdout)
        waiting.register(ssh.stderr, selectors.EVENT_READ, on_stderr)
        while any(key.data for key in waiting.get_map().values()):
            if is_over():
                return
            if not (ready := waiting.select(POLL)) and time.monotonic() - last_activity > self._silence:
                raise dropped()
            for key, _ in ready:
                if key.data and (data := os.read(key.fd, CHUNK)):
                    key.data(data)
                elif key.data or next(writes, None) is None:
                    waiting.unregister(key.fd)
                    if last and not key.data:
                        ssh.stdin.close()
                last_activity = time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            if ssh.wait(self._silence) != ssh_login.FAILED:
                return
        raise dropped()

    def close(self) -> None:
        with self._ssh:
            self._ssh.kill()


def _writes(pipe: int, chunks: Iterable[bytes]) -> Iterator[int]:
    """Writes the chunks without blocking: each step writes what the pipe has room for."""
    os.set_blocking(pipe, False)
    with contextlib.suppress(BrokenPipeError):
        for data in chunks:
            while data:
                yield (written := os.write(pipe, data))
                data = data[written:]
