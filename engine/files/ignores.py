"""Which files of a source folder are left out, by the ignore files in it and by a mount's own patterns."""

import os
from collections.abc import Collection
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from muster.schemas.patterns import Patterns
from muster.schemas.spec import Mount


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
