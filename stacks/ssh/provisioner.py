"""The ssh cloud's provisioner. It makes nothing, and no host is ever gone: only state says which there are."""

import ipaddress
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from muster.schemas.diagnostics import Diagnostic, MusterError, error, note, raise_errors
from muster.schemas.spec import SshHost
from muster.stacks.machines import Blueprint, Endpoint, Identity, LiveMachine, Shape, Site, SshRoute
from muster.stacks.operation import Operation
from muster.stacks.provider import Provisioner
from muster.stacks.retry import poll
from muster.stacks.transport import ssh_client, ssh_login

_AT_ONCE = 8  # they may share a jump host, whose sshd drops handshakes beyond ten
_ANSWER_TIMEOUT = 90
_QUESTION = """bash -c 'echo "muster-reached $((100 * BASH_VERSINFO[0] + BASH_VERSINFO[1])) $SSH_CONNECTION"'"""
_ANSWER = re.compile(r"muster-reached (?P<bash>\d+) (?:\S+ \S+ (?P<address>[0-9A-Fa-f:.]+) (?P<port>\d+))?")


class SshProvisioner(Provisioner):
    """Chooses which hosts are in a cluster. The engine cleans those that leave, as it does any shared machine."""

    def __init__(self) -> None:
        self._reached: dict[str, Endpoint] = {}  # by key
        self._converged: dict[str, list[LiveMachine]] = {}  # by lineage, until state has them

    def dry_run(self, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> list[Site]:
        _reach([machine.shape for machine in blueprint.machines])
        return self.preflight(blueprint, warn)

    def check(self, blueprint: Blueprint, operation: Operation) -> None:
        """Logs in to each new or changed host, so that a mistyped one costs no job and is never recorded."""
        changed = [m for m in blueprint.machines if blueprint.cluster.address(m.key) in operation.actions]
        try:
            endpoints = _reach([operation.reveal(machine.shape) for machine in changed])
        except MusterError as problem:
            raise MusterError(*problem.diagnostics, note("Nothing was changed", "Every host must answer.")) from None
        for machine, endpoint in zip(changed, endpoints, strict=True):
            self._reached[machine.key] = replace(endpoint, route=_route_to(machine.shape))  # without credentials

    def converge(self, blueprint: Blueprint, operation: Operation) -> None:
        cluster, hosts = blueprint.cluster, []
        for machine in blueprint.machines:
            old = cluster.endpoints[machine.key][0] if machine.id else None
            endpoint = _updated(old, self._reached.get(machine.key))
            host_id = machine.id or f"{endpoint.user}@{endpoint.address}/{machine.key}"
            hosts.append(LiveMachine(machine.key, host_id, "running", (endpoint,)))
        self._converged[cluster.lineage] = hosts

    def observe(self, cluster: Identity) -> list[LiveMachine]:
        """Lists the hosts as they joined. A colleague's ssh_config may differ, and that must restart nothing."""
        if cluster.lineage in self._converged:
            return self._converged[cluster.lineage]
        return [LiveMachine(key, known, "running", cluster.endpoints[key]) for known, key in cluster.machines.items()]

    def diagnose(self, known: Sequence[Identity]) -> Iterator[Diagnostic]:
        if known:
            yield note("Own hosts", f"{ssh_client.program()} reaches them, with what is in {ssh_client.folder()}.")


def _updated(old: Endpoint | None, found: Endpoint | None) -> Endpoint:
    """Returns a host's endpoint. Its peers keep the address that they know, unless the spec says otherwise."""
    if not found:
        assert old, "a new host is reached first"
        return old
    if old and old.route and found.route and old.route.host.private_address == found.route.host.private_address:
        return replace(old, route=found.route)
    return found


def _reach(shapes: Sequence[Shape]) -> list[Endpoint]:
    """Logs in to each host, and changes nothing. Raises with all that do not answer."""
    with ThreadPoolExecutor(_AT_ONCE) as pool:
        results = list(pool.map(_endpoint_or_why_not, map(_route_to, shapes)))
    raise_errors(list(dict.fromkeys(result for result in results if isinstance(result, Diagnostic))))
    return [result for result in results if isinstance(result, Endpoint)]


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
        refusal = login.classify(done.stderr)
        raise MusterError(error(refusal.summary, f"{where} cannot be reached.", refusal.advice))
    if not answer or int(answer["bash"]) < 401:
        said = (done.stdout + done.stderr).strip()[-300:]
        detail = f"{where} did not start bash 4.1 or later."
        if not answer:
            detail += f" It said: {said}"
        raise MusterError(error("Unsuitable host", detail, "Install it there, and check the user's shell."))
    # The address at which the login arrived is the host's own, behind any NAT or jump host. A tunnel's end is not.
    arrived = answer["address"]
    is_tunnel = arrived and ipaddress.ip_address(arrived).is_loopback and not _is_local(address)
    private = route.host.private_address or (address if is_tunnel or not arrived else arrived)
    return Endpoint(user, address, port, private, private_port=int(answer["port"] or port), route=route)


def _ask(login: ssh_login.Login, scratch: Path) -> subprocess.CompletedProcess[str]:
    """Asks, and ends with the answer, since a daemon that the login shell starts may keep the session open."""
    stdout, stderr = scratch / "out", scratch / "err"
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
        for _ in poll(0.01, _ANSWER_TIMEOUT):
            if ssh.poll() is not None or _ANSWER.search(stdout.read_text(errors="replace")):
                break
        else:
            return subprocess.CompletedProcess([], ssh_login.FAILED, "", "The login timed out.")
    finally:
        ssh.terminate()
        ssh.wait()
    return subprocess.CompletedProcess([], ssh.returncode, *(f.read_text(errors="replace") for f in (stdout, stderr)))


def _is_local(address: str) -> bool:
    return address in ("localhost", "::1") or address.startswith("127.")


open_provisioner = SshProvisioner
