"""A store's passphrase, and the verifier in the store's marker that detects a wrong one."""

import functools
import hmac
import os

import msgspec

from muster.engine.state import documents
from muster.engine.state.blobs import STORE_MARKER, Blobs
from muster.schemas.diagnostics import failure

VARIABLE = "MUSTER_PASSPHRASE"


class _Marker(msgspec.Struct, frozen=True, omit_defaults=True):
    format_version: int
    salt: bytes = b""
    verifier: bytes = b""


class Passphrase(msgspec.Struct, frozen=True):
    variable: str = VARIABLE

    @property
    def value(self) -> bytes:
        return os.environb.get(self.variable.encode(), b"")

    def new_marker(self, blobs: Blobs) -> bytes:
        if not self.value:
            if blobs.bucket:
                detail = f"The clusters' SSH keys must be sealed in a bucket, and {self.variable} is not set."
                fix = "Set it to a long random value, such as `openssl rand -base64 32` prints, and keep that safe."
                raise failure("Passphrase needed", detail, fix)
            return documents.encode(_Marker(1))
        salt = os.urandom(16)
        return documents.encode(_Marker(1, salt, _stretched(self.value, salt)))

    def check(self, blobs: Blobs) -> None:
        """Raises if the passphrase is missing or wrong. A folder that `state init` gave none accepts any."""
        file, fix = blobs.describe(STORE_MARKER), "Copy it from a backup, or from a new store with the same passphrase."
        stored = blobs.marker() or documents.encode(_Marker(1))
        marker = documents.decode(stored, _Marker, newest=1, file=file, what="store's marker", fix=fix)
        root, fix = blobs.describe("").rstrip("/"), "Set it as it was at `muster state init`. Nothing was changed."
        if not self.value and (marker.verifier or blobs.bucket):
            raise failure("Passphrase needed", f"The keys in {root} are sealed, and {self.variable} is not set.", fix)
        if marker.verifier and not hmac.compare_digest(_stretched(self.value, marker.salt), marker.verifier):
            raise failure("Wrong passphrase", f"{self.variable} is not the passphrase of {root}.", fix)


@functools.lru_cache(maxsize=4)
def _stretched(passphrase: bytes, salt: bytes) -> bytes:
    """Hashes the passphrase slowly, because whoever may plan can read the verifier and try guesses on it."""
    from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

    return Scrypt(salt, length=32, n=2**16, r=8, p=1).derive(passphrase)
