"""Installs the first release from the repository's history, in a virtual environment of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.mirror import CHECKOUT, WHEELS

COMMIT = "813cba2"


def unpack_release(source):
    """Returns the variables with which the lab's command is the release's."""
    source.mkdir(parents=True)
    archive = subprocess.run(["git", "archive", COMMIT], cwd=CHECKOUT, capture_output=True)
    if archive.returncode:
        cause = archive.stderr.decode().strip()
        pytest.fail(f"Cannot read commit {COMMIT} ({cause}). In a shallow clone, run `git fetch --unshallow`.")
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(source / ".pkg")}


def install_release(folder):
    """Returns the path of its `muster` command. Needs no network."""
    source, venv = folder / "source", folder / "venv"
    unpack_release(source)
    uv = [Path(sys.executable).with_name("uv"), "--quiet", "--offline", "--no-cache", "--no-config"]
    subprocess.run([*uv, "venv", "--python", sys.executable, venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv, "--no-index", "--find-links", WHEELS, source], check=True)
    return venv / "bin/muster"


def check_runs_release(lab):
    """Asks Python which of muster's files the lab's command loads, and compares each with the commit's."""
    said = lab.run("status", env={"PYTHONVERBOSE": "1", "PYTHONDONTWRITEBYTECODE": "1"}).err
    prefix = "# code object from "
    loaded = [Path(line.removeprefix(prefix)) for line in said.splitlines() if line.startswith(prefix)]
    (package,) = lab.command.parents[1].glob("lib/*/site-packages/muster")
    names = [path.relative_to(package) for path in loaded if path.is_relative_to(package / "engine")]
    assert {Path("engine/cli/main.py"), Path("engine/state/model.py")} <= set(names)
    for name in names:
        committed = subprocess.check_output(["git", "show", f"{COMMIT}:{name}"], cwd=CHECKOUT)
        assert (package / name).read_bytes() == committed
