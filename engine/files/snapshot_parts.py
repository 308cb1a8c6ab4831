"""Stores a stream of any length as sealed parts of bounded size, and reads it back."""

import hashlib
import hmac
import io
import os
from collections.abc import Iterable, Iterator

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from muster.engine.state.keys import ClusterKeys

PART_BYTES = 32 << 20
_NONCE_BYTES = 12


class Seal:
    """Synced files may hold secrets, so they are sealed exactly when the keys are."""

    def __init__(self, keys: ClusterKeys) -> None:
        private = keys.client.key.private_bytes_raw()
        self._cipher = AESGCM(hashlib.sha256(b"files" + private).digest())
        self._naming_key = hashlib.sha256(b"names" + private).digest()

    def close(self, name: str, content: bytes) -> bytes:
        nonce = os.urandom(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, content, name.encode())

    def open(self, name: str, sealed: bytes | None) -> bytes:
        """Raises InvalidTag if it is missing, damaged or was sealed under another name."""
        sealed = (sealed or b"").ljust(_NONCE_BYTES)
        return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], name.encode())

    def name_for(self, description: bytes) -> str:
        """Returns a name that is the same for the same description, and tells nothing of it."""
        return hmac.new(self._naming_key, description, "sha256").hexdigest()[:32]


def in_parts(chunks: Iterable[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= PART_BYTES:
            yield bytes(memoryview(pending)[:PART_BYTES])
            del pending[:PART_BYTES]
    if pending:
        yield bytes(pending)


class PartReader(io.BytesIO):
    """Reads the parts as one stream, and holds one at a time. A read may be short, as tarfile's streams allow."""

    def __init__(self, parts: Iterable[bytes]) -> None:
        super().__init__()
        self._parts, self._current = iter(parts), io.BytesIO()

    def read(self, size: int | None = -1, /) -> bytes:
        if not (chunk := self._current.read(size)):
            self._current = io.BytesIO(next(self._parts, b""))
            chunk = self._current.read(size)
        return chunk
