"""Holds a command at its first call of Pulumi: after it has looked at the job, and before it stops the job."""

import contextlib
import shlex
import tempfile
from pathlib import Path

from tests.support.lab import eventually
from tests.support.mirror import CACHE

_WRAPPER = """#!/bin/sh
: > {folder}/called
until [ -e {folder}/go ]; do sleep 0.1; done
exec {pulumi} "$@"
"""


@contextlib.contextmanager
def paused_at_pulumi(lab, *words):
    """Runs the command, which waits for the end of the block and must then succeed."""
    folder = Path(tempfile.mkdtemp(dir=lab.root))
    paths = {"folder": folder, "pulumi": CACHE / "muster/tools/bin/pulumi"}
    (folder / "pulumi").write_text(_WRAPPER.format_map({key: shlex.quote(str(path)) for key, path in paths.items()}))
    (folder / "pulumi").chmod(0o755)
    command = lab.start(*words, env={"PATH": f"{folder}:{lab.env['PATH']}"})
    eventually(lambda: (folder / "called").exists() or command.poll() is not None, seconds=600)
    assert command.poll() is None, lab.finish(command, code=None).all
    yield
    (folder / "go").touch()
    lab.finish(command)
