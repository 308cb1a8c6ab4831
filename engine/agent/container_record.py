"""What the node knows of its container, and how to call the functions of inside.sh there.

The folder `container` holds:
  engine  the command that reaches the engine, stored before anything is made
  facts   the container's id, its home and its mounts, stored once it is whole
  logs    hard links to steps' logs. It is bound inside, so that a daemon can write on after its step has ended
          In it, `jobs` has the submitted jobs' folders, which outlive the container
  copied  as old as the last copy of the single files
  sums    the digest of each single file, as it was last copied in
  kept    lists the copies of edited single files that the user has not been told of
  user    the id that the container's user has on the host
  retired there once an apply has set out to replace or remove it
  boot    the boot in which it was last woken
"""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import ContextManager, NamedTuple

from . import shell_words
from .container_engine import Engine
from .context import AGENT, HOME, NODE
from .files import load, locked, publish
from .programs import Finished

FOLDER = NODE / "container"
ENGINE, FACTS, LOGS, USER = FOLDER / "engine", FOLDER / "facts", FOLDER / "logs", FOLDER / "user"
RETIRED = FOLDER / "retired"
JOBS = LOGS / "jobs"
LOGS_INSIDE = "/.muster-logs"


def seen_inside(path: str | Path) -> str:
    """Returns where the container has its copy of something in the node's folder: the same path, without the home."""
    return f"/{os.path.relpath(path, HOME)}"


def on_host(target: str) -> str:
    return f"{HOME}{target[1:]}" if target.startswith("~") else target


class Container(NamedTuple):
    engine: Engine
    id: str
    home: str
    bound: list[str]  # the mounts' targets that are folders
    copied: list[str]  # and the single files, since a bound one goes stale when it is replaced

    def place_of(self, target: str) -> str:
        return self.home + target[1:] if target.startswith("~") else target

    def is_running(self) -> bool:
        return self.engine.run("container", "inspect", "--format", "{{.State.Running}}", self.id).text == "true"

    def bash_command(self, flags: list[str], script: str, *words: str) -> list[str]:
        return self.engine.command("exec", *flags, self.id, "bash", "-c", script, *words)

    def call(self, *words: str, as_root: bool = False, is_slow: bool = False) -> Finished:
        """Calls a function of inside.sh. All goes by standard input, so that nothing shows in a process list."""
        functions = "".join(load(AGENT / name) for name in ("login.sh", "inside.sh"))
        # In braces, so that input which was cut short runs nothing.
        script = f"{functions}\nnode={shlex.quote(seen_inside(NODE))}\n{{ {shlex.join(words)}; }}"
        rights = ["--user", "0", "--privileged"] if as_root else []
        arguments = ("exec", "--interactive", *rights, self.id, "bash", "-c", 'eval "$(cat)"')
        return self.engine.run(*arguments, stdin=os.fsencode(script), is_slow=is_slow)


def exists() -> bool:
    """Whether scripts are meant to run in a container, even one that was not finished."""
    return ENGINE.is_file()


def lock() -> ContextManager[None]:
    return locked(FOLDER / "lock")


def read_engine() -> Engine | None:
    words = shell_words.variables(load(ENGINE)).get("engine_command")
    return Engine(words) if words else None


def write_engine(engine: Engine) -> None:
    publish(ENGINE, f"engine_command=({shlex.join(engine.words)})", flush=True)


def read() -> Container | None:
    """Returns the container, if a whole one was made."""
    if not ((engine := read_engine()) and (facts := shell_words.variables(load(FACTS)))):
        return None
    return Container(engine, facts["container"][0], facts["container_home"][0], facts["bound"], facts["copied"])


def write(container: Container) -> None:
    text = f"container={shlex.quote(container.id)} container_home={shlex.quote(container.home)}\n"
    text += f"bound=({shlex.join(container.bound)}) copied=({shlex.join(container.copied)})"
    publish(FACTS, text, flush=True)
