"""What arms autostop at a boot, before any login.

Until a node is configured, that is its user data's script, which watches one file. After that it is `idle/boot.sh`,
which systemd runs on a cloud's machine, and init on a local node.
"""

from __future__ import annotations

import contextlib
import os
import shlex
from pathlib import Path
from typing import Sequence

from . import programs
from .context import HOME, NODE
from .files import load, publish

_USER_DATAS_FILE = Path("/var/lib/muster", NODE.parent.name)
_SCRIPT = NODE / "idle/boot.sh"
_MACHINE = NODE / "idle/machine"
_UNIT = Path("/etc/systemd/system/muster-autostop.service")
# After sshd, so that an apply which has started the machine can log in before the idle time is up.
# Buckets that the timer mounts again outlive it.
_UNIT_TEXT = """\
[Unit]
Description=muster's autostop timer
After=cloud-config.target remote-fs.target ssh.service sshd.service

[Service]
User={uid}
WorkingDirectory=~
EnvironmentFile=-/etc/environment
ExecStart=/bin/sh {script}
Restart=on-abnormal
KillMode=process

[Install]
WantedBy=multi-user.target
"""


def delay_user_data() -> None:
    with contextlib.suppress(OSError):  # most nodes have none
        os.utime(_USER_DATAS_FILE)


def end_user_data() -> None:
    with contextlib.suppress(OSError), _USER_DATAS_FILE.open("r+") as file:
        file.write("configured\n")


def write_script(command: Sequence[str]) -> None:
    for path, text in ((_MACHINE, _machine()), (_SCRIPT, f"exec {shlex.join(command)}\n")):
        if load(path) != text:
            publish(path, text, flush=True)


def is_same_machine() -> bool:
    """Whether the script was written here. A machine made from an image of this disk is another cluster's."""
    return load(_MACHINE) == _machine()


def enable_unit() -> None:
    """Has systemd run the script at each boot, where there is a systemd. Raises Refused if sudo does not allow it."""
    text = _UNIT_TEXT.format(uid=os.getuid(), script=_SCRIPT.relative_to(HOME))
    is_enabled = (_UNIT.parent / "multi-user.target.wants" / _UNIT.name).exists()
    if Path("/run/systemd/system").is_dir() and not (is_enabled and load(_UNIT) == text):
        install = 'umask 022 && cat >"$1" && systemctl enable --no-reload "${1##*/}" && sync -f "$1"'
        done = programs.run("sudo", "-n", "sh", "-c", install, "sh", _UNIT, stdin=text.encode())
        done.require("After a reboot, autostop will wait for a login")


def _machine() -> str:
    with contextlib.suppress(OSError):
        return Path("/var/lib/cloud/data/instance-id").read_text()
    return os.uname().nodename
