"""A workdir that comes from git."""

from __future__ import annotations

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Mapping, Sequence

from . import footprint, programs
from .context import NODE
from .files import locked
from .messages import Refused, message, remote

_MARK = "muster.checkout"  # in the configuration of a repository that muster made
_FETCH = "git fetch -q --force --tags origin && git remote set-head origin -a"
_NO_PROMPTS = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_SSH_COMMAND": "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new",
}


@message
@dataclass(frozen=True)
class Comparison:
    """A commit's files, and the node's that differ from them or are in their way. Paths are from the folder."""

    tracked: list[str]
    differing: list[str]


class _Git:
    def __init__(self, folder: str, variables: Mapping[str, str] | None = None) -> None:
        self.folder, self._variables = Path(folder), variables

    def attempt(self, *words: str, stdin: bytes = b"") -> programs.Finished:
        return programs.run("git", *words, stdin=stdin, cwd=self.folder, variables=self._variables, is_slow=True)

    def run(self, *words: str, stdin: bytes = b"") -> programs.Finished:
        return self.attempt(*words, stdin=stdin).require(f"git failed in {self.folder}")

    def names(self, *words: str) -> list[str]:
        return os.fsdecode(self.run(*words, "-z").stdout).split("\0")[:-1]

    def resolve(self, revision: str) -> str:
        found = self.attempt("rev-parse", "-q", "--verify", "--end-of-options", revision)
        return found.text if found.ok else ""

    def is_repository(self) -> bool:
        return (self.folder / ".git").exists()

    def is_ours(self) -> bool:
        return self.is_repository() and bool(self.attempt("config", _MARK).text)


@remote
def fetch(folder: str, url: str, ref: str, basic_credentials: str, ssh_key: str) -> str:
    """Returns the commit that the ref names, or else the remote's HEAD. No file of the workdir changes."""
    if not programs.find("git"):
        raise Refused("A workdir from git needs git on the node.")
    git = _Git(folder)
    git.folder.mkdir(parents=True, exist_ok=True)
    if not git.is_ours():
        if git.is_repository() and footprint.PLACED.exists():  # a static host, where it may hold its owner's work
            raise Refused(f"{folder} is a repository that muster did not make. Move it away.")
        git.run("init", "-q", ".")
        git.run("config", _MARK, "begun")
    git.run("config", "remote.origin.url", url)
    git.run("config", "remote.origin.fetch", "+refs/heads/*:refs/remotes/origin/*")
    _fetch_origin(git.folder, url, basic_credentials, ssh_key)
    if commit := git.resolve(f"origin/{ref or 'HEAD'}^{{commit}}") or git.resolve(f"{ref}^{{commit}}"):
        return commit
    raise Refused(f"{url} has no branch, tag or commit called {ref}.")


def _fetch_origin(folder: Path, url: str, basic_credentials: str, ssh_key: str) -> None:
    """Keeps the credentials off the disk, and out of the list of processes."""
    variables = dict(_NO_PROMPTS)
    if basic_credentials:
        header = f"Authorization: Basic {basic_credentials}"
        variables.update(GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0=f"http.{url}.extraHeader", GIT_CONFIG_VALUE_0=header)
    words = ["ssh-agent", "sh", "-c", f"ssh-add -q - && {_FETCH}"] if ssh_key else ["sh", "-c", _FETCH]
    done = programs.run(*words, stdin=f"{ssh_key}\n".encode(), cwd=folder, variables=variables, is_slow=True)
    if not done.ok:
        fix = "For a private repository, set GIT_TOKEN or GIT_SSH_KEY_PATH where you apply."
        raise Refused(f"{done.complaint}\nCannot fetch {url}. {fix}")


@remote
def compare(folder: str, commit: str) -> Comparison:
    """Finds the files that checking the commit out would replace. It leaves the repository's own index alone."""
    index = NODE / f"index.{os.urandom(4).hex()}"
    git = _Git(folder, {"GIT_INDEX_FILE": str(index)})
    if not (git.is_ours() and git.resolve(commit)):
        return Comparison([], [])
    diff = ("-c", "core.fileMode=false", "-c", "diff.autoRefreshIndex=true", "diff", "--name-only")
    try:
        git.run("read-tree", commit)
        differing = git.names(*diff, "--ignore-submodules", "--diff-filter=MT")
        differing += git.names("ls-files", "--killed")  # where the commit has a folder
        for name in git.names(*diff, "--ignore-submodules", "--diff-filter=D"):  # it may have become a folder
            differing += [str(path.relative_to(git.folder)) for path in _files_in(git.folder / name)]
        return Comparison(git.names("ls-files"), differing)
    finally:
        index.unlink(missing_ok=True)


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _files_in(folder: Path) -> list[Path]:
    if not _is_folder(folder):
        return []
    found = (Path(parent, name) for parent, folders, files in os.walk(folder) for name in (*folders, *files))
    return [path for path in found if not _is_folder(path)]


@remote
def check_out(folder: str, commit: str, spared: list[str], mounts: list[str], volumes: Sequence[str] = ()) -> None:
    """Files that git does not track stay, as do the spared ones, mounts and volumes. Paths are from the folder."""
    git = _Git(folder)
    aside = git.folder / ".git/muster-mounts"  # where a try that was cut off finds them again
    with locked(NODE / "checkout.lock"):  # a call whose connection dropped may still be at work
        if git.resolve("HEAD"):
            git.run("reset", "-q")  # what was only staged would go
        _update_index(git, "--force-remove", [*spared, *_hidden(git, volumes)])
        mounts = [mount for mount in mounts if not _overlaps(mount, volumes)]  # which cannot be moved
        for mount in mounts:
            if os.path.lexists(git.folder / mount) and not os.path.lexists(aside / mount):
                _move(git.folder / mount, aside / mount)
        try:
            if volumes:
                _check_out_around(git, commit, volumes)
            else:
                git.run("checkout", "-q", "--force", "--detach", commit)
        finally:
            for mount in mounts:
                if os.path.lexists(aside / mount):
                    _move(aside / mount, git.folder / mount)
        git.run("config", _MARK, "done")


def _check_out_around(git: _Git, commit: str, volumes: Sequence[str]) -> None:
    """Checks out all but what the volumes hide. A sparse checkout would delete their files that the commit has too."""
    index = NODE / "index.without-volumes"
    draft = _Git(str(git.folder), {"GIT_INDEX_FILE": str(index)})
    draft.run("read-tree", commit)
    hidden = _hidden(draft, volumes)
    _update_index(draft, "--force-remove", hidden)
    git.run("read-tree", "--reset", "-u", draft.run("write-tree").text.strip())
    index.unlink()
    git.run("update-ref", "--no-deref", "HEAD", commit)
    git.run("reset", "-q")
    _update_index(git, "--skip-worktree", hidden)  # so that `git status` is clean


def _hidden(git: _Git, volumes: Sequence[str]) -> list[str]:
    return [name for name in git.names("ls-files") if _overlaps(name, volumes)] if volumes else []


def _overlaps(path: str, volumes: Sequence[str]) -> bool:
    return any(f"{path}/".startswith(f"{volume}/") or volume.startswith(f"{path}/") for volume in volumes)


def _update_index(git: _Git, option: str, names: list[str]) -> None:
    git.run("update-index", option, "-z", "--stdin", stdin=os.fsencode("\0".join([*names, ""])))


def _move(source: Path, target: Path) -> None:
    if _is_folder(target):
        shutil.rmtree(target)
    else:
        target.unlink(missing_ok=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)
