"""A sealed copy of the synced files in the store, for work that must not depend on any checkout."""

import hashlib
import os
import tarfile
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from muster.engine.plan.files import Entry, FileTree, stamp_of
from muster.engine.remote.archive import Archive
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.keys import ClusterKeys
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store, key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, failure, warning

MOST_BYTES = 256 << 20
_NONCE_BYTES = 12


class _Index(msgspec.Struct):
    """The archive's members are numbered, in the order of `entries`."""

    format_version: int
    roots: list[str]
    entries: list[tuple[str, str, bool]]  # path, signature, and whether it counts


def has(transaction: Transaction, tree: FileTree) -> bool:
    return fingerprint(tree.manifest) in transaction.store.blobs.children(key_of(transaction.name, "files"))


def keep(transaction: Transaction, keys: ClusterKeys, tree: FileTree, scratch: Path) -> Diagnostic | None:
    """Returns a warning if the files are too large. `.git` is the first to be left out."""
    name, entries = fingerprint(tree.manifest), tree.for_nodes
    if _size(entries) > MOST_BYTES:
        entries = {path: entry for path, entry in entries.items() if entry.counts or "/.git/" not in f"{path}/"}
    if _size(entries) > MOST_BYTES:
        detail = f"They are over {MOST_BYTES >> 20} MiB, so `muster recover` cannot put them on a new node."
        return warning("The files are not kept", detail, "Move the large ones to a bucket.")
    archive = Archive(scratch / "kept.tar", {str(at): entry for at, entry in enumerate(entries.values())}, (0, 0))
    index = _Index(1, tree.roots, [(path, entry.signature, entry.counts) for path, entry in entries.items()])
    nonce, content = os.urandom(_NONCE_BYTES), b"".join([msgspec.json.encode(index), b"\n", *archive])
    transaction.put(f"files/{name}", nonce + _cipher(keys).encrypt(nonce, content, name.encode()))
    return None


def drop_unused(transaction: Transaction) -> None:
    for name in transaction.store.blobs.children(key_of(transaction.name, "files")):
        if name != transaction.state.files:
            transaction.put(f"files/{name}", None)


def restore(store: Store, state: ClusterState, keys: ClusterKeys, scratch: Path) -> FileTree:
    """What goes to buckets is there already, so it is listed and has no source."""
    manifest = state.manifests.get(state.files or "", {})
    tree = FileTree({path: Entry("", signature, True, ()) for path, signature in manifest.items()})
    if not state.files:
        return tree
    sealed = store.blobs.read(key_of(state.name, f"files/{state.files}")) or bytes(_NONCE_BYTES)
    try:
        content = _cipher(keys).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], state.files.encode())
    except InvalidTag:
        detail = f"The store has no sound copy of the files that {state.name} was last applied with."
        raise failure("The files are not kept", detail, "Apply its spec with --rerun sync.") from None
    header, _, packed = content.partition(b"\n")
    index = msgspec.json.decode(header, type=_Index)
    (scratch / "kept.tar").write_bytes(packed)
    with tarfile.open(scratch / "kept.tar") as archive:
        archive.extraction_filter = lambda member, _: member  # muster's own, and flat, so links may point anywhere
        archive.extractall(scratch)
    tree.roots = index.roots
    for number, (path, signature, counts) in enumerate(index.entries):
        if os.path.lexists(source := scratch / str(number)):
            tree.entries[path] = Entry(str(source), signature, counts, stamp_of(source.lstat()))
    return tree


def _size(entries: dict[str, Entry]) -> int:
    return sum(entry.stamp[1] for entry in entries.values())


def _cipher(keys: ClusterKeys) -> AESGCM:
    """Synced files may hold secrets, so they are sealed exactly when the keys are."""
    return AESGCM(hashlib.sha256(b"files" + keys.client.key.private_bytes_raw()).digest())
