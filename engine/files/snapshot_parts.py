"""Stores a stream of any length as sealed parts of bounded size, and reads it back."""

import hmac
import io
from collections.abc import Iterable, Iterator

from muster.engine.state.keys import ClusterKeys

PART_BYTES = 32 << 20


class Seal:
    """Encrypts a snapshot's parts with the cluster's key, since synced files may hold secrets."""

    def __init__(self, keys: ClusterKeys) -> None:
        self._key = keys.client

    def close(self, name: str, content: bytes) -> bytes:
        return self._key.encrypt("files", content, name)

    def open(self, name: str, sealed: bytes | None) -> bytes:
        """Decrypts a part. Raises InvalidTag if it is missing, damaged or was encrypted under another name."""
        return self._key.decrypt("files", sealed or b"", name)

    def name_for(self, description: bytes) -> str:
        """Returns a name that is the same for the same description, and tells nothing of it."""
        return hmac.new(self._key.derived("names"), description, "sha256").hexdigest()[:32]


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
