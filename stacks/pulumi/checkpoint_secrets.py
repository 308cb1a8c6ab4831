"""Encrypts, as Pulumi does, the credentials that an older release left in clear in a checkpoint.

Pulumi cannot be asked to: it never rewrites its copies, nor an input whose changes are ignored.
"""

import base64
import hashlib
import json
import os
from collections.abc import Collection
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_SETTINGS = ("userData", "metadata")
_SECRET_SIGNATURE = {"4dabf18193072939515e22adb298388d": "1b47061264138c4ac30d75fd1eb44270"}
_ITERATIONS = 1_000_000
_NONCE_BYTES = 12


class CheckpointEncrypter:
    """Encrypts so that equal files stay equal: a checkpoint that differs from its newest copy is refreshed."""

    def __init__(self, passphrase: str, credentials: Collection[str]) -> None:
        self._passphrase, self._credentials = passphrase, credentials
        self._ciphers: dict[str, AESGCM] = {}
        self._ciphertexts: dict[tuple[str, str], str] = {}

    def encrypted(self, content: bytes) -> bytes | None:
        """Returns the file's new content. None if it holds no credential, is no checkpoint, or is damaged."""
        try:
            file = json.loads(content)
            is_changed = self._encrypt_settings(file["checkpoint"]["latest"])
        except (ValueError, LookupError, TypeError, InvalidTag):
            return None
        return json.dumps(file, indent=4).encode() if is_changed else None

    def _encrypt_settings(self, deployment: dict[str, Any]) -> bool:
        salt = deployment["secrets_providers"]["state"]["salt"]
        pending = [operation["resource"] for operation in deployment.get("pending_operations") or ()]
        is_changed = False
        for resource in [*deployment["resources"], *pending]:
            for properties in (resource.get("inputs") or {}, resource.get("outputs") or {}):
                for key in _SETTINGS:
                    if self._holds_credential(properties.get(key)):
                        ciphertext = self._ciphertext(salt, json.dumps(properties[key]))
                        properties[key] = _SECRET_SIGNATURE | {"ciphertext": ciphertext}
                        is_changed = True
        return is_changed

    def _holds_credential(self, value: object) -> bool:
        if isinstance(value, dict):
            return not _SECRET_SIGNATURE.keys() <= value.keys() and any(map(self._holds_credential, value.values()))
        return isinstance(value, str) and any(credential in value for credential in self._credentials)

    def _ciphertext(self, salt: str, text: str) -> str:
        if (salt, text) not in self._ciphertexts:
            nonce = os.urandom(_NONCE_BYTES)
            parts = (nonce, self._cipher(salt).encrypt(nonce, text.encode(), None))
            self._ciphertexts[salt, text] = ":".join(["v1", *(base64.b64encode(part).decode() for part in parts)])
        return self._ciphertexts[salt, text]

    def _cipher(self, salt: str) -> AESGCM:
        """Raises InvalidTag unless the key opens the sample that Pulumi keeps beside the salt."""
        if salt not in self._ciphers:
            _, seed, _, nonce, sample = salt.split(":")
            key = hashlib.pbkdf2_hmac("sha256", self._passphrase.encode(), base64.b64decode(seed), _ITERATIONS)
            cipher = AESGCM(key)
            cipher.decrypt(base64.b64decode(nonce), base64.b64decode(sample), None)
            self._ciphers[salt] = cipher
        return self._ciphers[salt]
