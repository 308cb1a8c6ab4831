"""The files in `.git` that say which commit is checked out."""

import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

from muster.engine.files.file_tree import Entry, FileTree, digest_of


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
