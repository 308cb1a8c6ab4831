"""A signal ends the command wherever it strikes."""

import subprocess
import sys

import pytest

STRUCK_IN_A_FINALIZER = """
import signal, weakref
from muster.engine.cli import commands, main

def run():
    doomed = set()
    for _ in range({finalizers}):
        weakref.finalize(doomed, signal.raise_signal, signal.SIGTERM)
    del doomed
    print("went on")

commands.run = run
main.main()
"""


@pytest.mark.parametrize("finalizers", [1, 3])
def test_a_signal_in_a_finalizer_is_not_lost(finalizers):
    program = STRUCK_IN_A_FINALIZER.format(finalizers=finalizers)
    ended = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout, ended.stderr) == (1, "", "error: Interrupted\n")
