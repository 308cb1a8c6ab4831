"""Spares a command the import of its libraries and of muster's engine.

A command that a test only waits for, with `lab.run`, is the installed script in a fork of a process that has imported
them. Every other command starts cold, and with `--cold` all do.
"""

import contextlib
import itertools
import os
import pickle
import select
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from muster.stacks.processes import kill_trees
from tests.support.lab import MUSTER, Lab

# Only libraries that do not keep what they find in the environment as they are imported. Google's sign-in does.
_COMMON = ["click", "msgspec", "yaml", "psutil", "platformdirs", "tenacity", "jsonschema", "semver", "tomllib"]
_COMMON += ["rich.live", "rich.spinner", "rich.table", "fabric", "greenlet", "pulumi.automation", "boto3", "requests"]
# tests/test_imports.py shows that their order does not matter. A command still imports its cloud itself.
_COMMON += [f"muster.engine.{name}" for name in ("cli.commands", "api.planning", "api.applying", "apply.runner")]
_LIBRARIES = {
    "local": _COMMON,
    "aws": [*_COMMON, *(f"pulumi_aws.{name}" for name in ("ec2", "ec2transitgateway", "iam", "s3"))],
    "gcp": [*_COMMON, *(f"pulumi_gcp.{name}" for name in ("compute", "serviceaccount", "storage", "tpu"))],
}
_SERVER = Path(__file__).with_name("command_server.py")
_LANGUAGE = "C.UTF-8"
_SERVER_ENVIRONMENT = {"LANG": _LANGUAGE, "GRPC_ENABLE_FORK_SUPPORT": "0", "GRPC_VERBOSITY": "NONE"}  # as muster does
_READ_AT_START = ("PYTHON", "LC_", "LD_", "TZ", "GRPC_", "PULUMI_")
_TWINS = 2  # A lab's commands take turns, so that one orders its sets differently from the last.
_SOCKETS = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every command in a new Python")


def pytest_configure(config):
    """Starts the servers, which all of xdist's workers share."""
    if hasattr(config, "workerinput"):
        config.stash[_SOCKETS] = config.workerinput["sockets"]
    elif config.getoption("cold") or config.getoption("also") == "real_cloud":
        config.stash[_SOCKETS] = ""
    else:
        cleanup = contextlib.ExitStack()
        config.add_cleanup(cleanup.close)
        folder = config.stash[_SOCKETS] = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="warm-"))
        for cloud, twin in itertools.product(_LIBRARIES, range(_TWINS)):
            cleanup.enter_context(_start_server(f"{folder}/{cloud}-{twin}", _LIBRARIES[cloud]))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["sockets"] = node.config.stash[_SOCKETS]


def _start_server(address, modules):
    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-P", _SERVER, str(listener.fileno()), *modules]
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=_SERVER_ENVIRONMENT, pass_fds=[listener.fileno()])


@pytest.fixture(scope="session")
def new_lab(pytestconfig):
    sockets = pytestconfig.stash[_SOCKETS]
    return lambda root: _WarmLab(root, sockets) if sockets else Lab(root)


class _WarmLab(Lab):
    def __init__(self, root, sockets):
        super().__init__(root)
        self._sockets, self._twins = sockets, itertools.cycle(range(_TWINS))

    def run(self, *words, **options):
        return super().run(*words, is_only_awaited=True, **options)

    def start(self, *words, env=None, cwd=None, is_only_awaited=False, **options):
        variables = self.env | (env or {})
        starts_otherwise = variables.get("LANG") != _LANGUAGE or any(n.startswith(_READ_AT_START) for n in variables)
        if options or starts_otherwise or not is_only_awaited:
            return super().start(*words, env=env, cwd=cwd, **options)
        cloud = next((name for name in _LIBRARIES if f"BRIDGE_{name.upper()}" in variables), "local")
        address = f"{self._sockets}/{cloud}-{next(self._twins)}"
        return _Fork(address, [MUSTER, *map(str, words)], variables, Path(cwd or self.project).absolute())


class _Fork:
    """Has as much of Popen as `Lab.finish` needs."""

    def __init__(self, address, words, env, cwd):
        self.args, self.returncode = words, None
        (self._out, out), (self._err, err) = os.pipe(), os.pipe()
        streams = [os.open(os.devnull, os.O_RDWR), out, err]
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            socket.send_fds(connection, [b"\0"], streams)
            for stream in streams:
                os.close(stream)
            connection.sendall(pickle.dumps((words, {name: os.fsdecode(env[name]) for name in env}, cwd)))
            self._answers = connection.makefile("rb")
        self.pid = int(self._answers.readline())

    def communicate(self, timeout):
        said, deadline = {self._out: bytearray(), self._err: bytearray()}, time.monotonic() + timeout
        try:
            self._read(said, deadline)
            self.returncode = int(self._answers.readline())
        finally:
            if self.returncode is None:  # The lab would not find it, since /proc shows the server's environment.
                with contextlib.suppress(psutil.NoSuchProcess):
                    kill_trees([psutil.Process(self.pid)])
            self._answers.close()
            for stream in said:
                os.close(stream)
        return map(bytes, said.values())

    def _read(self, said, deadline):
        waiting, still_open = select.poll(), len(said)
        for stream in said:
            waiting.register(stream, select.POLLIN)
        while still_open:
            ready = waiting.poll(max(deadline - time.monotonic(), 0) * 1000)
            assert ready, f"{self.args} did not end"
            for stream, _ in ready:
                said[stream] += (chunk := os.read(stream, 1 << 16))
                if not chunk:
                    waiting.unregister(stream)
                    still_open -= 1
