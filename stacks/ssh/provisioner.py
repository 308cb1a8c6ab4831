"""The ssh cloud's heavy half. It makes nothing, and no host is ever gone: only state says which there are."""

import ipaddress
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from muster.schemas.diagnostics import Diagnostic, MusterError, error, note, raise_errors
from muster.schemas.spec import SshHost
from muster.stacks.errors import CloudError
from muster.stacks.machines import (
    Blueprint,
    Deviation,
    Endpoint,
    Identity,
    LiveMachine,
    Resource,
    Shape,
    Site,
    SshRoute,
)
from muster.stacks.provider import Backend
from muster.stacks.transport import ssh_client, ssh_login

_AT_ONCE = 8  # they may share a jump host, whose sshd drops handshakes beyond ten
_ANSWER_TIMEOUT = 90
_QUESTION = """bash -c 'echo "muster-reached $((100 * BASH_VERSINFO[0] + BASH_VERSINFO[1])) $SSH_CONNECTION"'"""
_ANSWER = re.compile(r"muster-reached (?P<bash>\d+) (?:\S+ \S+ (?P<address>[0-9A-Fa-f:.]+) (?P<port>\d+))?")


def open_provisioner() -> Backend:
    return SshBackend()


class SshBackend:
    login_timeout = 60.0

    def reach(self, shapes: Sequence[Shape]) -> list[Endpoint]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            results = list(pool.map(_endpoint_or_why_not, map(_route_to, shapes)))
        raise_errors(list(dict.fromkeys(result for result in results if isinstance(result, Diagnostic))))
        return [result for result in results if isinstance(result, Endpoint)]

    def prepare(self, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> list[Site]:
        self.reach([machine.shape for machine in blueprint.machines])
        return [blueprint.cluster.site]

    def observe(self, cluster: Identity) -> list[LiveMachine]:
        """As they were when they joined. A colleague's ssh_config may differ, and that must restart nothing."""
        return [LiveMachine(key, known, "running", cluster.endpoints[key]) for known, key in cluster.machines.items()]

    def program(self, blueprint: Blueprint) -> None:
        return None

    def complete(self, blueprint: Blueprint, discarded: Sequence[Resource]) -> bool:
        return False

    def classify(self, message: str) -> CloudError:
        return CloudError("permanent", error("Hosts failed", message))

    def inspect(self, blueprint: Blueprint) -> list[Deviation]:
        return []

    def halted_themselves(self, cluster: Identity) -> bool:
        return False

    def remove(self, cluster: Identity, machines: Sequence[LiveMachine]) -> None:
        """A host is left, never deleted."""

    def sweep(self, cluster: Identity, recorded: Collection[str]) -> None:
        """There is nothing but the hosts."""

    def obstacles(self, cluster: Identity) -> list[str]:
        return []

    def console(self, cluster: Identity, machine_id: str) -> str:
        return ""

    def diagnose(self, known: Sequence[Identity]) -> Iterator[Diagnostic]:
        if known:
            yield note("Own hosts", f"{ssh_client.program()} reaches them, with what is in {ssh_client.folder()}.")


def _route_to(shape: Shape) -> SshRoute:
    given = shape.attributes.get
    host = SshHost(
        shape.attributes["host"], given("user"), given("port"), given("private_address"), given("identity_file")
    )
    return SshRoute(host, given("proxy_command"))


def _endpoint_or_why_not(route: SshRoute) -> Endpoint | Diagnostic:
    try:
        return _endpoint(route)
    except MusterError as problem:
        return problem.diagnostics[0]


def _endpoint(route: SshRoute) -> Endpoint:
    with tempfile.TemporaryDirectory(prefix="muster-") as scratch:
        login = ssh_login.Login(route, Path(scratch), ssh_login.CONNECT_TIMEOUT)
        done = _ask(login, Path(scratch))
    settings, answer = login.settings, _ANSWER.search(done.stdout)
    user, address, port = settings["user"][0], settings["hostname"][0], int(settings["port"][0])
    where = f"{route.host.name} ({user}@{address}:{port})"
    if not answer and done.returncode == ssh_login.FAILED:
        refusal = login.refusal(done.stderr)
        raise MusterError(error(refusal.summary, f"{where} cannot be reached.", refusal.advice))
    if not answer or int(answer["bash"]) < 401:
        said = (done.stdout + done.stderr).strip()[-300:]
        detail = f"{where} did not start bash 4.1 or later." + f" It said: {said}" * (not answer)
        raise MusterError(error("Unsuitable host", detail, "Install it there, and check the user's shell."))
    # The address at which the login arrived is the host's own, behind any NAT or jump host. A tunnel's end is not.
    arrived = answer["address"]
    is_tunnel = arrived and ipaddress.ip_address(arrived).is_loopback and not _is_local(address)
    private = route.host.private_address or (address if is_tunnel or not arrived else arrived)
    return Endpoint(user, address, port, private, private_port=int(answer["port"] or port), route=route)


def _ask(login: ssh_login.Login, scratch: Path) -> subprocess.CompletedProcess[str]:
    """Ends with the answer, since a daemon that the login shell starts may keep the session open."""
    stdout, stderr, deadline = scratch / "out", scratch / "err", time.monotonic() + _ANSWER_TIMEOUT
    with stdout.open("wb") as out, stderr.open("wb") as err:
        ssh = subprocess.Popen(
            [*login.command(), _QUESTION],
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=err,
            env=ssh_client.environment(),
            start_new_session=True,
        )
    try:
        while ssh.poll() is None and not _ANSWER.search(stdout.read_text(errors="replace")):
            if time.monotonic() > deadline:
                return subprocess.CompletedProcess([], ssh_login.FAILED, "", "The login timed out.")
            time.sleep(0.01)
    finally:
        ssh.terminate()
        ssh.wait()
    return subprocess.CompletedProcess([], ssh.returncode, *(f.read_text(errors="replace") for f in (stdout, stderr)))


def _is_local(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")
