"""A local cluster's sshds, as the peers and a slow link need them."""

import re
import shutil
import subprocess

from benchmarks.measuring import Side
from benchmarks.peers import PROGRAMS
from muster.stacks.local.node import LocalNode
from tests.support.lab import MUSTER

APPLY = [MUSTER, "apply", "train.yaml", "-y"]
WITH_PEERS = {"PATH": f"{PROGRAMS}:/usr/bin:/bin"}


def nodes_of(lab):
    return [LocalNode(folder) for folder in lab.node_folders()]


def home_of(node):
    return node.root / "home/muster"


def write_small_files(folder, count):
    """Text of 0.2 to 4 kB each, a hundred to a folder."""
    for number in range(count):
        file = folder / f"part{number // 100}/module{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"value_{line} = {number * 7919 + line}\n" for line in range(12 + number * 37 % 200)))


def admit_peers(lab):
    """Gives each node rsync and a key of the peers' own. Returns an ssh_config, in which they are n0, n1 and so on."""
    key, config, known = (lab.root / name for name in ("key", "ssh_config", "known_hosts"))
    subprocess.run([PROGRAMS / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    libraries = subprocess.check_output(["ldd", PROGRAMS / "rsync"], text=True)
    hosts, host_keys = [], []
    for number, node in enumerate(nodes_of(lab)):
        own, at = node.root / ".node", node.endpoint()
        (own / "lib").mkdir()
        shutil.copy(PROGRAMS / "rsync", own / "bin")
        for library in re.findall(rf"{re.escape(str(PROGRAMS))}\S+", libraries):
            shutil.copy(library, own / "lib")
        with (own / "authorized_keys").open("a") as keys:
            keys.write(key.with_suffix(".pub").read_text())
        hosts.append(f"Host n{number}\nHostName {at.address}\nPort {at.port}\nUser {at.user}\n")
        host_keys.append(f"[{at.address}]:{at.port} {(own / 'host_key.pub').read_text()}")
    known.write_text("".join(host_keys))
    shared = f"Host *\nIdentityFile {key}\nUserKnownHostsFile {known}\nCiphers aes128-gcm@openssh.com\nBatchMode yes\n"
    config.write_text("".join(hosts) + shared)
    return config


def on_all_at_once(name, lab, words, **options):
    """A side that runs the words once for each node, whose name takes the place of NODE."""
    names = lab.root / "names"
    names.write_text("".join(f"n{number}\n" for number in range(len(nodes_of(lab)))))
    return Side(name, ["xargs", "-a", names, "-P", "0", "-I", "NODE", *words], lab, env=WITH_PEERS, **options)
