"""The action's inputs, which action.yml passes as variables."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from muster.engine.views.markdown_page import code
from muster.schemas.diagnostics import did_you_mean, failure, listed

PREFIX = "INPUT_"
_COMMANDS = ("validate", "plan", "apply", "drift", "recover")


def given(name: str) -> str:
    return os.environ.get(PREFIX + name.upper().replace("-", "_"), "").strip()


@dataclass(frozen=True)
class Inputs:
    command: str
    paths: tuple[str, ...]
    folder: Path
    name: str
    max_hourly_cost: str
    lock_timeout: str
    detach: bool

    @classmethod
    def read(cls) -> "Inputs":
        command, detach = given("command"), given("detach").lower() or "false"
        paths = tuple(line.strip() for line in given("paths").splitlines() if line.strip())
        folder = Path(given("working-directory"))
        if command not in _COMMANDS:
            fix = did_you_mean(command, _COMMANDS) or f"Use one of {listed(_COMMANDS)}."
            raise failure("Unknown command", f'The action has no command "{command}".', fix)
        if not paths and command not in ("drift", "recover"):
            raise failure("No paths", f"{command} needs specs.", "Set the input `paths`, such as `paths: clusters`.")
        if paths and command == "recover":
            raise failure("Unexpected paths", "recover reads no spec.", "Leave out the input `paths`.")
        if detach not in ("true", "false"):
            raise failure("Invalid input", f'detach is "{detach}".', "Use true or false.")
        if not folder.is_dir():
            fix = "Check the input `working-directory`, and that actions/checkout runs first."
            raise failure("No such folder", f"{folder} is not a folder.", fix)
        cap, timeout = given("max-hourly-cost"), given("lock-timeout")
        return cls(command, paths, folder, given("name"), cap, timeout, detach == "true")

    @property
    def key(self) -> str:
        """An id that a plan shares with the apply that follows it, however each spells the paths."""
        return hashlib.sha256(json.dumps([self.name, self._relative_paths]).encode()).hexdigest()[:16]

    @property
    def subject(self) -> str:
        return code(self.name or listed(self._relative_paths)) if self.name or self.paths else "all clusters"

    @property
    def cap_option(self) -> list[str]:
        return [f"--max-hourly-cost={self.max_hourly_cost}"] if self.max_hourly_cost else []

    @property
    def _relative_paths(self) -> list[str]:
        return sorted({os.path.relpath(self.folder / path) for path in self.paths})
