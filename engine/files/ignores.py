"""Ignore lists: those that leave a source folder's files out of a sync, and all of git's, which need no git to read."""

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from muster.engine.files.git_config import config_lines
from muster.engine.files.git_folders import common_folder_of, git_folder_of
from muster.schemas.patterns import Patterns
from muster.schemas.spec import Mount

_Layers = tuple[tuple[Path, Patterns], ...]  # each list with the folder that it starts from; a later one wins
_MAX_INCLUDE_DEPTH = 10


class IgnoreRules(Struct, frozen=True):
    file_names: tuple[str, ...]
    excluded: Patterns
    layers: tuple[tuple[str, Patterns], ...] = ()  # outermost first, each with its folder's prefix
    not_utf8: list[Path] = []  # shared with the rules that are derived from these

    @classmethod
    def for_source(cls, source: Path, mount: Mount) -> "IgnoreRules":
        # To rsync, unlike git, only a leading slash ties a pattern to the top.
        excluded = Patterns(line if line.startswith(("/", "**/")) else f"**/{line}" for line in mount.excludes)
        if mount.ignore_files is not None:
            return cls(mount.ignore_files, excluded)
        if (source / ".skyignore").is_file():
            return cls((".skyignore",), excluded)
        return cls((".gitignore",), excluded)._with_file(f"{source}/.git/info/exclude", "")

    def inside(self, folder: str, prefix: str) -> "IgnoreRules":
        rules = self
        for name in self.file_names:
            rules = rules._with_file(os.path.join(folder, name), prefix)  # noqa: PTH118 (a Path costs more than a stat)
        return rules

    def inside_git(self) -> "IgnoreRules":
        return replace(self, file_names=(), layers=())

    def _with_file(self, path: str, prefix: str) -> "IgnoreRules":
        if not os.path.isfile(path):  # noqa: PTH113
            return self
        text = Path(path).read_text("utf-8-sig", errors="surrogateescape")
        if "\0" in text:
            self.not_utf8.append(Path(path))
        return replace(self, layers=(*self.layers, (prefix, Patterns([text]))))

    def left_out(self, prefix: str, names: Collection[str], folders: Collection[str]) -> set[str]:
        """Returns which of one folder's names are ignored. `prefix` is that folder's path from the source."""
        verdicts: dict[str, bool] = {}
        for start, patterns in self.layers:
            verdicts |= patterns.match_names(prefix[len(start) :], names, folders)
        excluded = self.excluded.match_names(prefix, names, folders)
        return {name for name in verdicts | excluded if verdicts.get(name) or excluded.get(name)}


class GitIgnores:
    """The ignore lists for the files below one source folder, which need not be in a repository."""

    def __init__(self, source: Path) -> None:
        self._top = next((folder for folder in (source, *source.parents) if git_folder_of(folder)), source)
        self._layers = functools.cache(self._read_layers)
        self._is_listed = functools.cache(self._look_up)
        self._index = functools.cache(_read)
        self._tracked = functools.cache(_tracked_paths)

    def listed(self, folder: Path, files: Collection[str]) -> set[str]:
        """Returns those of a folder's files that an ignore list covers. Git ignores them unless they are tracked."""
        return set(files) if self._is_listed(folder) else self._named(folder, files, ())

    def tracks(self, file: Path) -> bool:
        for work_tree in file.parents:
            if folder := git_folder_of(work_tree):
                path, index = os.fsencode(file.relative_to(work_tree)), self._index(folder / "index")
                is_compressed = index[4:8] == b"\0\0\0\4"
                return (is_compressed or path + b"\0" in index) and path in self._tracked(folder / "index")
        return False

    def _look_up(self, folder: Path) -> bool:
        if folder == self._top:
            return False
        return self._is_listed(folder.parent) or bool(self._named(folder.parent, [folder.name], [folder.name]))

    def _named(self, folder: Path, names: Collection[str], folders: Collection[str]) -> set[str]:
        verdicts: dict[str, bool] = {}
        for start, patterns in self._layers(folder):
            prefix = "".join(f"{part}/" for part in folder.parts[len(start.parts) :])
            verdicts |= patterns.match_names(prefix, names, folders)
        return {name for name, is_ignored in verdicts.items() if is_ignored}

    def _read_layers(self, folder: Path) -> _Layers:
        files = []
        if git_folder := git_folder_of(folder):
            common = common_folder_of(git_folder)
            files = [*_global_lists(folder, common / "config"), common / "info/exclude"]
        elif folder == self._top:
            files = list(_global_lists(folder))
        own = tuple((folder, _patterns_in(file)) for file in (*files, folder / ".gitignore"))
        return own if folder == self._top else self._layers(folder.parent) + own


def _patterns_in(file: Path) -> Patterns:
    return Patterns([_read(file).decode("utf-8-sig", errors="surrogateescape")])


def _global_lists(work_tree: Path, *own_configs: Path) -> Iterator[Path]:
    """Yields the default list, and each that some config names, even under an `includeIf` that may not hold."""
    settings = _expanded(os.environ.get("XDG_CONFIG_HOME") or "~/.config") / "git"
    system = _expanded(os.environ.get("GIT_CONFIG_SYSTEM", "/etc/gitconfig"))
    users = _expanded(os.environ.get("GIT_CONFIG_GLOBAL", "~/.gitconfig"))
    yield settings / "ignore"
    for config in (system, settings / "config", users, *own_configs):
        yield from (work_tree / file for file in _lists_named_in(config, 0))


def _lists_named_in(config: Path, depth: int) -> Iterator[Path]:
    for line in config_lines(_read(config)):
        if (line.section, line.key) == (b"core", b"excludesfile"):
            yield _expanded(os.fsdecode(line.value))
        elif line.section in (b"include", b"includeif") and line.key == b"path" and depth < _MAX_INCLUDE_DEPTH:
            yield from _lists_named_in(config.parent / _expanded(os.fsdecode(line.value)), depth + 1)


def _tracked_paths(index: Path) -> set[bytes]:
    from dulwich.index import Index

    with contextlib.suppress(Exception):  # whatever is wrong with the index, the file is then withheld
        return set(Index(index))
    return set()


def _expanded(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)


def _read(file: Path) -> bytes:
    with contextlib.suppress(OSError, ValueError):
        if file.is_file():
            return file.read_bytes()
    return b""


def watch_patterns(watch: Collection[str]) -> Patterns:
    return Patterns(line[1:] if line.startswith("./") else line for line in watch)
