"""A workdir that each node clones. The credentials pass through its memory, and stay on no disk."""

import base64
import os
from pathlib import Path

from muster.engine.remote.node import Node
from muster.schemas.spec import ClusterSpec


def check_out(node: Node, spec: ClusterSpec, commit: str | None) -> str:
    """Checks out the commit, or else what the spec's ref is now. Returns the commit."""
    assert spec.checkout
    token, key_path = os.environ.get("GIT_TOKEN", ""), os.environ.get("GIT_SSH_KEY_PATH")
    is_http = spec.checkout.url.startswith(("http://", "https://"))
    basic = base64.b64encode(f"x-access-token:{token}".encode()).decode() if token and is_http else ""
    key = Path(key_path).expanduser().read_text() if key_path and not is_http else ""
    node.hide(filter(None, (token, basic)))
    where = (node.facts.absolute(spec.script_folder), spec.checkout.url, commit or spec.checkout.ref or "")
    return node.call("check_out", *where, basic, key, *spec.inner_mounts).decode().strip()
