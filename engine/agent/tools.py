"""Puts tools.sh where scripts find it, and downloads for it."""

from __future__ import annotations

import contextlib
import os
import shlex
from dataclasses import dataclass

from . import commands, containers, context, programs, site_container, steps
from .context import AGENT, NODE, SHARED
from .files import load, publish
from .messages import Refused, message, remote

_HOOK = NODE / "tools/provide.hook"
_SHARED_WITH = NODE / "tools/shared-with"  # the container that has the present hook, if there is one
_INSTALLER = NODE / "installer"

# A line of a .pth file. With it the venv passes for a system's Python, which is all that `uv --system` installs into.
_AS_SYSTEM = (
    'import os, sys; "MUSTER_AS_SYSTEM" in os.environ and exec("import sysconfig; '
    "sysconfig.get_config_vars()['installed_base'] = sys.base_prefix = sys.prefix; "
    "sysconfig.get_preferred_scheme = lambda key: 'posix_prefix'\")"
)
# Stands in for pip in a venv that has none yet, so that `python -m pip` gets it provided.
_ABSENT_PIP = """import os, sys
if __name__ != "__main__":
    raise ModuleNotFoundError("No module named 'pip'", name="pip")
os.execv(os.path.dirname(sys.prefix) + "/ahead/pip", ["pip", *sys.argv[1:]])
"""


@message
@dataclass(frozen=True)
class Lacking:
    names: list[str]
    needs_download: bool


@remote
def lay_out(channel_host: str) -> None:
    """Lets scripts find the tools, and installs none. A failure must not keep a script from running."""
    hook, container = _hook(channel_host), load(NODE / "container/facts") or "none"
    if context.SHARES_HOME:
        with contextlib.suppress(OSError):
            _link_shared_folder()
    if load(_HOOK) == hook and load(_SHARED_WITH) == container:
        return
    with contextlib.suppress(OSError, Refused):
        _HOOK.parent.mkdir(exist_ok=True)
        _SHARED_WITH.unlink(missing_ok=True)
        publish(_HOOK, hook, mode=0o755)
        containers.share_with_scripts([_HOOK])
        publish(_SHARED_WITH, container)


def _link_shared_folder() -> None:
    """Keeps one copy of the tools, and of what scripts install with them, for all the hosts that run one image."""
    folder, draft = SHARED / f"tools{site_container.image_id()}", NODE / f"tools.{os.urandom(4).hex()}"
    folder.mkdir(exist_ok=True)
    draft.symlink_to(folder)
    draft.replace(_HOOK.parent)


@remote
def provide_if_possible(names: list[str], exports: str, step: str) -> None:
    """Installs what it can of those that are lacking, with no client attached. A failure goes into that step's log."""
    try:
        if (lacking := find_lacking(names, exports)).names:
            provide(lacking, exports)
    except Refused as refusal:
        steps.note_in_log(step, f"could not provide all of {', '.join(names)}, and going on. {refusal}")


@remote
def find_lacking(names: list[str], exports: str) -> Lacking:
    """Tries the tools where scripts run. `exports` are a step's variables, which may name a proxy or a channel."""
    names_text, download = _call_in_login("list_lacking", names, exports).split("\0")[-2:]
    return Lacking(names_text.split(), bool(download))


@remote
@context.work
def provide(lacking: Lacking, exports: str) -> None:
    """Installs all that it can, and refuses if that is not all."""
    cause = None
    if lacking.needs_download and containers.has_container():
        try:
            _fetch_for_container(exports)
        except Refused as refusal:
            cause = refusal
    try:
        _call_in_login("provide_all", lacking.names, exports)
    except Refused as refusal:
        _SHARED_WITH.unlink(missing_ok=True)  # so that the next `lay_out` brings a failed tool's links back
        raise cause or refusal from None


def _call_in_login(function: str, names: list[str], exports: str) -> str:
    output = {1: bytearray(), 2: bytearray()}
    script = f'conda_kind=$(type -t conda) "$BASH" "${{MUSTER_TOOLS:?}}/{_HOOK.name}" {shlex.join([function, *names])}'
    if code := commands.run(script, exports, lambda data, descriptor: output[descriptor].extend(data)):
        raise Refused(os.fsdecode(bytes(output[2])).strip() or f"{function} exited {code}.")
    return os.fsdecode(bytes(output[1]))


def _fetch_for_container(exports: str) -> None:
    """Downloads the installer on the host, since many containers cannot."""
    script = f'{load(NODE / "env")}\n{exports}\nexec "$BASH" {shlex.quote(str(_HOOK))} fetch_installer\n'
    done = programs.run("bash", "--norc", stdin=os.fsencode(script), is_slow=True)
    if not done.ok:
        raise Refused(done.complaint)
    containers.share_with_scripts([_INSTALLER / "bin/micromamba", _INSTALLER / "authorities.pem"])


def _hook(channel_host: str) -> str:
    settings = {
        "fetcher": load(AGENT / "micromamba.py"),
        "as_system": _AS_SYSTEM,
        "absent_pip": _ABSENT_PIP,
        "agent_python": os.path.realpath(AGENT / "muster-agent"),
        "channel_host": channel_host,
        "is_local": "yes" if "MUSTER_LOCAL_NODE" in context.environment() else "",
    }
    lines = "".join(f"{name}={shlex.quote(value)}\n" for name, value in settings.items())
    return "#!/usr/bin/env bash\n" + load(AGENT / "tools.sh").replace("\n# settings\n", f"\n{lines}")
