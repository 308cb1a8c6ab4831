"""A process that waits for muster to end, however it ends, and then kills the Pulumi that it started.

Otherwise a killed muster would leave an engine that goes on creating machines under no lock.
"""

import shutil
import sys

MARK = "MUSTER_TETHER"


def command(mark: str, workspace: str) -> list[str]:
    """Returns the watchdog's command. A shell waits for its input to close, since Python is seldom needed."""
    return ["/bin/sh", "-c", 'read -r _; exec "$@"', "sh", sys.executable, "-P", "-m", __name__, mark, workspace]


def kill_pulumi(mark: str) -> None:
    """Kills only what carries the mark: a local node is its provider's child, and must outlive it."""
    from muster.stacks.processes import kill_each, kill_marked

    kill_marked(MARK, mark, kill_each)


if __name__ == "__main__":
    mark, workspace = sys.argv[1:]
    kill_pulumi(mark)
    shutil.rmtree(workspace, ignore_errors=True)
