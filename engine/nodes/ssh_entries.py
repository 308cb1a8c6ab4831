"""Entries for ~/.ssh/config that hold no address, and so outlive a restart.

ssh runs an entry's script while it reads its configuration, and then includes the file that the script has written.
Neither holds a secret, and both outlive the cluster, so an entry also serves the next cluster of that name.
"""

import hashlib
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from muster.engine.nodes.openssh import configs_folder, host_names
from muster.engine.state.model import ClusterState
from muster.engine.state.private_files import write_private
from muster.schemas.diagnostics import failure

_HELPER = "muster.engine.cli.ssh_entry"
# An editor is seldom started from the shell that has these. They say where logins are, and are none themselves.
_KEPT_VARIABLES = (
    "HOME", "PATH", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "KUBECONFIG",
    "AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_REGION", "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL", "CLOUDSDK_CONFIG", "CLOUDSDK_ACTIVE_CONFIG_NAME", "GOOGLE_APPLICATION_CREDENTIALS",
)  # fmt: skip


def write_entry(location: str, state: ClusterState) -> str:
    """Writes the script, and returns the entry. `location` is the store's."""
    folder = _folder(location, state.name)
    if re.search(r"""['"\\%$*?[\n]""", str(folder)):
        detail = f"ssh's configuration cannot name {folder}."
        raise failure("Unusable folder", detail, "Set XDG_STATE_HOME to a path without quotes or wildcards.")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    kept = [f"{name}={os.environ[name]}" for name in _KEPT_VARIABLES if name in os.environ]
    helper = ["env", "MUSTER_IN_SSH_ENTRY=1", *kept, sys.executable, "-P", "-m", _HELPER, location, state.name]
    # The helper runs ssh for own hosts, whose names may be this entry's. If it fails, the last addresses serve.
    script = f'[ -z "$MUSTER_IN_SSH_ENTRY" ] || exit 1\ncd /\n{shlex.join(helper)} "$1"\nexit 0\n'
    write_private(folder / "refresh", os.fsencode(script))
    names = [
        name for rank in range(len(state.members) or state.spec.num_nodes) for name in host_names(state.name, rank)
    ]
    return (
        f"Match !canonical originalhost {','.join(names)} exec \"/bin/sh '{folder}/refresh' %n\"\n"
        f'  Include "{folder}/config"\n'
        f"Host {' '.join(names)}\n"
        "  ServerAliveInterval 15\n"
    )


def point_entry(location: str, cluster: str, config: Path | None, reachable: Sequence[str]) -> None:
    """Makes the entry use `config`. Its other names lead nowhere, or ssh would look them up as hosts."""
    others = ",".join(["*", *(f"!{name}" for name in reachable)])
    text = f'Include "{config}"\n' if config else ""
    text += f"Match originalhost {others}\n  ProxyCommand false\n"
    write_private(_folder(location, cluster) / "config", os.fsencode(text))


def _folder(location: str, cluster: str) -> Path:
    return configs_folder() / f"{cluster}-{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}"
