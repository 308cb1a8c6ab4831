"""`start.py MODULE.FUNCTION WORD...` runs a remote function as a command. Its result is the status."""

import importlib
import os
import sys

if __name__ == "__main__":
    parent, package = os.path.split(os.path.dirname(os.path.abspath(__file__)))
    sys.path.append(parent)
    messages = importlib.import_module(f"{package}.messages")
    try:
        sys.exit(messages.find_function(sys.argv[1])(*sys.argv[2:]))
    except (messages.Refused, OSError) as problem:
        sys.exit(messages.explain(problem))
    except KeyboardInterrupt:
        sys.exit(130)
