"""What a local node cannot show: an engine that runs as root, an SSH user who does not, and a private pid namespace.

Docker's own client, from PATH, talks to a podman service that this test starts. As root: make test-rootful
"""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from muster.stacks.processes import kill_marked
from tests.support.lab import eventually, is_alive
from tests.support.mirror import CACHE, PODMAN
from tests.support.own_hosts import OwnHosts
from tests.support.registry import Registry

pytestmark = pytest.mark.rootful
UID = 4321
# In a mount namespace of its own, so that neither the user nor the engine's files reach this machine's folders.
BOOT = """
set -e
for folder in /run /var/lib; do mount -t tmpfs tmpfs $folder; done
mount --bind passwd /etc/passwd && mount --bind {tools} tools
HOME=$PWD/root CONTAINERS_CONF=containers.conf PATH={podman}/bin:$PATH podman system service -t 0 unix://$PWD/engine &
until [ -S engine ]; do sleep 0.1; done
chown {uid} engine
exec setpriv --reuid {uid} --regid {uid} --clear-groups $PWD/tools/bin/sshd -D -e -f sshd_config
"""


@pytest.fixture
def host(lab, monkeypatch):
    """Its home, and the registry that it trusts. ~/.ssh/config calls it `box`."""
    docker = shutil.which("docker")
    assert os.geteuid() == 0 and docker, "This needs root, and Docker's client."
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    own = OwnHosts(lab)
    with tempfile.TemporaryDirectory() as name, contextlib.closing(Registry()) as registry:
        folder, home = Path(name), Path(name, "home")
        # The service allows a login without TLS only under this name.
        registry.address = registry.address.replace("127.0.0.1", "localhost")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        files = {
            "passwd": f"root:x:0:0::{folder}/root:/bin/sh\nworker:x:{UID}:{UID}::{home}:/bin/bash\n",
            "containers.conf": '[containers]\ndefault_ulimits = []\nlog_driver = "k8s-file"\n'
            '[engine]\nruntime = "runc"\ncgroup_manager = "cgroupfs"\nevents_logger = "file"\nlock_type = "file"\n'
            f'[network]\nnetwork_config_dir = "{folder}/networks"\n',
            "root/.config/containers/policy.json": '{"default": [{"type": "insecureAcceptAnything"}]}',
            "root/.config/containers/registries.conf": f'[[registry]]\nlocation="{registry.address}"\ninsecure=true\n',
            "home/.ssh/authorized_keys": own.key.with_suffix(".pub").read_text(),
            "sshd_config": f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host_key\nPidFile none\nStrictModes no\n"
            f"SetEnv DOCKER_HOST=unix://{folder}/engine PATH={Path(docker).parent}:/usr/bin:/bin\n"
            f"SshdSessionPath {folder}/tools/libexec/sshd-session\n"
            f"SshdAuthPath {folder}/tools/libexec/sshd-auth\n",
            "tools/.keep": "",
        }
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text)
        shutil.copy(own.new_key("host"), home / "host_key")
        folder.chmod(0o755)
        subprocess.run(["chown", "-R", f"{UID}:{UID}", home], check=True)
        own.append(
            "config", f"Host box\nHostName 127.0.0.1\nPort {port}\nUser worker\nStrictHostKeyChecking accept-new\n"
        )
        script = BOOT.format(uid=UID, podman=PODMAN, tools=CACHE / "muster/tools")
        mark = {"PATH": "/usr/sbin:/usr/bin:/bin", "TEST_HOST": name}
        cgroups = set(Path("/sys/fs/cgroup").glob("*/libpod_parent"))
        sshd = subprocess.Popen(["unshare", "--mount", "sh", "-c", script], cwd=folder, env=mark)
        try:
            eventually(lambda: psutil.Process(sshd.pid).net_connections())
            yield home, registry
        finally:
            remove = "for id in $(docker ps -aq); do docker rm -f $id; done"
            subprocess.run(["sh", "-c", remove], env=os.environ | {"DOCKER_HOST": f"unix://{folder}/engine"})
            sshd.kill()
            kill_marked("TEST_HOST", name)
            for made in set(Path("/sys/fs/cgroup").glob("*/libpod_parent")) - cgroups:
                subprocess.run(["find", made, "-depth", "-type", "d", "-delete"])


def sleepers(seconds):
    return [p for p in psutil.process_iter(["cmdline"]) if (p.info["cmdline"] or [])[1:] == [seconds]]


def test_sync_and_cancel_work_after_root_has_been_at_work(lab, host):
    home, registry = host
    registry.login = "reader:open-sesame"
    names = [f"SKYPILOT_DOCKER_{name}" for name in ("SERVER", "USERNAME", "PASSWORD")]
    lab.env |= dict(zip(names, (registry.address, "reader", "open-sesame"), strict=True))
    for path in ("src/pkg/deep/kept", "src/pkg/deep/dropped", "single"):
        lab.write(path, "v1")
    seize = "mkdir out; : > out/result; chown -R 0:0 .; chmod 700 pkg pkg/deep"
    lab.spec(
        resources={"cloud": "ssh", "image_id": f"docker:{registry.publish('one')}"},
        hosts=["box"],
        workdir="src",
        file_mounts={"~/.cache/single": "single"},
        config={"docker": {"run_options": ["--pids-limit 500"]}},  # the service takes the client's 0 literally
        secrets=dict.fromkeys(names),
        run=f"{seize}; setsid sleep 9931 & (env -i setsid /bin/sleep 9931 &); trap '' TERM; sleep 9931",
    )
    lab.apply("--detach")
    old = eventually(lambda: len(found := sleepers("9931")) == 3 and found)
    assert (home / "sky_workdir/out/result").stat().st_uid == 0

    for path in ("src/pkg/deep/kept", "src/out/new", "single"):
        lab.write(path, "v2")
    (lab.project / "src/pkg/deep/dropped").unlink()
    lab.edit(run="echo $(cat pkg/deep/* out/* ~/.cache/single) out/*")
    assert lab.apply("--allow-interrupt").by_rank() == {0: ["v2v2v2 out/new out/result"]}
    assert not any(map(is_alive, old))

    # The image's user is neither root nor the SSH user.
    image = registry.publish("two", User="ray")
    lab.edit(
        resources={"cloud": "ssh", "image_id": f"docker:{image}"},
        run="echo $UID $PWD $(cat ~/.cache/single) >~/.cache/new; cat ~/.cache/new",
    )
    assert lab.apply("--allow-destroy").by_rank() == {0: ["4322 /home/ray/sky_workdir v2"]}

    # The container's first process reaps orphans, and passes TERM on.
    lab.shell("(sleep 0.1 & echo $! >~/orphan); while [[ -e /proc/$(<~/orphan) ]]; do sleep 0.1; done")
    lab.edit(run="trap 'sleep 1; echo saved >~/saved; exit 3' TERM; sleep 9932 & wait")
    lab.apply("--detach")
    eventually(lambda: sleepers("9932"))
    stop = "id=$(docker ps -q); docker stop -t 60 $id >/dev/null; docker inspect -f '{{.State.ExitCode}}' $id"
    engine = os.environ | {"DOCKER_HOST": f"unix://{home.parent}/engine"}
    assert subprocess.run(["sh", "-c", stop], env=engine, capture_output=True, text=True).stdout == "0\n"
    assert lab.shell("cat ~/saved").out == "saved\n"
    lab.run("destroy", "train", "-y")
    assert not (home / ".muster").exists()
