"""Runs scripts in an image where there is no Docker: under a site's Apptainer or Singularity, or Slurm's Pyxis.

Nothing lasts between two scripts but the home. The node's file `site-container` says how to enter the image.
"""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

from . import context, programs
from .container_engine import RegistryLogin, names_registry
from .context import HOME, NODE, SHARED
from .files import load, publish
from .messages import Refused, decode, encode, message, remote

_RECORD, _IMAGES = NODE / "site-container", SHARED / "images"
_PYXIS = "pyxis"
# The image's PATH is to stay, and the host's programs are of no use inside.
_INSIDE = ("env", "MUSTER_KEEPS_PATH=1", "MUSTER_BIN=")


@message
@dataclass(frozen=True)
class Settings:
    image: str
    runtime: str  # empty takes whichever the site has
    has_gpus: bool


@remote
@context.work
def arrange(settings: Settings | None, login: RegistryLogin) -> None:
    """Fetches the image, unless the home has it, and has scripts run inside from now on. None ends that."""
    if not settings:
        _RECORD.unlink(missing_ok=True)
        return
    runtime = settings.runtime or _find_runtime()
    file = _IMAGES / f"{_id_of(settings.image)}.{'sqsh' if runtime == _PYXIS else 'sif'}"
    if not file.exists():
        _fetch(runtime, settings.image, file, login)
    entering = _entering(runtime, file, settings.has_gpus)
    programs.run(*entering, "bash", "-c", ":", is_slow=True).require(f"Cannot run bash in {settings.image}")
    publish(_RECORD, encode([settings.image, entering]))


def words_to_enter(*, has_terminal: bool = False) -> list[str]:
    """Returns what goes before a command that is to run in the image, or nothing if the node has none."""
    words: list[str] = decode(os.fsencode(load(_RECORD)))[1] if _RECORD.exists() else []
    return [words[0], "--pty", *words[1:]] if has_terminal and words[:1] == ["srun"] else words


def image_id() -> str:
    """Returns what tells the node's image from others in a file's name, or nothing if it has none."""
    return f"-{_id_of(decode(os.fsencode(load(_RECORD)))[0])}" if _RECORD.exists() else ""


def _id_of(image: str) -> str:
    return hashlib.sha256(image.encode()).hexdigest()[:16]


def _find_runtime() -> str:
    found = programs.run("bash", "-lc", "command -v apptainer || command -v singularity")
    if found.ok:
        return found.text.rpartition("\n")[2]
    if "--container-image" in programs.run("srun", "--help").text:
        return _PYXIS
    fix = "Name one in config.slurm.container_runtime, or remove image_id."
    raise Refused(f"A docker: image needs Apptainer, Singularity or Pyxis, and this node shows none. {fix}")


def _fetch(runtime: str, image: str, file: Path, login: RegistryLogin) -> None:
    _IMAGES.mkdir(exist_ok=True)
    # Layers are not cached, since they would count against the quota twice.
    with tempfile.TemporaryDirectory(dir=_IMAGES) as scratch:
        draft = Path(scratch, file.name)
        if runtime == _PYXIS:
            source = image.replace("/", "#", 1) if names_registry(image) else image
            words = [*_srun(), f"--container-image={source}", f"--container-save={draft}", "true"]
            variables = {"ENROOT_CONFIG_PATH": scratch} if login.username else {}
            host = re.sub(r"^docker\.io$", "auth.docker.io", login.server)
            publish(Path(scratch, ".credentials"), f"machine {host} login {login.username} password {login.password}\n")
        else:
            words = [runtime, "--quiet", "pull", str(draft), f"docker://{image}"]
            settings = {"CACHEDIR": scratch}
            if login.username:
                settings.update(DOCKER_USERNAME=login.username, DOCKER_PASSWORD=login.password)
            prefix = "SINGULARITY" if "singularity" in os.path.basename(runtime) else "APPTAINER"
            variables = {f"{prefix}_{name}": value for name, value in settings.items()}
        programs.run(*_as_at_login(words), variables=variables, is_slow=True).require(f"Cannot pull {image}")
        draft.replace(file)


def _entering(runtime: str, file: Path, has_gpus: bool) -> list[str]:
    folders = [str(HOME), context.environment()["MUSTER_USER_HOME"]]
    if runtime == _PYXIS:
        mounts = ",".join(f"{folder}:{folder}" for folder in folders)
        options = [f"--container-image={file}", f"--container-mounts={mounts}", "--no-container-mount-home"]
        return [*_srun(), *options, *_INSIDE, f"HOME={HOME}"]
    gpus = ["--rocm" if os.path.exists("/dev/kfd") else "--nv"] if has_gpus else []
    words = [runtime, "--silent", "exec", *gpus, "--bind", folders[1], "--home", folders[0], str(file), *_INSIDE]
    return _as_at_login(words)


def _as_at_login(words: list[str]) -> list[str]:
    """Runs a program with the site's settings, the helpers that lie beside it, and the envs, which may name a proxy."""
    script = '. /etc/profile >/dev/null 2>&1; . "$0"; [[ $1 != /* ]] || PATH=$PATH:${1%/*}; exec "$@"'
    return ["bash", "--norc", "-c", script, str(NODE / "env"), *words]


def _srun() -> list[str]:
    node = context.environment()["SLURMD_NODENAME"]
    return ["srun", "--overlap", "--whole", "--unbuffered", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
