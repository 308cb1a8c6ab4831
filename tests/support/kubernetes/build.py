"""Builds what cluster.sh runs: Kubernetes, a container runtime, and the tests' images.

It needs Debian's apt. Packages are only unpacked, under .venv, so this machine gains none.
"""

import asyncio
import hashlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import rattler

from muster.stacks import toolchain
from tests.support.apt import Apt, run
from tests.support.mirror import RAY, TORCH

TOOLS = Path(sys.prefix, "kubernetes").resolve()
IMAGES = TOOLS / "images"
NO_SHELL = "muster.test/pause:1"
PLAIN = "muster.test/plain:1"
"""Debian's basic programs: no sshd, no ssh, no Python, and no account but root's."""
ML = "muster.test/ml:1"
"""The plain image with Open MPI and Ray, and with PyTorch's `python` on its PATH."""
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_CLUSTER = ["kubernetes-server 1.34.*", "kubernetes-node 1.34.*", "kubernetes-client 1.34.*", "etcd", "coredns"]
_RUNTIME = ["containerd", "runc", "containernetworking-plugins", "nftables", "iproute2"]
_BASIC = ["base-files", "libc-bin", "bash", "dash", "coreutils", "findutils", "grep", "sed", "tar", "gzip"]
_BASIC += ["util-linux", "procps", "hostname", "netcat-openbsd"]
_UNUSED = ["./usr/share/doc", "./usr/share/man", "./usr/share/locale", "./usr/share/info", "./usr/bin/ssh*", "*.a"]
_UNUSED += ["*/torch/include", "libmkl_*avx*", "libmkl_*mc3*", "libmkl_*ilp64*", "libmkl_tbb*"]


def debian(apt, root, *packages):
    apt.unpack([*_BASIC, *packages], root)
    (root / "usr/bin/nc").symlink_to("nc.openbsd")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/bash\n")
    (root / "etc/group").write_text("root:x:0:\n")
    shutil.copy(root / "usr/share/base-files/profile", root / "etc")  # which resets PATH
    return root


def pack(image, archive, root, *, command=("bash",), variables=(), prefixes=()):
    """Writes an image of one layer, as `docker save` would. The prefixes keep their paths."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as name:
        work = Path(name)
        left_out = [*_UNUSED, *(f".{prefix}/include" for prefix in prefixes)]
        sources = ["-C", root, ".", *(word for prefix in prefixes for word in ("-C", "/", f".{prefix}"))]
        run("tar", "-cf", work / "layer.tar", *(f"--exclude={pattern}" for pattern in left_out), *sources)
        with (work / "layer.tar").open("rb") as layer:
            digest = hashlib.file_digest(layer, "sha256").hexdigest()
        environment = {"PATH": SYSTEM_PATH, **dict(variables)}
        config = {
            "architecture": run("dpkg", "--print-architecture", text=True).strip(),
            "os": "linux",
            "config": {"Cmd": command, "Env": [f"{name}={value}" for name, value in environment.items()]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
        }
        (work / "config.json").write_text(json.dumps(config))
        manifest = [{"Config": "config.json", "RepoTags": [image], "Layers": ["layer.tar"]}]
        (work / "manifest.json").write_text(json.dumps(manifest))
        run("tar", "-cf", archive, "-C", work, "manifest.json", "config.json", "layer.tar")


def build_images(apt, scratch):
    pause = apt.unpack(["busybox-static"], scratch / "pause")
    pack(NO_SHELL, IMAGES / "pause.tar", pause, command=["/bin/busybox", "sleep", "inf"])
    variables = {"PATH": f"/opt/tools:{SYSTEM_PATH}", "FROM_THE_IMAGE": "two words, $HOME and a '"}
    pack(PLAIN, IMAGES / "plain.tar", debian(apt, scratch / "plain"), variables=variables)
    root = debian(apt, scratch / "ml", "openmpi-bin")
    (root / "usr/bin/mpirun").symlink_to("orterun")
    (root / "usr/bin/ray").symlink_to(RAY / "bin/ray")
    pack(ML, IMAGES / "ml.tar", root, variables={"PATH": f"{TORCH}/bin:{SYSTEM_PATH}"}, prefixes=[TORCH, RAY])


if __name__ == "__main__":
    shutil.rmtree(TOOLS, ignore_errors=True)
    IMAGES.mkdir(parents=True)
    asyncio.run(rattler.install(toolchain.solve("conda-forge", _CLUSTER), TOOLS / "conda", show_progress=False))
    with tempfile.TemporaryDirectory(dir=TOOLS) as folder:
        packages = Apt(Path(folder))
        packages.unpack(_RUNTIME, TOOLS / "debian", beside_this_machines=True)
        build_images(packages, Path(folder))
