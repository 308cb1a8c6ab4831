"""Fetches what cluster.sh runs: Debian's Slurm and Environment Modules, and conda-forge's Apptainer."""

import asyncio
import shutil
import sys
import tempfile
from pathlib import Path

import rattler

from muster.stacks import toolchain
from tests.support.apt import Apt

TOOLS = Path(sys.prefix, "slurm").resolve()
APPTAINER = "/opt/apptainer"
"""Where the cluster's hosts have it."""

_PACKAGES = ["slurmctld", "slurmd", "slurm-client", "munge", "openssh-server", "openssh-client"]
_PACKAGES += ["iproute2", "netcat-openbsd", "environment-modules", "fuse3"]
# What the packages' own scripts would have linked.
_LINKS = {f"sbin/{name}": f"{name}-wlm" for name in ("slurmctld", "slurmd", "slurmstepd")} | {"bin/nc": "nc.openbsd"}

if __name__ == "__main__":
    shutil.rmtree(TOOLS, ignore_errors=True)
    TOOLS.mkdir()
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        root = Apt(Path(folder)).unpack(_PACKAGES, TOOLS / "debian", beside_this_machines=True)
    for link, target in _LINKS.items():
        (root / "usr" / link).symlink_to(target)
    records = toolchain.solve("conda-forge", ["apptainer"])
    asyncio.run(rattler.install(records, TOOLS / "apptainer", alternative_target_prefix=APPTAINER, show_progress=False))
