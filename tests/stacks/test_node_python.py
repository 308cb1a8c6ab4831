"""The Python that is sent to a node which has none."""

import os
import re
import shutil
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from muster.engine.agent import installation
from muster.schemas.diagnostics import MusterError
from muster.stacks.node_python import archive_for
from muster.stacks.transport.openssh_connection import ProgramSession
from tests.support.mirror import CACHE, CHANNEL, MACHINE

# Loads every compiled module and what an agent needs, and prints the libraries that came from outside the archive.
TRIAL = """
import os, sys
import base64, bz2, ctypes, dataclasses, fcntl, hashlib, http.client, json, lzma, select, shlex, shutil, socket, ssl
import subprocess, tarfile, tempfile, threading, typing, uuid, zlib
for file in os.listdir(sys.prefix + "/lib/python%d.%d/lib-dynload" % sys.version_info[:2]):
    __import__(file.partition(".")[0])
assert zlib.decompress(zlib.compress(b"abc")) == b"abc"
assert hashlib.sha256(b"abc").hexdigest().startswith("ba7816bf")
assert ctypes.CDLL(None).getpid() == os.getpid()
assert "b\\xfccher.example".encode("idna") == b"xn--bcher-kva.example"
assert subprocess.run([sys.executable, "-I", "-S", "-c", "raise SystemExit(7)"]).returncode == 7
mapped = {line.split(None, 5)[-1].strip() for line in open("/proc/self/maps") if ".so" in line}
print(*(os.path.basename(path) for path in mapped if not path.startswith(sys.prefix)))
"""
GLIBC = r"(ld|ld64|ld-linux.*|lib(c|m|dl|rt|util|pthread))(-[\d.]+)?\.so.*"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MUSTER_CONDA_CHANNEL", CHANNEL.as_uri())
    return tmp_path / "cache"


def test_the_archive_is_built_once_and_runs_from_another_folder_with_only_glibc(cache, tmp_path, monkeypatch, capfd):
    with ThreadPoolExecutor(3) as threads:
        (archive,) = set(threads.map(archive_for, [MACHINE] * 3))
    assert capfd.readouterr().err == f"Fetching Python for {MACHINE} nodes into {archive.parent}, once.\n"
    assert list(archive.parent.iterdir()) == [archive]
    monkeypatch.setenv("MUSTER_CONDA_CHANNEL", (tmp_path / "no-channel").as_uri())
    assert archive_for(MACHINE) == archive
    assert str(cache).encode() not in archive.read_bytes()

    node = tmp_path / "a node's folder"
    node.mkdir()
    unpacked = subprocess.run(["tar", "-xf", archive, "-C", node], capture_output=True, check=True)
    assert not unpacked.stderr
    shutil.rmtree(cache)
    trial = subprocess.run([node / "bin/python3", "-I", "-S", "-c", TRIAL], env={}, capture_output=True, text=True)
    assert trial.returncode == 0, trial.stderr
    outside = trial.stdout.split()
    assert outside and not [name for name in outside if not re.fullmatch(GLIBC, name)]


def test_the_archive_is_plain_and_small_and_needs_no_glibc_after_2_17(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    monkeypatch.setenv("MUSTER_CONDA_CHANNEL", CHANNEL.as_uri())
    archive = archive_for(MACHINE)
    with tarfile.open(archive, "r:") as tar:
        assert not [name for name in tar.getnames() if re.search(r"/(test|tkinter|pip|ensurepip)/|\.(h|a|pyc)$", name)]
    assert archive.stat().st_size < 40 << 20
    assert max(map(int, re.findall(rb"\0GLIBC_2\.(\d+)", archive.read_bytes()))) <= 17


def test_another_processor_never_gets_the_clients_python(cache):
    with pytest.raises(MusterError) as raised:
        archive_for("ppc64le" if MACHINE != "ppc64le" else "x86_64")  # which the mirror lacks
    (problem,) = raised.value.diagnostics
    assert problem.summary == "Cannot fetch Python for the nodes" and "MUSTER_CONDA_CHANNEL" in problem.fix
    assert not list(cache.glob("muster/node-python/*.tar"))


def test_a_package_that_does_not_match_the_channels_hash_is_refused(cache, tmp_path, monkeypatch):
    channel = shutil.copytree(CHANNEL, tmp_path / "channel", copy_function=os.symlink)
    (wanted,) = channel.glob("*/libffi-*.conda")
    wanted.unlink()
    wanted.symlink_to(next(CHANNEL.glob("*/libzlib-*.conda")))
    monkeypatch.setenv("MUSTER_CONDA_CHANNEL", channel.as_uri())
    with pytest.raises(MusterError, match=r"(?i)hash|sha256|checksum"):
        archive_for(MACHINE)
    assert not list(cache.glob("muster/node-python/*.tar"))


def test_an_unknown_processor_is_named(cache):
    with pytest.raises(MusterError) as raised:
        archive_for("riscv64")
    (problem,) = raised.value.diagnostics
    assert '"riscv64"' in problem.detail and "Install python3" in problem.fix and "aarch64" in problem.fix


def test_a_second_login_that_sends_it_keeps_the_one_in_use_and_replaces_a_broken_one(tmp_path, monkeypatch):
    def start(command):
        return ProgramSession(["env", f"HOME={tmp_path}", "bash", "-c", command])

    monkeypatch.setenv("XDG_CACHE_HOME", str(CACHE))
    sent = tmp_path / "node/agent/python"
    installation.install(start, "node", 60, archive_for(MACHINE))
    (sent / "mark").touch()
    installation.install(start, "node", 60, archive_for(MACHINE))
    assert (sent / "mark").exists()
    (sent / "bin/python3").unlink()
    installation.install(start, "node", 60, archive_for(MACHINE))
    assert (sent / "bin/python3").exists() and not (sent / "mark").exists()
