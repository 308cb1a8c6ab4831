"""`python refused_logins.py PATTERN MUSTER ARGUMENT...` runs muster as if the machines whose keys match had no sshd."""

import fnmatch
import sys

from muster.engine.cli.main import main
from muster.engine.nodes.routes import Router
from muster.stacks.transport.link import ConnectionFailed


def refusing(pattern, *, wait=False):
    """The `wrapper` of a lab's command. With `wait`, muster keeps trying for as long as it usually would."""
    return (sys.executable, "-P", __file__, pattern, "wait" if wait else "give-up")


if __name__ == "__main__":
    _, pattern, manner, *sys.argv = sys.argv
    real_find = Router._find

    def find(router, login_timeout):
        if fnmatch.fnmatch(router._member.machine.key, pattern):
            print("refused a login", file=sys.stderr, flush=True)
            router._failure = ConnectionFailed("SSH connection refused", "", final=manner == "give-up")
            raise router._failure
        return real_find(router, login_timeout)

    Router._find = find
    main()
