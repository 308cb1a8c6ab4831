"""`python late_kill.py MUSTER ARGUMENT...` runs muster, and kills Pulumi once it has recorded every node.

The program is held open until then, so that the provider which made the nodes is still alive.
"""

import asyncio
import sys
import threading

import psutil
from msgspec.structs import replace

from muster.engine.cli.main import main
from muster.stacks.pulumi.driver import Driver

NODES = 2
up, struck = Driver.up, threading.Event()


def up_until_killed(driver, program, on_done, **options):
    import pulumi

    made = []

    def declare_and_wait():
        program.declare()
        pulumi.export("held", asyncio.to_thread(struck.wait, 120))

    def strike_after_the_last(step):
        made.append(step)
        if len(made) == NODES:
            (engine,) = (child for child in psutil.Process().children() if child.name() == "pulumi")
            engine.kill()
            struck.set()

    Driver.up = up
    up(driver, replace(program, declare=declare_and_wait), strike_after_the_last, **options)


if __name__ == "__main__":
    Driver.up = up_until_killed
    del sys.argv[0]
    main()
