"""A user who already has machines: real sshds, with keys, an agent, an ssh_config and known_hosts in the lab's home."""

import contextlib
import os
import subprocess
from dataclasses import dataclass

import psutil

from muster.stacks import toolchain
from muster.stacks.local.node import LocalNode
from tests.support.faulty_link import FaultyLink
from tests.support.lab import eventually


@dataclass(frozen=True)
class _Host(LocalNode):
    settings: tuple = ()
    mounts: tuple = ()
    shell: str = ""

    def _prepare_boot(self, *details):
        command = super()._prepare_boot(*details)
        config, passwd = self.root / ".node/sshd_config", self.root / ".node/passwd"
        config.write_text("".join(f"{line}\n" for line in self.settings) + config.read_text())  # the first wins
        if self.shell:
            passwd.write_text(f"{passwd.read_text().rpartition(':')[0]}:{self.shell}\n")
        at = command.index("--chdir")
        return [*command[:at], *self.mounts, *command[at:]]


class OwnHosts:
    def __init__(self, lab):
        self._lab = lab
        self.folder = lab.root / "home/.ssh"
        self.folder.mkdir()
        self._nodes = {}
        self.key = self.new_key("id_ed25519")

    def new_key(self, name, passphrase=""):
        key = self.folder / name
        self.tool("ssh-keygen", "-q", "-t", "ed25519", "-a", "1", "-N", passphrase, "-f", key)
        return key

    def tool(self, program, *words, env=None):
        command = [toolchain.require(program), *words]
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "start_new_session": True}
        return subprocess.run(command, env=self._lab.env | (env or {}), check=True, **options).stdout

    def start_agent(self, key, passphrase):
        socket = self._lab.root / "agent"
        command = [toolchain.require("ssh-agent"), "-D", "-a", socket.name]  # a socket's path must be short
        subprocess.Popen(command, cwd=socket.parent, env=self._lab.env, stdout=subprocess.DEVNULL)
        eventually(socket.exists)
        self._lab.env["SSH_AUTH_SOCK"] = str(socket)
        typist = self._lab.root / "typist"
        typist.write_text(f"#!/bin/sh\necho {passphrase}\n")
        typist.chmod(0o700)
        self.tool("ssh-add", key, env={"SSH_ASKPASS": str(typist), "SSH_ASKPASS_REQUIRE": "force"})

    def boot(self, name, key=None, **quirks):
        """The lab deletes it. Its quirks are sshd's `settings`, bubblewrap's `mounts` and a login `shell`."""
        node = self._nodes[name] = _Host(self._lab.root / "state/muster/local/own" / name, **quirks)
        node.start((key or self.key).with_suffix(".pub").read_text().strip(), confined=True)
        return node

    def home(self, name):
        return self._nodes[name].root / "home/muster"

    def address(self, name):
        endpoint = self._nodes[name].endpoint()
        return f"{endpoint.user}@{endpoint.address}:{endpoint.port}"

    def alias(self, alias, name=None, *lines, file="config"):
        endpoint = self._nodes[name or alias].endpoint()
        lines = [f"HostName {endpoint.address}", f"Port {endpoint.port}", f"User {endpoint.user}", *lines]
        self.append(file, f"Host {alias}\n" + "".join(f"  {line}\n" for line in lines))

    def trust(self, name, known_as=None, key_of=None):
        endpoint = self._nodes[name].endpoint()
        key = (self._nodes[key_of or name].root / ".node/host_key.pub").read_text()
        self.append("known_hosts", f"{known_as or f'[{endpoint.address}]:{endpoint.port}'} {key}")

    def add(self, name, **quirks):
        node = self.boot(name, **quirks)
        self.alias(name)
        self.trust(name)
        return node

    def add_behind_link(self, name, **quirks):
        """Returns a FaultyLink, through which all of the user's traffic to the host goes."""
        endpoint = self.boot(name, **quirks).endpoint()
        link = FaultyLink((endpoint.address, endpoint.port))
        lines = [f"HostName {link.address}", f"Port {link.port}", f"User {endpoint.user}", f"HostKeyAlias {name}"]
        self.append("config", f"Host {name}\n" + "".join(f"  {line}\n" for line in lines))
        self.trust(name, known_as=name)
        return link

    @contextlib.contextmanager
    def frozen(self, name):
        """Suspends all that runs on the host, so that it answers neither the user nor its peers."""
        boot = self._nodes[name]._last_boot().process.find()
        with contextlib.ExitStack() as thaw:
            for process in boot.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
                    thaw.callback(process.resume)
            yield

    def as_account_home(self):
        """A wrapper under which the lab's home is the account's too, as it is for most people."""
        passwd = self._lab.root / "passwd"
        passwd.write_text(f"me:x:{os.getuid()}:{os.getgid()}::{self.folder.parent}:/bin/sh\n")
        mounts = ["--dev-bind", "/", "/", "--ro-bind", passwd, "/etc/passwd", "--tmpfs", "/etc/ssh"]
        return [toolchain.require("bwrap"), "--unshare-user", *mounts]

    def append(self, file, text):
        with (self.folder / file).open("a") as stream:
            stream.write(text)

    def disk(self, name):
        """All that is on it, but for its sshd's own files."""
        root, found = self._nodes[name].root, {}
        for path in root.rglob("*"):
            if (relative := path.relative_to(root)).parts[0] not in (".node", "run"):
                content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
                found[str(relative)] = (content, oct(path.lstat().st_mode))
        return found

    def commands(self, name):
        """What runs there, but for its sshd."""
        boot = self._nodes[name]._last_boot().process.find()
        found = []
        for process in boot.children(recursive=True):
            try:
                found += [" ".join(process.cmdline())] if not process.name().startswith(("sshd", "bwrap")) else []
            except psutil.Error:
                continue
        return sorted(filter(None, found))
