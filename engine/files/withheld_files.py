"""Picks the credential files that a sync withholds: those that git would ignore, and those that CI wrote.

One that was once synced must not make a script run again. It stays in the manifest with the hash that it had, until
other edits repeat the scripts anyway. It is never sent again, and the next sync takes it off the nodes.
"""

import os
import posixpath
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from muster.engine.files import credential_names
from muster.engine.files.file_tree import FileTree, in_bucket
from muster.engine.files.ignores import GitIgnores, watch_patterns
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState, Manifest
from muster.schemas.patterns import Patterns
from muster.schemas.settings import in_ci
from muster.schemas.spec import ClusterSpec, Mount

_LOGIN_VARIABLES = (
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AZURE_FEDERATED_TOKEN_FILE",
    "CLOUDSDK_AUTH_CREDENTIAL_FILE_OVERRIDE",
    "GOOGLE_APPLICATION_CREDENTIALS",
    "KUBECONFIG",
)
_LIBRARY_FOLDERS = {"site-packages", "node_modules"}  # their keys are only samples


class CredentialFiles:
    """Finds the credential files of one of a spec's `mounts`."""

    def __init__(self, mount: Mount, mounts: Collection[Mount]) -> None:
        self._source = _resolved(mount.source)
        # A file that the spec sends to the nodes is not thereby meant for a bucket.
        self._similar_mounts = [other for other in mounts if in_bucket(other.target) == in_bucket(mount.target)]
        paths = (os.environ.get(name) for name in _LOGIN_VARIABLES) if in_ci() else ()
        self._ci_logins = {_resolved(path) for path in paths if path}

    @cached_property
    def _git(self) -> GitIgnores:
        return GitIgnores(self._source)

    def withheld(self, prefix: str, names: Collection[str]) -> list[str]:
        """Returns which of one folder's files to withhold. `prefix` is that folder's path from the source."""
        folders = prefix.split("/")
        # To mount ~/.aws or ./secrets is to ask for what is in it.
        if credential_names.is_credential_folder(self._source.name) or not _LIBRARY_FOLDERS.isdisjoint(folders):
            return []
        in_credential_folder = any(map(credential_names.is_credential_folder, folders))
        suspects = set(names) if in_credential_folder else credential_names.suspect_names(names)
        logins = [file for file in self._ci_logins if file.name in names]
        if not (suspects or logins):
            return []
        folder = self._source / prefix
        ignored = self._git.listed(folder, suspects)
        found = credential_names.credentials_among(folder, ignored, in_credential_folder=in_credential_folder)
        found.update(file.name for file in logins if file.parent == folder)
        found = {name for name in found if not self._git.tracks(folder / name)}
        found.update(filter(credential_names.is_written_by_ci, suspects))
        return sorted(name for name in found if not self._is_named(folder / name))

    def _is_named(self, file: Path) -> bool:
        """Whether a mount or a `.skyignore` asks for the file. `!.env` and `!*.pem` do, and `!*` and `!src/` do not."""
        if any(file == _resolved(mount.source) for mount in self._similar_mounts):
            return True
        for folder in file.parents[: len(file.relative_to(self._source).parts)]:
            if (skyignore := folder / ".skyignore").is_file():
                path = str(file.relative_to(folder))
                lines = skyignore.read_text("utf-8-sig", errors="surrogateescape").splitlines()
                if any(_names(line[1:].strip(), path) for line in lines if line.startswith("!")):
                    return True
        return False


def _resolved(path: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 (Path's raises for an unknown user)


def _names(pattern: str, path: str) -> bool:
    patterns, last = Patterns([pattern]), pattern.rstrip("*/").rpartition("/")[2]
    if credential_names.is_credential_folder(last):
        return patterns.selects(path)
    plain = re.sub(r"[*?]", "", last)
    is_specific = plain == pattern.rpartition("/")[2] or bool(credential_names.suspect_names([plain]))
    return is_specific and bool(patterns.match(path, False))


def leftovers(spec: ClusterSpec, files: Manifest, withheld: Collection[str], state: ClusterState | None) -> Manifest:
    """Returns the part of the applied manifest that is to count as unchanged."""
    applied = state.applied_files if state else {}
    if applied == files:
        return {}
    # CI names its file anew for each run, so the one that was sent is no longer here.
    gone = applied.keys() - files.keys()
    written_by_ci = {path for path in gone if credential_names.is_written_by_ci(posixpath.basename(path))}
    found = {path: applied[path] for path in gone if path in withheld or path in written_by_ci}
    if not found or files | found == applied:
        return found
    return {path: file_hash for path, file_hash in found.items() if in_bucket(path) or _is_watched(spec, path)}


def as_planned(tree: FileTree, spec: ClusterSpec, planned: str | None, state: ClusterState | None) -> FileTree:
    """Returns the tree with the manifest that the plan was made from, if only withheld files set them apart."""
    # A saved plan may be from a release that withheld nothing.
    for counted in (leftovers(spec, tree.manifest, tree.withheld, state), tree.withheld):
        if counted and fingerprint(tree.manifest | counted) == planned:
            return FileTree(tree.entries, tree.roots, tree.diagnostics, tree.withheld, counted)
    return tree


def _is_watched(spec: ClusterSpec, path: str) -> bool:
    watches = (watch_patterns(script.watch) for script in (spec.setup, spec.run) if script and script.watch)
    return any(patterns.selects(path.removeprefix(spec.script_folder + "/")) for patterns in watches)
