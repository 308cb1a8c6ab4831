"""Finds a cluster's login node, and keeps one connection to it for the whole process."""

import atexit
import contextlib
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from muster.schemas.diagnostics import MusterError, error, listed
from muster.schemas.spec import SshHost
from muster.stacks.errors import CloudError, NoAccess
from muster.stacks.machines import Site, SshRoute
from muster.stacks.slurm.catalog import ANY_CLUSTER
from muster.stacks.slurm.shell import Answer, Shell
from muster.stacks.slurm.spec_checks import PLAIN_NAME
from muster.stacks.transport import ssh_client, ssh_login
from muster.stacks.transport.link import ConnectionFailed
from muster.stacks.transport.openssh_connection import OpenSshConnection

HERE = ""
"""The host that is this machine."""

_NOT_FOUND = 127
_open: dict[str, "LoginNode"] = {}
_opening: dict[str, threading.Lock] = {}


class LoginNode:
    def __init__(self, host: str) -> None:
        self.host, self.title = host, host or "this machine"
        self.ssh = _connect(host) if host else None
        self.words = self.ssh.session_command() if self.ssh else ["/bin/sh", "-c"]
        """What goes before a line of shell that is to run there."""
        self.shell = Shell(self.words)
        try:
            answer = self.shell.call("identify")
            if answer.code == _NOT_FOUND:
                raise NoAccess(error("No Slurm there", f"{self.title} has no sbatch.", "Name a login node."))
            self.cluster, self.user, self.user_home = answer.require("Cannot ask Slurm")
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.shell.close()
        if self.ssh:
            self.ssh.close()

    def call(self, *words: str) -> Answer:
        return self.shell.call(*words)


def of(site: Site) -> LoginNode:
    """Returns a login node of the very cluster and account that the site has pinned, by whichever name it has here."""
    pins, problems = site.pins, []
    known = [pins["host"]] if pins["host"] else hosts_for(site.region)
    for host in dict.fromkeys([*([HERE] if shutil.which("sbatch") else []), *known]):
        try:
            found = connect(host)
        except MusterError as problem:
            problems.append(problem)
            continue
        if (found.cluster, found.user) == (pins["cluster"], pins["user"]):
            return found
        detail = f"The allocation is {pins['user']}'s on {pins['cluster']}, and {found.title} leads to "
        detail += f"{found.user} on {found.cluster}."
        problems.append(NoAccess(error("Another account or cluster", detail, "Check the host's User and HostName.")))
    raise problems[-1]


def hosts_for(name: str) -> list[str]:
    """Returns the hosts that a spec's name for a cluster may stand for, the best first."""
    configured = list(_configured_hosts())
    if name in configured:
        return [name]
    if shutil.which("sbatch") and (name == ANY_CLUSTER or _is_here(name)):
        return [HERE]
    if name == ANY_CLUSTER and not configured:
        detail = "This machine has no sbatch, and ~/.slurm/config names no host."
        raise NoAccess(error("Which Slurm cluster?", detail, "Write `infra: slurm/HOST`, where `ssh HOST` works."))
    return configured if name == ANY_CLUSTER else [name]


def connect(host: str) -> LoginNode:
    with _opening.setdefault(host, threading.Lock()):
        if (old := _open.get(host)) and old.shell.is_closed:
            _open.pop(host).close()
        if host not in _open:
            _open[host] = LoginNode(host)
        return _open[host]


@atexit.register
def _close_all() -> None:
    for node in _open.values():
        node.close()


def _is_here(name: str) -> bool:
    with contextlib.suppress(MusterError):
        return connect(HERE).cluster == name
    return False


def _config() -> Path:
    return Path.home() / ".slurm/config"


def _configured_hosts() -> Iterator[str]:
    """Yields each entry's first name, but not that of a jump host. ssh itself can list none."""
    text = _config().read_text(encoding="utf-8-sig", errors="replace") if _config().is_file() else ""
    jumps = re.split(r"[\s,@:]+", " ".join(re.findall(r"(?im)^\s*Proxy(?:Jump|Command)[\s=]+(.*)", text)))
    for names in re.findall(r"(?im)^\s*Host[ \t=]+([^#\n]*)", text):
        plain = [name for name in names.replace('"', " ").split() if PLAIN_NAME.fullmatch(name)]
        yield from plain[:1] if not {*plain} & {*jumps} else ()


def _connect(host: str) -> OpenSshConnection:
    route = SshRoute(SshHost(host))
    file = _config() if _config().is_file() and _defines(_config(), route) else None
    # `ssh HOST` reads only ~/.ssh/config, so a connection that the user has opened may be known only there.
    paths = (ssh_client.control_path(ssh_client.hops_to(route, each)[0]) for each in dict.fromkeys((file, None)))
    try:
        return OpenSshConnection(route, ssh_login.CONNECT_TIMEOUT, file=file, masters=[*filter(None, paths)])
    except ConnectionFailed as problem:
        fix = problem.advice
        if problem.summary == "SSH key denied":
            fix = f"If it takes a second factor, set ControlMaster, ControlPath and ControlPersist for {host}, "
            fix += f"and log in with `ssh {host}` first. {problem.advice}"
        elif problem.summary == "Unknown host" and (others := list(_configured_hosts())):
            fix = f"~/.slurm/config has {listed(others)}. {problem.advice}"
        found = error(problem.summary, f"The login node {host} cannot be reached.", fix)
        raise (NoAccess(found) if problem.final else CloudError("transient", found)) from None


def _defines(file: Path, route: SshRoute) -> bool:
    """Whether the file has an entry for the host."""
    name = route.host.name
    return name in _configured_hosts() or ssh_client.hops_to(route, file)[0]["hostname"] != [name.lower()]
