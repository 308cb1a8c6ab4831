"""`python replayed_events.py EVENTS.json MUSTER ARGUMENT...` runs muster with these events in place of an apply."""

import functools
import json
import runpy
import sys
from pathlib import Path

from muster.engine import events
from muster.engine.api import applying


def replay(recording, plan, options, report):
    for kind, *fields in json.loads(recording.read_text()):
        report(getattr(events, kind)(*fields))
    sys.exit(0)


if __name__ == "__main__":
    applying.run_plan = functools.partial(replay, Path(sys.argv[1]))
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
