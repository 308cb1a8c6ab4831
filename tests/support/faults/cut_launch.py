"""`python cut_launch.py FAULT MUSTER ARGUMENT...` runs muster, with the fault just as every rank has started its run.

That moment is too short for a signal from outside to find it reliably.
"""

import os
import signal
import sys
import threading

from muster.engine.cli.main import main
from muster.engine.nodes import node_scripts, tasks
from muster.engine.nodes.fleet import Fleet
from muster.engine.nodes.routes import Router
from muster.engine.state.transaction import Transaction
from muster.stacks.transport.link import ConnectionFailed

RANKS = 2
launch, close_fleet, close_transaction = node_scripts.launch, Fleet.close, Transaction.close
struck, closed, unlocked = threading.Event(), threading.Event(), threading.Event()


def interrupt():
    struck.set()
    os.kill(os.getpid(), signal.SIGINT)


def cut_network():
    def dial(router, endpoint, login_timeout):
        raise ConnectionFailed("SSH timed out", "", final=True)

    Router._dial = dial
    closed.set()


def launch_and_lose_the_answer(node, *arguments, **keywords):
    launch(node, *arguments, **keywords)
    tasks.in_thread(lambda: (launched.wait(60), closed.wait(60)))
    node.close()
    launch(node, *arguments, **keywords)  # as after any drop


def close_and_let_the_launch_go_first(fleet):
    close_fleet(fleet)
    if struck.is_set():
        closed.set()
        unlocked.wait(60)


def unlock(transaction):
    close_transaction(transaction)
    if struck.is_set():
        unlocked.set()


if __name__ == "__main__":
    launched = threading.Barrier(RANKS, {"interrupt": interrupt, "network": cut_network}[sys.argv[1]])
    node_scripts.launch, Fleet.close, Transaction.close = (
        launch_and_lose_the_answer,
        close_and_let_the_launch_go_first,
        unlock,
    )
    del sys.argv[:2]
    main()
