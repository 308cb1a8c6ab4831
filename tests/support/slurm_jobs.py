"""Specs for the Slurm rig, and looks at what their jobs have left there."""

import contextlib
import ctypes
import os
import time

from tests.support.lab import eventually

LOGIN_ADDRESS = "10.201.0.100"  # as the nodes reach it
UNTIL_GO = 'until [ -e "$MUSTER_USER_HOME/go" ]; do sleep 0.1; done'


def spec(lab, infra="slurm", gpus="H100:1", options=None, resources=None, **keys):
    resources = {"infra": infra, "cpus": 2, **({"accelerators": gpus} if gpus else {}), **(resources or {})}
    keys.setdefault("config", {}).setdefault("slurm", {})["sbatch_options"] = {"time": 30, **(options or {})}
    lab.spec(resources=resources, **keys)


def home(rig, user="alice", name="train"):
    """Returns the cluster's own home."""
    (found,) = rig.home(user).glob(f".muster/slurm/{name}-*")
    return found


def await_file(rig, pattern, count=1, user="alice"):
    """Waits for that many files in the workdir."""
    return eventually(lambda: len(found := [*home(rig, user).glob(f"sky_workdir/{pattern}")]) >= count and found)


def await_empty_queue(rig):
    def is_empty():
        time.sleep(0.5)  # each look starts several programs
        return not rig.queue()

    eventually(is_empty)


@contextlib.contextmanager
def on_login_network(rig):
    """Moves this thread into the login node's network, so that the servers which it starts are in the nodes' reach."""

    def enter(namespace):
        assert ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())

    with open("/proc/thread-self/ns/net") as own, open(f"/proc/{rig.pid}/root/run/netns/login") as login:  # noqa: PTH123
        enter(login)
        try:
            yield
        finally:
            enter(own)
