"""`python lost_lock.py MOMENT MUSTER ARGUMENT...` runs muster, and takes its lock "before" or "during" Pulumi's update.

Muster is held at that moment until its heartbeat has noticed.
"""

import sys
import threading

from msgspec.structs import replace

from muster.engine.cli.main import main
from muster.engine.state.store import Store
from muster.stacks.pulumi.driver import Driver

up, close, closed = Driver.up, Driver.close, threading.Event()


def close_and_tell(driver):
    close(driver)
    closed.set()


def take_the_lock():
    lock = Store(".muster").lock("train")
    lock.force(lock.holder().id)
    closed.wait(120)


def up_without_the_lock(driver, program, on_done, **options):
    if moment == "before":
        take_the_lock()
    up(driver, replace(program, declare=take_the_lock), on_done, **options)


if __name__ == "__main__":
    Driver.up, Driver.close = up_without_the_lock, close_and_tell
    _, moment, *sys.argv = sys.argv
    main()
