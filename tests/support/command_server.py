"""`python command_server.py SOCKET_FD MODULE...` imports the modules, and runs each script that it is sent in a fork.

It imports them at the first request, and ends when its input closes.
"""

import atexit
import gc
import importlib
import os
import pickle
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading


def requests(listener):
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with listener.accept()[0] as connection:
            yield connection


def preload(modules):
    gc.disable()
    for name in modules:
        hasattr(importlib.import_module(name), "anything")  # which makes a lazy module load
    gc.freeze()  # or a fork's collector would copy every page
    gc.enable()


def supervise(connection):
    """Starts the script, and answers with its pid and then its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, streams, *_ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as incoming:
        words, env, cwd = pickle.load(incoming)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if not (pid := os.fork()):
        connection.close()
        os._exit(run(words, env, cwd))
    os.closerange(0, 3)
    connection.sendall(b"%d\n" % pid)
    connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


def run(words, env, cwd):
    """Runs the script as Python would, but for taking the modules apart at the end. Returns the exit code."""
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", errors=sys.stdout.errors, closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", buffering=1, errors=sys.stderr.errors, closefd=False)
    sys.argv, tempfile.tempdir, code = words, None, 0
    try:
        runpy.run_path(words[0], run_name="__main__")
    except SystemExit as end:
        code = end.code or 0
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    return code


def serve(listener, modules):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no fork need be waited for
    for number, connection in enumerate(requests(listener)):
        if number == 0:
            preload(modules)
        if not os.fork():
            listener.close()
            supervise(connection)
            os._exit(0)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2:])
