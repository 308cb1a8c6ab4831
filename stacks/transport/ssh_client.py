"""Resolves hosts with the user's own OpenSSH client, the only one that understands all of ssh_config.

`ssh -G` resolves a host at each use. Its answer is written out as a self-contained configuration, so the same
lines serve muster's connections, `muster ssh` and `muster ssh-config`.
"""

import functools
import os
import pwd
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from muster.schemas.diagnostics import failure
from muster.schemas.spec import SshHost
from muster.stacks import toolchain
from muster.stacks.machines import SshRoute

Settings = dict[str, list[str]]

_MAX_JUMPS = 10
_ONE_PATH = ("identityfile", "certificatefile", "identityagent", "revokedhostkeys", "pkcs11provider")
_PATH_LISTS = ("userknownhostsfile", "globalknownhostsfile")
# Settings that are already resolved, or that suit only interactive sessions.
_OMITTED = re.compile(
    r"host|canonical.*|control.*|(local|remote|dynamic)forward|(permitlocal|local|remote)command|requesttty"
    r"|sessiontype|stdinnull|forkafterauthentication|tunnel.*|loglevel|logverbose|proxyjump|tag"
)
_HOP = re.compile(r"(?:ssh://)?(?:(?P<user>.*)@)?(?:\[(?P<bracketed>.*)\]|(?P<name>[^:]*))(?::(?P<port>\d+))?")


def config_for(names: Sequence[str], route: SshRoute, config: Path) -> str:
    """Returns the Host blocks for the file `config`, in which the host is called `names`."""
    return blocks(names, hops_to(route), config)


def program(name: str = "ssh") -> Path:
    if not (found := toolchain.find(name)):
        raise failure(
            "No SSH client", f"Your own hosts and Slurm are reached with {name}.", "Install OpenSSH's client."
        )
    return found


def run(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    """Runs a command with no terminal, so that not even a ProxyCommand can prompt."""
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=environment(),
        start_new_session=True,
        check=False,
    )


def environment() -> dict[str, str]:
    return {**os.environ, "SSH_ASKPASS_REQUIRE": "never"}


def folder() -> Path:
    """Returns the user's .ssh folder. OpenSSH uses the account's, but in a container or CI the keys may be in $HOME."""
    own = Path.home() / ".ssh"
    return own if own.is_dir() else _account_folder()


def _account_folder() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir, ".ssh")
    except KeyError:
        raise failure("No account", "ssh runs only for a user in /etc/passwd.", "Add this one there.") from None


def hops_to(route: SshRoute, file: Path | None = None) -> list[Settings]:
    """Returns the settings of the host, then of its jump host, and so on. `file` stands in for ~/.ssh/config."""
    hops = [_resolve(route.host, [f"ProxyCommand={route.proxy_command}"] if route.proxy_command else [], file)]
    while jumps := hops[-1].get("proxyjump"):
        earlier, _, last = jumps[0].rpartition(",")
        if len(hops) > _MAX_JUMPS or not (hop := _HOP.fullmatch(last)):
            detail = f"The jump hosts of {route.host.name} are invalid, or form a loop."
            raise failure("Unusable SSH configuration", detail, f"Check ProxyJump in {folder()}/config.")
        host = SshHost(hop["bracketed"] or hop["name"], hop["user"], int(hop["port"]) if hop["port"] else None)
        hops.append(_resolve(host, [f"ProxyJump={earlier}"] if earlier else [], file))
    return hops


def _resolve(host: SshHost, options: list[str], file: Path | None) -> Settings:
    words = [word for option in options for word in ("-o", option)]
    words += ["-l", host.user] if host.user else []
    words += ["-p", str(host.port)] if host.port else []
    if host.identity_file:
        words += ["-o", "IdentityFile=" + _quoted(os.path.abspath(os.path.expanduser(host.identity_file)))]  # noqa: PTH100, PTH111
    mine, accounts = folder(), _account_folder()
    if file:
        words += ["-F", str(file)]
    elif mine != accounts:
        words += ["-F", str(mine / "config") if (mine / "config").exists() else os.devnull]
    settings = _read_settings(*words, "--", host.name)
    if mine != accounts:
        in_home = re.compile(rf"^(~|%d|{re.escape(str(accounts.parent))}(?=/\.ssh/))/")
        for key in settings.keys() & {*_ONE_PATH, *_PATH_LISTS}:
            settings[key] = [in_home.sub(lambda _: f"{mine.parent}/", path) for path in settings[key]]
    # These two stand for the name that was typed, which the written configuration does not use.
    tokens = {"n": host.name, "k": settings.get("hostkeyalias", [host.name])[0], "%": "%%"}
    for key in settings.keys() & {"proxycommand", "knownhostscommand", *_ONE_PATH}:
        settings[key] = [re.sub("%([nk%])", lambda match: tokens[match[1]], value) for value in settings[key]]
    if settings["stricthostkeychecking"] == ["false"]:  # which would also let a changed key pass
        settings["stricthostkeychecking"] = ["accept-new"]
    return settings


def _read_settings(*words: str) -> Settings:
    done = run([str(program()), "-G", *words])
    if done.returncode:
        stderr = " ".join(done.stderr.split())[-600:]
        raise failure("Unusable SSH configuration", f"ssh said: {stderr}", f"Fix {folder()}/config.")
    settings: Settings = {}
    for line in done.stdout.splitlines():
        key, _, value = line.partition(" ")
        values = re.split(r" (?=[/~])", value) if key.lower() in _PATH_LISTS else [value]
        settings.setdefault(key.lower(), []).extend(values)
    return settings


@functools.cache
def _defaults() -> Settings:
    return _read_settings("-F", os.devnull, "host") | {"hostname": [], "user": [], "port": []}


def blocks(names: Sequence[str], hops: list[Settings], config: Path) -> str:
    text = ""
    for number, settings in enumerate(hops):
        lines = []
        for key, values in settings.items():
            if values != _defaults().get(key) and not _OMITTED.fullmatch(key):
                lines += _lines(key, values)
        if number and (path := control_path(settings)):  # which the user may have opened with a second factor
            lines.append(f"controlpath {_quoted(path.replace('%', '%%'))}")
        if number + 1 < len(hops):  # ProxyJump itself passes the file's name on without quotes
            jump = [str(program()), "-F", str(config), "-o", "LogLevel=ERROR", f"{names[-1]}-jump{number + 1}"]
            lines.append(f"proxycommand {shlex.join(jump).replace('%', '%%')} -W '[%h]:%p'")
        heading = f"{names[-1]}-jump{number}" if number else " ".join(names)
        text += f"Host {heading}\n" + "".join(f"  {line}\n" for line in lines)
    return text


def control_path(settings: Settings) -> str | None:
    """Returns the socket of the connection that the user's own logins to a host share, if there is one."""
    return next((path for path in settings.get("controlpath", ()) if Path(path).is_socket()), None)


def _lines(key: str, values: list[str]) -> list[str]:
    if key in (*_PATH_LISTS, "setenv"):
        return [" ".join([key, *map(_quoted, values)])]
    if key == "hostname":
        return [f"{key} {values[0].replace('%', '%%')}"]
    return [f"{key} {_quoted(value) if key in _ONE_PATH else value}" for value in values]


def _quoted(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
