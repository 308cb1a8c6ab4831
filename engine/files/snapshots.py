"""A copy of the synced files in the store, for work that needs no checkout. It is encrypted: files may hold secrets.

`files/FINGERPRINT` is the index of one manifest. It lists bundles: tar streams, stored in parts, and named by what is
in them, so that an apply uploads only the bundles that have changed. The index is written last.
"""

import contextlib
import hmac
import io
import os
import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import msgspec
from cryptography.exceptions import InvalidTag

from muster.engine.files import git_folders
from muster.engine.files.archive import Archive
from muster.engine.files.credential_names import is_written_by_ci
from muster.engine.files.file_tree import FOLDER, Entry, FileTree, in_bucket, is_in_git, stamp_of
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.keys import ClusterKeys
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store, key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import MusterError, failure
from muster.schemas.loader import credentials_in, secrets_in

_HEADER_START = b"muster-files "  # format 1 has no header, and starts with a random nonce
_Listed = tuple[str, str, bool]  # path, hash, and whether it counts
PART_BYTES = 32 << 20


class _Bundle(msgspec.Struct):
    """One tar stream. Its members are numbered, in the order of `entries`."""

    parts: list[str]
    entries: list[_Listed]


class _Index(msgspec.Struct):
    format_version: int
    roots: list[str]
    bundles: list[_Bundle] = []
    entries: list[_Listed] = []  # in format 1, of the one archive, which follows the index


def has(transaction: Transaction, tree: FileTree) -> bool:
    return fingerprint(tree.manifest) in _stored(transaction)


def keep(transaction: Transaction, keys: ClusterKeys, tree: FileTree, scratch: Path, *, anew: bool = False) -> None:
    """Stores the tree with its `.git` as it is now. With `anew`, nothing that is stored already is trusted."""
    index = _Index(2, tree.roots)
    stored = set() if anew else set(_stored(transaction))
    for entries in _bundles({at: entry for at, entry in tree.for_nodes.items() if not _is_secret_spec(at, entry)}):
        listed = [(path, entry.hash, entry.counts) for path, entry in entries.items()]
        # Keyed, so that the name tells nothing of the content.
        name = hmac.new(keys.client.derived("names"), msgspec.json.encode(listed), "sha256").hexdigest()[:32]
        if not (parts := _whole_bundle(name, stored)):
            parts = _store_bundle(transaction, keys, name, entries.values(), scratch)
        index.bundles.append(_Bundle(parts, listed))
    name = fingerprint(tree.manifest)
    header = _HEADER_START + " ".join(part for bundle in index.bundles for part in bundle.parts).encode()
    transaction.put(f"files/{name}", header + b"\n" + keys.client.encrypt("files", msgspec.json.encode(index), name))
    _drop_all_but(transaction, {name, transaction.state.files})


def drop_unused(transaction: Transaction) -> None:
    _drop_all_but(transaction, {transaction.state.files})


def restore(store: Store, state: ClusterState, keys: ClusterKeys, scratch: Path) -> FileTree:
    """Unpacks the applied files. What goes to buckets is there already, so it is listed and has no source."""
    manifest = state.applied_files
    tree = FileTree({path: Entry("", file_hash, True, ()) for path, file_hash in manifest.items() if in_bucket(path)})
    try:
        if state.files:
            _unpack(store, state.name, state.files, keys, scratch, tree)
    except InvalidTag:  # a part is missing, damaged or was encrypted under another name
        detail = f"The store has no intact copy of the files that {state.name} was last applied with."
        raise failure("The files are not kept", detail, "Apply its spec with --rerun sync.") from None
    sent = {path for path, entry in tree.entries.items() if entry.counts}
    tree.leftovers = {path: file_hash for path, file_hash in manifest.items() if path not in sent}
    return tree


def _stored(transaction: Transaction) -> list[str]:
    return transaction.store.blobs.children(key_of(transaction.name, "files"))


def _bundles(entries: dict[str, Entry]) -> Iterator[dict[str, Entry]]:
    """Keeps apart what changes at different times: each large file, the other files, and `.git`."""
    small: dict[bool, dict[str, Entry]] = {True: {}, False: {}}
    sizes = {True: 0, False: 0}
    for path, entry in entries.items():
        if (size := entry.stamp[1]) >= PART_BYTES // 4:
            yield {path: entry}
            continue
        small[entry.counts][path] = entry
        sizes[entry.counts] += size + tarfile.BLOCKSIZE
        if sizes[entry.counts] >= PART_BYTES // 2:
            yield small[entry.counts]
            small[entry.counts], sizes[entry.counts] = {}, 0
    yield from filter(None, small.values())


def _whole_bundle(name: str, stored: set[str]) -> list[str]:
    """Returns the bundle's parts, if all are stored. Each is called NAME.NUMBER-of-COUNT."""
    for first in (part for part in stored if part.startswith(f"{name}.1-of-")):
        if stored.issuperset(parts := _part_names(name, int(first.rpartition("-")[2]))):
            return parts
    return []


def _part_names(name: str, count: int) -> list[str]:
    return [f"{name}.{number}-of-{count}" for number in range(1, count + 1)]


def _store_bundle(
    transaction: Transaction, keys: ClusterKeys, name: str, entries: Iterable[Entry], scratch: Path
) -> list[str]:
    archive = Archive(scratch / "kept.tar", {str(number): entry for number, entry in enumerate(entries)}, (0, 0))
    parts = _part_names(name, -(-archive.size // PART_BYTES))
    for part, content in zip(parts, _in_parts(archive), strict=True):
        transaction.put(f"files/{part}", keys.client.encrypt("files", content, part))
    return parts


def _drop_all_but(transaction: Transaction, indexes: set[str | None]) -> None:
    stored = set(_stored(transaction))
    used = {name for name in indexes if name in stored}
    if any("." in name for name in stored):  # so that an archive of format 1 is not fetched for nothing
        for name in list(used):
            index = transaction.store.blobs.read(key_of(transaction.name, f"files/{name}")) or b""
            if index.startswith(_HEADER_START):
                used.update(index.partition(b"\n")[0].decode(errors="replace").split())
    for name in sorted(stored - used, key=len):  # indexes first, so that none is left without its parts
        transaction.put(f"files/{name}", None)


def _unpack(store: Store, cluster: str, name: str, keys: ClusterKeys, scratch: Path, tree: FileTree) -> None:
    def read(item: str) -> bytes:
        return store.blobs.read(key_of(cluster, f"files/{item}")) or b""

    stored = read(name)
    sealed = stored.partition(b"\n")[2] if stored.startswith(_HEADER_START) else stored
    encoded, _, packed = keys.client.decrypt("files", sealed, name).partition(b"\n")
    index = msgspec.json.decode(encoded, type=_Index)
    tree.roots = index.roots
    if index.format_version == 1:
        tree.entries |= _without_credentials(_extract(io.BytesIO(packed), index.entries, scratch))
    for number, bundle in enumerate(index.bundles):
        stream = _PartReader(keys.client.decrypt("files", read(part), part) for part in bundle.parts)
        tree.entries |= _extract(stream, bundle.entries, scratch / str(number))


def _extract(stream: IO[bytes], listed: list[_Listed], folder: Path) -> dict[str, Entry]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        archive.extraction_filter = lambda member, _: member  # muster's own, and flat, so links may point anywhere
        archive.extractall(folder)
    entries = {}
    for number, (path, file_hash, counts) in enumerate(listed):
        with contextlib.suppress(FileNotFoundError):  # git had tidied it away before it was packed
            source = str(folder / str(number))
            entries[path] = Entry(source, file_hash, counts, stamp_of(os.lstat(source)))
    return entries


def _without_credentials(entries: dict[str, Entry]) -> dict[str, Entry]:
    """Takes the credentials out of format 1, which held `.git` as it was, and what CI had written."""
    for path, entry in list(entries.items()):
        if is_written_by_ci(posixpath.basename(path)):
            del entries[path]
        elif "/.git/" in path and (cleaned := git_folders.without_credentials(path, entry)):
            entries[path] = cleaned
    return entries


def _in_parts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= PART_BYTES:
            yield bytes(memoryview(pending)[:PART_BYTES])
            del pending[:PART_BYTES]
    if pending:
        yield bytes(pending)


class _PartReader(io.BytesIO):
    """Reads the parts as one stream, and holds one at a time. A read may be short, as tarfile's streams allow."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        super().__init__()
        self._parts, self._current = iter(parts), io.BytesIO()

    def read(self, size: int | None = -1, /) -> bytes:
        if not (chunk := self._current.read(size)):
            self._current = io.BytesIO(next(self._parts, b""))
            chunk = self._current.read(size)
        return chunk


def _is_secret_spec(path: str, entry: Entry) -> bool:
    """Whether it is a spec that holds a secret. A spec is in no fingerprint, so a node is complete without it."""
    if entry.counts or entry.hash == FOLDER or is_in_git(path):
        return False
    try:
        return bool(credentials_in(Path(entry.source)) or secrets_in(Path(entry.source)))
    except MusterError:  # it cannot be read, so it may
        return True
