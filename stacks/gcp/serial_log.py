"""Reads what machines recorded on their consoles from Cloud Logging, since Compute forgets it when they stop."""

from datetime import UTC, datetime, timedelta

from muster.stacks import records
from muster.stacks.gcp import names
from muster.stacks.gcp.session import Json, Session, ignoring

METADATA_KEY = "serial-port-logging-enable"
PIN = "serial_log"  # set while no policy is known to forbid it
_LOG = "serialconsole.googleapis.com%2Fserial_port_1_output"
_RETENTION = timedelta(days=30)


def recorded(session: Session, project: str, machine_id: str) -> str:
    terms = [
        f'logName="projects/{project}/logs/{_LOG}"',
        f'labels."compute.googleapis.com/resource_name"="{names.last(machine_id)}"',
        f'textPayload:"{records.MARK}"',
        f'timestamp>="{datetime.now(UTC) - _RETENTION:%Y-%m-%dT%H:%M:%SZ}"',
    ]
    query: Json = {"resourceNames": [f"projects/{project}"], "filter": " AND ".join(terms), "pageSize": 1000}
    texts: list[str] = []
    with ignoring(403):
        while True:  # a search that takes long returns empty pages
            page = session.call("POST", "logging", "entries:list", query)
            texts += (entry.get("textPayload", "") for entry in page.get("entries", ()))
            if not page.get("nextPageToken"):
                break
            query["pageToken"] = page["nextPageToken"]
    return records.records_in("\n".join(texts))
