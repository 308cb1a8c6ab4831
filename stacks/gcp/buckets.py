"""Cloud Storage: whether a bucket is made or adopted, whether nodes can be let in, uploads, and deletion."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

from muster.schemas.diagnostics import failure
from muster.schemas.spec import BucketMount
from muster.stacks import bucket_access
from muster.stacks.bucket_access import Warn
from muster.stacks.gcp.names import LINEAGE_LABEL
from muster.stacks.gcp.session import Session, ignoring, retrying
from muster.stacks.machines import Blueprint

ABSENT, GRANTABLE, CLOSED = "absent", "grantable", "closed"
_TO_GRANT, _TO_LIST, _TO_WRITE = "storage.buckets.setIamPolicy", "storage.objects.list", "storage.objects.create"
_ACCOUNT_KEY = "resources.service_account"


def pin(bucket: str) -> str:
    """Holds what the last preflight found: it has to be made, or muster may let nodes in, or may not."""
    return f"bucket/{bucket}"


def held_permissions(session: Session, name: str) -> set[str] | None:
    """The caller's, of those that matter here. None if there is no such bucket. Anyone may ask this, of any bucket."""
    with ignoring(404):
        asked = [_TO_GRANT, _TO_LIST, _TO_WRITE]
        held = session.call("GET", "storage", f"b/{name}/iam/testPermissions", permissions=asked)
        return set(held.get("permissions", ()))
    return None


def may_grant(session: Session, name: str) -> bool | None:
    """None if there is no such bucket."""
    held = held_permissions(session, name)
    return None if held is None else _TO_GRANT in held


def bucket_pins(session: Session, blueprint: Blueprint, warn: Warn) -> dict[str, str]:
    """Raises if the nodes could not use a bucket."""
    bucket_access.check_other_clouds(blueprint.bucket_mounts, warn)
    found = {}
    for name in blueprint.buckets:
        held, earlier = held_permissions(session, name), blueprint.cluster.site.pins.get(pin(name))
        if held is None:
            if name not in blueprint.managed_buckets:
                fix = f"Check its name, or write {{name: {name}}} to make it."
                raise failure("No such bucket", f"gs://{name} does not exist.", fix)
            found[pin(name)] = ABSENT
        elif _TO_GRANT in held or earlier in (ABSENT, GRANTABLE):
            # A grant that a colleague's apply made must not be withdrawn because this caller could not have made it.
            found[pin(name)] = GRANTABLE
        else:
            found[pin(name)] = CLOSED
            for mount in blueprint.bucket_mounts:
                if (mount.store, mount.name) == ("gs", name):
                    _check_closed(blueprint, mount, held, warn)
    return found


def _check_closed(blueprint: Blueprint, mount: BucketMount, held: set[str], warn: Warn) -> None:
    """Checks a bucket to which muster cannot give the nodes access."""
    makes_account = any(resource.type == "role" for resource in blueprint.resources)
    is_public = bucket_access.is_public(mount)
    if is_public and not mount.managed:
        if makes_account or _TO_WRITE not in held:
            bucket_access.check_public_source(mount, warn)
    elif pin(mount.name) in blueprint.cluster.site.pins:  # its owner may have let this cluster's account in by hand
        if makes_account:
            warn(bucket_access.not_checked(mount))
    elif mount.managed:
        if makes_account or is_public or _TO_WRITE not in held:
            raise bucket_access.name_is_taken(mount, _ACCOUNT_KEY)
    elif makes_account and is_public is False:
        raise bucket_access.unreadable(mount, _ACCOUNT_KEY)
    elif makes_account or _TO_LIST not in held:  # the spec's service account may have rights that the caller lacks
        warn(bucket_access.not_checked(mount))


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
