"""Cloud Logging, as far as it keeps the machines' consoles."""

import operator
import re

from tests.support.gcp.refusals import Mistake
from tests.support.gcp.world import HOME, answers, now

_NAME = "compute.googleapis.com/resource_name"
_LOG = f"{HOME}/logs/serialconsole.googleapis.com%2Fserial_port_1_output"
_TERM = re.compile(r'(logName|textPayload|timestamp|labels\."(.+?)")(=|:|>=)"([^"]*)"')
_OPERATORS = {"=": operator.eq, ":": operator.contains, ">=": operator.ge}


def _matches(entry, expression):
    for text in expression.split(" AND "):
        if not (term := _TERM.fullmatch(text)):
            raise Mistake(f"the emulator does not understand the filter {expression!r}")
        field, label, comparison, wanted = term.groups()
        if not _OPERATORS[comparison](entry["labels"].get(label, "") if label else entry[field], wanted):
            return False
    return True


@answers("logging.entries.list")
def list_entries(world, call):
    """Answers with an empty page first, as a search that takes long does."""
    if "pageToken" not in call.body:
        return {"nextPageToken": "searching"}
    entries = [
        {"logName": _LOG, "textPayload": line, "timestamp": now(), "labels": {_NAME: host.name}}
        for host, console in world.machines.logged_consoles()
        for line in console.splitlines(keepends=True)
        if HOME in call.body["resourceNames"]
    ]
    return {"entries": [entry for entry in entries if _matches(entry, call.body["filter"])]}
