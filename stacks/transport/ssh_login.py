"""An unattended login with the user's own OpenSSH client, and the meaning of its errors."""

import os
from pathlib import Path

from muster.stacks.machines import SshRoute
from muster.stacks.transport.link import ConnectionFailed
from muster.stacks.transport.ssh_client import blocks, folder, hops_to, program, run

CONNECT_TIMEOUT = 15
FAILED = 255  # ssh's own exit status

_UNATTENDED = """\
BatchMode yes
LogLevel ERROR
ForwardAgent no
ForwardX11 no
ServerAliveInterval 15
ServerAliveCountMax 4
"""


class Login:
    """A login to one host that never prompts. Its configuration file is in `scratch`."""

    def __init__(self, route: SshRoute, scratch: Path, timeout: float, file: Path | None = None) -> None:
        self._route, self._config = route, scratch / "config"
        self._hops = hops_to(route, file)
        self.settings = self._hops[0]
        # The user's own ConnectTimeout comes first, and so wins.
        last = f"Host *\n  ConnectTimeout {max(5, round(timeout))}\n"
        self._config.write_text(_UNATTENDED + blocks(["host"], self._hops, self._config) + last)

    def command(self, *options: str) -> list[str]:
        return [str(program()), "-F", str(self._config), "-T", *options, "host"]

    def classify(self, stderr: str) -> ConnectionFailed:
        lines = [line.strip() for line in stderr.splitlines() if line.strip() and "UNKNOWN port" not in line]
        cause = "ssh said: " + " ".join(lines[-2:])
        if "IDENTIFICATION HAS CHANGED" in stderr or "REVOKED" in stderr:
            where = " ".join(line for line in lines if line.startswith("Offending"))
            advice = "Another machine may have this address. If it was rebuilt, remove the old key with ssh-keygen -R."
            return ConnectionFailed("SSH host key changed", f"{advice} {where} {cause}", final=True)
        if "Host key verification failed" in stderr:
            host = self._route.host
            target = f"{host.user}@{host.name}" if host.user else host.name
            by_hand = f"ssh -p {host.port} {target}" if host.port else f"ssh {target}"
            advice = f"Run `{by_hand}` once and check the key, or set StrictHostKeyChecking accept-new for it."
            return ConnectionFailed("SSH host key unknown", f"{advice} {cause}", final=True)
        if "Permission denied" in stderr or "Too many authentication failures" in stderr:
            keys = (key for hop in self._hops for key in hop.get("identityfile", ()))
            if locked := next(filter(_has_passphrase, keys), None):
                advice = f"muster never asks for one. If {locked} is the key for this host, give it to your agent"
                return ConnectionFailed("SSH key needs a passphrase", f"{advice} with ssh-add. {cause}", final=True)
            advice = "Check the user, and that your agent (ssh-add -l) or IdentityFile has the key."
            return ConnectionFailed("SSH key denied", f"{advice} Passwords are never asked for. {cause}", final=True)
        if "Could not resolve hostname" in stderr:
            advice = f"Check its spelling, or define it in {folder()}/config. {cause}"
            return ConnectionFailed("Unknown host", advice, final="Temporary" not in stderr)
        if "Connection refused" in stderr:
            return ConnectionFailed("SSH connection refused", f"Check the port, and that sshd runs. {cause}")
        if "timed out" in stderr:
            advice = "Nothing answers: check the address, the firewall and any VPN."
            return ConnectionFailed("SSH timed out", f"{advice} {cause}")
        return ConnectionFailed("SSH connection failed", cause)


def _has_passphrase(key: str) -> bool:
    path = os.path.expanduser(key)  # noqa: PTH111 (Path raises for an unknown user)
    return Path(path).is_file() and "passphrase" in run([str(program("ssh-keygen")), "-yP", "", "-f", path]).stderr
