"""Copies a folder's content to or from a node, as a tar stream over OpenSSH. Links are followed, as scp does.

scp cannot fill a folder that exists in every version, and cannot replace a read-only file, such as git's objects.
"""

import contextlib
import os
import shlex
import shutil
import stat
import subprocess
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO

from muster.schemas.diagnostics import failure

_START = b"muster-folder\n"  # a login's own files may print before it
_NO_FOLDER = 77
_BUFFER = 1 << 20


def upload(ssh: Sequence[str], source: Path, target: str) -> None:
    """Fills the node's folder `target`, which is made if need be. `ssh` is the command that logs in."""
    mode = stat.S_IMODE(source.stat().st_mode) & 0o777 | 0o700
    # Without that option GNU tar would put a folder in the place of a link to one.
    script = (
        f'{{ [[ -d $0 ]] || mkdir -p -m {mode:o} -- "$0"; }} && cd -- "$0" || exit; keep=--keep-directory-symlink; '
        "tar $keep --version >/dev/null 2>&1 || keep=; exec tar $keep -xpof -"
    )
    unreadable: list[OSError] = []
    with _running(ssh, script, target, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as login:
        assert login.stdin
        with (
            contextlib.suppress(BrokenPipeError),  # its status tells why
            login.stdin,
            tarfile.open(fileobj=login.stdin, mode="w|", dereference=True, bufsize=_BUFFER) as archive,
        ):
            _add(archive, source, source, unreadable)
    if login.returncode:
        raise failure("Cannot copy", "The node did not take all of it, for the reason above.", "Check the target.")
    if unreadable:
        detail = f"{unreadable[0].filename}: {unreadable[0].strerror}."
        raise failure("Cannot copy", detail, "The other files were copied.")


def download(ssh: Sequence[str], source: str, target: Path) -> bool:
    """Fills the local folder `target`. Returns False, having done nothing, if `source` is not a folder."""
    script = f'[[ -d $0 ]] || exit {_NO_FOLDER}; cd -- "$0" && echo {_START.decode().strip()} && exec tar -chf - .'
    is_whole = False
    with _running(ssh, script, source, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as login:
        assert login.stdout
        if any(line.endswith(_START) for line in login.stdout):
            with contextlib.suppress(tarfile.ReadError):
                _extract(login.stdout, target)
                is_whole = True
            login.stdout.read()
    if login.returncode == _NO_FOLDER:
        return False
    if login.returncode or not is_whole:
        raise failure("Cannot copy", "Not all of the folder arrived, for the reason above.", "Copy it again.")
    return True


@contextlib.contextmanager
def _running(ssh: Sequence[str], script: str, path: str, stdin: int, stdout: int) -> Iterator[subprocess.Popen[bytes]]:
    command = shlex.join(["bash", "--norc", "-c", script, path if path.startswith("/") else f"./{path}"])
    with subprocess.Popen([*ssh, command], stdin=stdin, stdout=stdout) as login:
        try:
            yield login
        except BaseException:
            login.terminate()
            raise


def _add(archive: tarfile.TarFile, folder: Path, root: Path, unreadable: list[OSError]) -> None:
    for path in sorted(folder.iterdir()):
        try:
            archive.add(path, str(path.relative_to(root)), recursive=False)
            if path.is_dir():
                _add(archive, path, root, unreadable)
        except OSError as problem:
            if not problem.filename:  # it is the stream that has broken
                raise
            unreadable.append(problem)


def _extract(stream: IO[bytes], target: Path) -> None:
    """Writes only files and folders, and only by names that stay inside the target."""
    with tarfile.open(fileobj=stream, mode="r|", bufsize=_BUFFER) as archive:
        for member in archive:
            path = _inside(target, member.name)
            if member.isdir() and path.is_file():
                raise failure("Cannot copy", f"{path} is a file here, and a folder on the node.", "Move it away.")
            if member.isdir():
                path.mkdir(member.mode & 0o777 | 0o700, parents=True, exist_ok=True)
            elif member.islnk():  # tar sends a file that has several names once
                with _inside(target, member.linkname).open("rb") as first:
                    _replace(path, first, member)
            elif member.isfile() and (content := archive.extractfile(member)):
                _replace(path, content, member)


def _inside(target: Path, name: str) -> Path:
    if name.startswith("/") or ".." in PurePosixPath(name).parts:
        raise failure("Cannot copy", f"The node sent {name!r}, which is not inside the folder.")
    return target / name


def _replace(path: Path, content: IO[bytes], member: tarfile.TarInfo) -> None:
    """Keeps the old file until the new one is whole."""
    draft = path.with_name(f".muster-{os.urandom(8).hex()}.part")
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            shutil.copyfileobj(content, file, _BUFFER)
        draft.chmod(member.mode & 0o777)
        os.utime(draft, (member.mtime, member.mtime))
        draft.replace(path)
    except IsADirectoryError:
        raise failure("Cannot copy", f"{path} is a folder here, and a file on the node.", "Move it away.") from None
    finally:
        draft.unlink(missing_ok=True)
