"""A new user, who is not root, has an empty cache and installs muster outside the checkout."""

import contextlib
import functools
import http.server
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from muster.stacks.local.node import LocalNode
from tests.support.mirror import CHECKOUT, MIRROR
from tests.support.tutorial import tutorial_steps

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("installed")]
NOBODY = 65534


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


class Newcomer:
    def __init__(self, home, mirror):
        self.home, self.mirror = home, mirror
        self.env = {"HOME": str(home), "PATH": "/usr/bin:/bin", "MUSTER_CONDA_CHANNEL": f"{mirror}/conda"}
        self.identity = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}

    def run(self, *words, check=True, cwd=""):
        options = {"cwd": self.home / cwd, "env": self.env, "capture_output": True, "text": True, **self.identity}
        done = subprocess.run(list(map(str, words)), check=False, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def python(self):
        """The tests' own interpreter may lie in root's home, so the system's stands in if it is the same version."""
        same = f"import sys; sys.exit(sys.version_info[:2] != {sys.version_info[:2]})"
        for candidate in (Path(sys.executable).resolve(), "/usr/bin/python3"):
            with contextlib.suppress(OSError):
                if self.run(candidate, "-c", same, check=False).returncode == 0:
                    return candidate
        pytest.fail("No Python of this version is open to other users. Run the tests as one, or install python3.")

    def install(self, name, source):
        self.run(self.home / "uv", "venv", "-q", "--python", self.python(), name)
        index = ["--no-index", "--find-links", f"{self.mirror}/wheels/"]
        self.run(self.home / "uv", "pip", "install", "-q", "--python", name, *index, source)
        return self.home / name / "bin/muster"


@pytest.fixture(scope="module")
def newcomer():
    handler = functools.partial(QuietHandler, directory=MIRROR)
    with tempfile.TemporaryDirectory() as folder, http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        home = Path(folder)
        skipped = shutil.ignore_patterns(".git", ".venv", ".muster", "__pycache__", ".*_cache")
        shutil.copytree(CHECKOUT, home / "source", symlinks=True, ignore=skipped)
        shutil.copytree(CHECKOUT / "examples/hello", home / "hello", ignore=skipped)
        shutil.copy(Path(sys.executable).with_name("uv"), home)
        user = Newcomer(home, f"http://127.0.0.1:{server.server_port}")
        if user.identity:
            subprocess.run(["chown", "-hR", f"{NOBODY}:{NOBODY}", home], check=True)
        yield user
        server.shutdown()
        for node in home.glob(".local/state/muster/local/*/*"):
            LocalNode(node).delete()


def run_demo(user, muster):
    applied = user.run(muster, "apply", "hello.yaml", "-y", cwd="hello")
    assert all(f"[rank {rank}] Hello from rank {rank} of 4" in applied.stdout for rank in range(4))
    assert user.run(muster, "plan", "hello.yaml", cwd="hello").stdout == "No changes.\n"
    user.run(
        muster, "exec", "hello", "--", "bash", "-c", "mkdir -p ro/x && chmod 0 ro && ssh hello-1 true", cwd="hello"
    )
    user.run(muster, "destroy", "hello", "-y", cwd="hello")
    assert list(user.home.glob(".local/state/muster/local/*")) == []
    return applied


def test_as_the_tutorial_says_from_a_source_archive_with_tools_fetched_on_first_use(newcomer):
    settings = newcomer.home / "uv.toml"
    settings.write_text(f'no-index = true\nfind-links = ["{newcomer.mirror}/wheels/"]\n')
    env = [f"UV_CONFIG_FILE={settings}", f"UV_PYTHON={newcomer.python()}", f"PATH={newcomer.home}:/usr/bin:/bin"]
    newcomer.run("env", *env, "uv", "build", "-q", "--sdist", "source")
    (archive,) = newcomer.home.glob("source/dist/*.tar.gz")
    newcomer.run("tar", "xzf", archive)
    newcomer.run("env", *env, "bash", "-ec", tutorial_steps()[0].commands, cwd=archive.name.removesuffix(".tar.gz"))
    shutil.rmtree(newcomer.home / ".cache/muster", ignore_errors=True)
    assert "Fetching Pulumi" in run_demo(newcomer, newcomer.home / ".local/bin/muster").stderr
    packages = next(newcomer.home.glob(".local/share/uv/tools/*/lib/*/site-packages"))
    assert [name for name in ("muster", "engine", "stacks", "schemas") if (packages / name).exists()] == ["muster"]


def test_from_a_git_url(newcomer):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "release"]):
        newcomer.run("git", *identity, *words, cwd="source")
    muster = newcomer.install("from-git", f"git+file://{newcomer.home}/source")
    assert "unconfined" not in run_demo(newcomer, muster).stderr
