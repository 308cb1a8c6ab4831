"""The program that an entry from `muster ssh-config` runs before each login. It takes a store, a cluster and a host."""

import sys

from muster.engine.api.ssh_entries import refresh_entry
from muster.engine.cli import output
from muster.schemas.diagnostics import MusterError, error


def main(location: str, cluster: str, host: str) -> int:
    try:
        refresh_entry(location, cluster, host, lambda found: output.say([found]))
    except MusterError as problem:
        output.say(problem.diagnostics)
    except OSError as problem:
        output.say([error("System error", f"{problem.strerror or problem}.", file=problem.filename)])
    except KeyboardInterrupt:
        pass
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
