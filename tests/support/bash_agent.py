"""Runs the agent's functions in a local bash, with no node."""

import shutil
import subprocess

from tests.support.mirror import CHECKOUT


def agent(folder, programs, script):
    """With these programs alone on PATH."""
    bash = shutil.which("bash")
    for name, text in programs.items():
        (folder / name).write_text(f"#!{bash}\n{text}\n")
        (folder / name).chmod(0o755)
    functions = "".join(path.read_text() for path in (CHECKOUT / "engine/agent").glob("old_*.sh"))
    options = {"cwd": folder, "env": {"PATH": str(folder)}, "capture_output": True, "text": True}
    result = subprocess.run([bash, "-s"], input=functions + script, **options)
    return (result.stderr if result.returncode else result.stdout).strip()
