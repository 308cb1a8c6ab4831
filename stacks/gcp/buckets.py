"""Cloud Storage: whether a bucket is made or adopted, whether nodes can be let in, uploads, and deletion."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from muster.schemas.diagnostics import Diagnostic, failure, warning
from muster.stacks.backend import Blueprint
from muster.stacks.gcp.names import LINEAGE_LABEL
from muster.stacks.gcp.session import Session, ignoring, retrying

ABSENT, GRANTABLE, CLOSED = "absent", "grantable", "closed"
_TO_GRANT = "storage.buckets.setIamPolicy"


def pin(bucket: str) -> str:
    """Holds what the last preflight found: it has to be made, or muster may let nodes in, or may not."""
    return f"bucket/{bucket}"


def may_grant(session: Session, name: str) -> bool | None:
    """None if there is no such bucket. Anyone may ask this, of any bucket."""
    with ignoring(404):
        held = session.call("GET", "storage", f"b/{name}/iam/testPermissions", permissions=_TO_GRANT)
        return bool(held.get("permissions"))
    return None


def bucket_pins(session: Session, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> dict[str, str]:
    found = {}
    for name in blueprint.buckets:
        allowed = may_grant(session, name)
        # A grant that a colleague's apply made must not be withdrawn because this caller could not have made it.
        was_granted = blueprint.cluster.site.pins.get(pin(name)) in (ABSENT, GRANTABLE)
        verdict = ABSENT if allowed is None else GRANTABLE if allowed or was_granted else CLOSED
        if verdict == ABSENT and name not in blueprint.managed_buckets:
            fix = f"Check its name, or write {{name: {name}}} to make it."
            raise failure("No such bucket", f"gs://{name} does not exist.", fix)
        if verdict == CLOSED and any(resource.type == "role" for resource in blueprint.resources):
            detail = f"You lack {_TO_GRANT} on gs://{name}, so nodes can read it only if it is public."
            warn(warning("Cannot grant access", detail, "Otherwise, set resources.service_account to one that can."))
        found[pin(name)] = verdict
    return found


def to_make(session: Session, blueprint: Blueprint) -> set[str]:
    """Looks again, since a try that failed may have made one that Pulumi never heard back about."""
    absent = (name for name in blueprint.managed_buckets if blueprint.cluster.site.pins[pin(name)] == ABSENT)
    return {name for name in absent if may_grant(session, name) is None}


def upload(session: Session, files: Mapping[str, str]) -> None:
    def send(url: str) -> None:
        bucket, _, key = url.removeprefix("gs://").partition("/")
        address = session.url("storage", f"b/{bucket}/o").replace("/storage/v1/", "/upload/storage/v1/")
        with Path(files[url]).open("rb") as stream:
            body = stream if stream.peek() else b""  # requests would send an empty file in chunks
            session.send("POST", address, params={"uploadType": "media", "name": key}, data=body)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda url: retrying()(send, url), files))


def delete_if_made(session: Session, name: str, lineage: str) -> None:
    """Pulumi never deletes a bucket, since then a slip in a program could. Only the label proves who made it."""
    bucket = None
    with ignoring(403):
        bucket = session.find("storage", f"b/{name}")
    if not bucket or bucket.get("labels", {}).get(LINEAGE_LABEL) != lineage:
        return

    def delete(item: Mapping[str, str]) -> None:
        with ignoring(404):
            session.call("DELETE", "storage", f"b/{name}/o/{quote(item['name'], '')}", generation=item["generation"])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(delete, session.items("storage", f"b/{name}/o", versions="true")))
    with ignoring(404):  # if the first answer was lost
        session.call("DELETE", "storage", f"b/{name}")
