"""Lists a `.git` as a node is to have it: complete in itself, and without credentials."""

import contextlib
import os
import re
import stat
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath

from muster.engine.files import git_config
from muster.engine.files.credential_names import is_credential_name
from muster.engine.files.file_tree import (
    FOLDER,
    Entry,
    FileTree,
    digest_of,
    entry_holding,
    hash_of,
    stamp_of,
    starts_a_saved_plan,
)
from muster.engine.state.blobs import STORE_MARKER

LeftOut = Callable[[str, Collection[str], Collection[str]], set[str]]
"""Given a folder's prefix, its names and which of them are folders, returns the names that are not to be sent."""

_SHARED_BY_WORKTREES = {"config", "packed-refs", "shallow", "refs", "logs", "info", "hooks", "objects", "lfs"}
_OF_ONE_WORKTREE = ("logs/HEAD", "info/sparse-checkout", "refs/bisect", "refs/worktree", "refs/rewritten")
_LINKS_TO_OTHERS = {"commondir", "gitdir", "locked", "worktrees", "modules"}
# Git LFS names its objects as git does.
_OBJECT = re.compile(r"(^|/)objects/(pack/\w+-[0-9a-f]{40,}\.\w+|(\w\w/)+[0-9a-f]{38,})$")
_MAX_BYTES_HELD = 16 << 20


def git_folder_of(work_tree: Path) -> Path | None:
    """Returns where a work tree's `.git` leads, be that a folder, a link or a `gitdir:` file."""
    folder = work_tree / ".git"
    with contextlib.suppress(OSError, ValueError):
        if folder.is_file():
            folder = work_tree / _first_line(folder).removeprefix("gitdir: ")
        if (folder / "HEAD").is_file():
            return folder.resolve()
    return None


def common_folder_of(git_folder: Path) -> Path:
    """Returns the folder that a linked worktree shares with the main one."""
    pointer = git_folder / "commondir"
    return (git_folder / _first_line(pointer)).resolve() if pointer.is_file() else git_folder


def git_entries(work_tree: Path, source: Path, left_out: LeftOut) -> dict[str, Entry]:
    """Returns the entries of a work tree's `.git`, by their path from the work tree. `source` is what is synced."""
    reader, dot_git = _Reader(left_out), work_tree / ".git"
    folder = git_folder_of(work_tree)
    if folder is None or folder == dot_git:
        reader.add(".git", str(dot_git))
    elif folder.is_relative_to(source):  # so it goes too, but to another absolute path
        pointer = b"gitdir: " + os.fsencode(os.path.relpath(folder, work_tree)) + b"\n"
        reader.entries[".git"] = entry_holding(pointer, str(dot_git), dot_git.lstat())
    else:
        reader.add_from_elsewhere(folder)
    return reader.entries | unpacked_branch(reader.entries) if work_tree == source else reader.entries


class _Reader:
    def __init__(self, left_out: LeftOut) -> None:
        self.entries: dict[str, Entry] = {}
        self._left_out = left_out
        self._is_moved = False

    def add(self, path: str, source: str) -> None:
        with contextlib.suppress(FileNotFoundError):  # git may be removing files meanwhile
            status = os.lstat(source)
            if stat.S_ISDIR(status.st_mode):
                self._add_folder(path, source)
            elif stat.S_ISREG(status.st_mode):
                self._add_file(path, source, status)
            elif stat.S_ISLNK(status.st_mode) and (file_hash := hash_of(source, status)):
                self.entries[path] = Entry(source, file_hash, False, stamp_of(status))

    def add_from_elsewhere(self, own: Path) -> None:
        """Makes an ordinary `.git` of a submodule's folder, or of a worktree's and the one that it shares."""
        self._is_moved = True
        self._add_folder(".git", str(own), lambda name: name not in _LINKS_TO_OTHERS)
        if (common := common_folder_of(own)) == own:
            return
        own_entries, self.entries = self.entries, {}
        self._add_folder(".git", str(common), lambda name: name in _SHARED_BY_WORKTREES)
        not_shared = tuple(f".git/{path}/" for path in _OF_ONE_WORKTREE)
        shared = {path: entry for path, entry in self.entries.items() if not f"{path}/".startswith(not_shared)}
        self.entries = shared | own_entries

    def _add_folder(self, path: str, source: str, is_wanted: Callable[[str], object] = bool) -> None:
        with os.scandir(source) as listing:
            items = {item.name: item for item in listing}
        if STORE_MARKER in items:
            return
        self.entries[path] = Entry(source, FOLDER, False, stamp_of(os.lstat(source)))
        folders = {name for name, item in items.items() if item.is_dir(follow_symlinks=False)}
        names = items.keys() - self._left_out(f"{path}/", items, folders)
        # Objects come last, so that those of a commit that is made meanwhile are there if its ref is.
        for name in sorted(filter(is_wanted, names), key=lambda name: (name == "objects", name)):
            if name == "objects" and "HEAD" in items and items[name].is_dir():
                self._add_objects(f"{path}/objects", Path(source, name).resolve())
            elif not (name.endswith(".lock") or ("HEAD" in items and "/refs/" not in path and _is_login(name))):
                self.add(f"{path}/{name}", items[name].path)

    def _add_objects(self, path: str, own: Path) -> None:
        """Adds a folder of objects, with those of its alternates as if they were the repository's own."""
        alternates = _alternates(own)
        for alternate in alternates:
            self._add_folder(path, str(alternate), re.compile("pack|[0-9a-f]{2}").fullmatch)
        # What `info` says, and an index of several packs, hold only for the folders as they were.
        self._add_folder(path, str(own), lambda name: not (alternates and name == "info"))
        if alternates:
            self.entries.pop(f"{path}/pack/multi-pack-index", None)

    def _add_file(self, path: str, source: str, status: os.stat_result) -> None:
        """Adds a file. All but objects and large files are held in memory, so that what was checked is sent."""
        if _OBJECT.search(path):  # named by its content, so it need not be read
            self.entries[path] = Entry(source, f"file:{status.st_size}", False, stamp_of(status))
        elif status.st_size > _MAX_BYTES_HELD and not _may_hold_urls(path):
            if file_hash := hash_of(source, status):
                self.entries[path] = Entry(source, file_hash, False, stamp_of(status))
        elif not starts_a_saved_plan(content := Path(source).read_bytes()):
            content = git_config.without_credentials(content)
            if path.endswith(("/config", "/config.worktree")) and not re.search("/(refs|hooks)/", path):
                content = git_config.without_local_paths(content, is_moved=self._is_moved)
            self.entries[path] = entry_holding(content, source, status)


def without_credentials(path: str, entry: Entry) -> Entry | None:
    """Returns what to send in place of a git folder's file that was listed as it is, if it holds credentials."""
    if not (entry.hash.startswith(("file:", "program:")) and _may_hold_urls(path)):
        return None
    source = Path(entry.source)
    content = source.read_bytes()
    cleaned = git_config.without_credentials(content)
    return None if cleaned == content else entry_holding(cleaned, entry.source, source.stat())


def _may_hold_urls(path: str) -> bool:
    """Whether git itself writes remotes' addresses to this file of a git folder."""
    is_log = "/logs/" in path and not _OBJECT.search(path)
    return is_log or path.endswith(("/config", "/config.worktree", "/FETCH_HEAD"))


def _is_login(name: str) -> bool:
    return is_credential_name(name) or "cookie" in name.lower() or name == "git-crypt"


def _alternates(objects: Path) -> list[Path]:
    """Returns the folders of objects that this one uses through git's alternates, directly or not."""
    found = [objects]
    for folder in found:
        if (listing := folder / "info/alternates").is_file():
            for line in os.fsdecode(listing.read_bytes()).splitlines():
                alternate = (folder / line.strip('"')).resolve()
                if not line.startswith("#") and alternate.is_dir() and alternate not in found:
                    found.append(alternate)
    return found[1:]


def _first_line(file: Path) -> str:
    with file.open("rb") as stream:
        return os.fsdecode(stream.readline(8192).rstrip(b"\r\n"))


def head_paths(tree: FileTree) -> list[str]:
    """Returns the paths of `HEAD` and of its branch, for each mount that is a repository."""
    paths = []
    for root in tree.roots:
        paths.append(head := f"{root}/.git/HEAD")
        if branch := _branch_in(tree.entries.get(head)):
            paths.append(f"{root}/.git/{branch}")
    return [path for path in paths if path in tree.entries]


def unpacked_branch(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Returns the entries that give the current branch a file of its own, if it is only in `packed-refs`.

    A commit on the node makes such a file, which would hide the packed one.
    """
    branch, packed = _branch_in(entries.get(".git/HEAD")), entries.get(".git/packed-refs")
    if not (branch and packed) or f".git/{branch}" in entries:
        return {}
    line = re.search(rb"^([0-9a-f]+) %s$" % re.escape(os.fsencode(branch)), packed.content or b"", re.MULTILINE)
    if not line:
        return {}
    content = line[1] + b"\n"
    file = Entry(packed.source, "file:" + digest_of(content), packed.counts, packed.stamp, content)
    folders = (str(folder) for folder in PurePosixPath(".git", branch).parents[:-1])
    return {folder: entries.get(folder, entries[".git"]) for folder in folders} | {f".git/{branch}": file}


def _branch_in(head: Entry | None) -> str | None:
    text = os.fsdecode(head.content or b"") if head else ""
    return text.removeprefix("ref: ").strip() if text.startswith("ref: refs/") else None
