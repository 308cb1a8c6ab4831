"""A cluster's SSH keys, kept in the store and sealed with MUSTER_PASSPHRASE when that is set."""

import hashlib
from typing import TYPE_CHECKING

import msgspec

from muster.engine.state import documents
from muster.engine.state.store import Store, key_of
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import failure

if TYPE_CHECKING:  # an apply with nothing to do opens no key, and need not wait for this library
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


class _StoredKeys(msgspec.Struct, frozen=True):
    format_version: int
    sealed: bool
    client: str
    peer: str


class KeyPair(msgspec.Struct, frozen=True):
    key: "Ed25519PrivateKey"

    @property
    def public(self) -> str:
        from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

        return self.key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()

    def private(self, passphrase: bytes = b"") -> str:
        from cryptography.hazmat.primitives import serialization

        sealing = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
        return self.key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, sealing).decode()


class ClusterKeys(msgspec.Struct, frozen=True):
    client: KeyPair  # muster's own; it never goes to a node
    peer: KeyPair  # for SSH from node to node

    @property
    def pulumi_passphrase(self) -> str:
        """Derived, so that Pulumi's secrets are sealed exactly when the keys are."""
        return hashlib.sha256(b"pulumi" + self.client.key.private_bytes_raw()).hexdigest()


def create_keys(transaction: Transaction) -> ClusterKeys:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    keys = ClusterKeys(KeyPair(Ed25519PrivateKey.generate()), KeyPair(Ed25519PrivateKey.generate()))
    write_keys(transaction, keys)
    return keys


def write_keys(transaction: Transaction, keys: ClusterKeys) -> None:
    secret = transaction.store.passphrase.value
    stored = _StoredKeys(1, bool(secret), keys.client.private(secret), keys.peer.private(secret))
    transaction.put("keys.json", documents.encode(stored))


def read_keys(store: Store, cluster: str) -> ClusterKeys:
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, fix = key_of(cluster, "keys.json"), "Restore it from a backup: without it muster cannot reach the nodes."
    file = store.blobs.describe(key)
    stored = documents.decode(store.blobs.read(key) or b"", _StoredKeys, newest=1, file=file, what="key file", fix=fix)
    secret = store.passphrase.value if stored.sealed else None
    try:
        client, peer = (
            serialization.load_ssh_private_key(text.encode(), secret) for text in (stored.client, stored.peer)
        )
    except (ValueError, TypeError):
        detail = (
            f"The keys of {cluster} are sealed, and {store.passphrase.variable} is {'wrong' if secret else 'not set'}."
        )
        raise failure("Cannot open the keys", detail, "Set it as it was at the cluster's first apply.") from None
    assert isinstance(client, Ed25519PrivateKey) and isinstance(peer, Ed25519PrivateKey)
    return ClusterKeys(KeyPair(client), KeyPair(peer))
