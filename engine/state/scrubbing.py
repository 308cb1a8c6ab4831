"""Removes from a cluster's history, stored logs and checkpoints the credentials that an older release left there."""

import contextlib
from collections.abc import Callable, Collection

import msgspec
from msgspec.structs import replace

from muster.engine.state import documents
from muster.engine.state.credentials import masked_tails, migrate_state
from muster.engine.state.decoding import decode_as_stored, setting_values_held_by
from muster.engine.state.keys import add_setting_values, read_keys
from muster.engine.state.model import ClusterState
from muster.engine.state.store import Store, history_item, key_of
from muster.schemas.diagnostics import MusterError

Put = Callable[[str, bytes], None]


def before_write(store: Store, state: ClusterState, put: Put) -> ClusterState:
    """Scrubs a cluster whose document was migrated, and returns the state to write.

    The mark of the migration stays until the basis changes, since a saved plan may need it until then.
    """
    if not state.former_basis:
        return state
    _seal_settings(store, state.name, put)
    scrub(store, state.name, put)
    unmarked = replace(state, former_basis={})
    return state if unmarked.basis() in state.former_basis else unmarked


def is_needed(state: ClusterState | None, document: bytes | None) -> bool:
    """Whether the document still holds credentials, so that even a write which changes nothing is worth making."""
    return bool(state and state.former_basis and _migrated(document))


def scrub(store: Store, name: str, put: Put) -> None:
    items = _documents(store, name)
    migrated = store.blobs.map(lambda item: _migrated(store.blobs.read(key_of(name, item))), items)
    found = {item: result for item, result in zip(items, migrated, strict=True) if result}
    if not found:
        return
    # The logs go first: once the documents are clean, nothing knows the values.
    _scrub_logs(store, name, {value for _, values in found.values() for value in values.values()}, put)
    for item, (state, _) in found.items():
        if item != "state.json":  # which the caller replaces
            put(item, documents.encode(state))


def _documents(store: Store, name: str) -> list[str]:
    return ["state.json", *map(history_item, store.history(name))]


def _seal_settings(store: Store, name: str, put: Put) -> None:
    """Puts the settings' credentials with the keys, and encrypts them in Pulumi's checkpoint and its copies."""

    def held_by(item: str) -> dict[str, str]:
        return setting_values_held_by(store.blobs.read(key_of(name, item)))

    values: dict[str, str] = {}
    for held in store.blobs.map(held_by, _documents(store, name)):
        values |= held
    if not values:
        return
    from muster.stacks.pulumi.checkpoint_secrets import CheckpointEncrypter  # imports cryptography

    add_setting_values(store, name, values, put)
    encrypter = CheckpointEncrypter(read_keys(store, name).pulumi_passphrase, values.values())
    for item in (f"pulumi/{rest}" for rest in store.blobs.walk(key_of(name, "pulumi"))):
        if content := encrypter.encrypted(store.blobs.read(key_of(name, item)) or b""):
            put(item, content)


def _migrated(content: bytes | None) -> tuple[ClusterState, dict[str, str]] | None:
    with contextlib.suppress(MusterError):  # a damaged document is left for its owner to look at
        state, values = migrate_state(decode_as_stored(content or b"", "", ""))
        return (state, values) if values else None
    return None


def _scrub_logs(store: Store, name: str, values: Collection[str], put: Put) -> None:
    for item in store.blobs.children(key_of(name, "logs")):
        with contextlib.suppress(msgspec.DecodeError):
            tails = msgspec.json.decode(store.blobs.read(key_of(name, f"logs/{item}")) or b"", type=list[str])
            if (masked := masked_tails(tails, values)) != tails:
                put(f"logs/{item}", msgspec.json.encode(masked))
