"""Records what muster puts on a static host, and removes just that again."""

from __future__ import annotations

import contextlib
import os

from .context import HOME
from .messages import remote

HOME_ID = HOME / ".muster/home-id"


@remote
def home_id() -> str:
    """Returns what is the same for all hosts that share this home."""
    with contextlib.suppress(FileExistsError):
        HOME_ID.symlink_to(os.urandom(8).hex())
    return os.readlink(HOME_ID)
