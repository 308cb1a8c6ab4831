"""The secrets that scripts on this node were given."""

from __future__ import annotations

from . import bridge
from .context import NODE
from .files import load_list


def read(inferred_secrets: list[str]) -> list[bytes]:
    if inferred_secrets:
        bridge.call("mask_old_envs", *inferred_secrets)
    return [secret.encode(errors="surrogateescape") for secret in load_list(NODE / "masks")]
