"""S3: whether a bucket is made or adopted, what nodes may do with it, uploads, and deletion."""

import json
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from muster.schemas.diagnostics import Diagnostic, failure
from muster.stacks.aws.errors import DENIED, classify
from muster.stacks.aws.names import LINEAGE_TAG
from muster.stacks.aws.session import Session, if_allowed, ignoring
from muster.stacks.backend import Blueprint

ABSENT = "absent"


def pin(bucket: str) -> str:
    """Holds the bucket's region, or ABSENT if the last preflight found that it has to be made."""
    return f"bucket/{bucket}"


def bucket_pins(session: Session, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> dict[str, str]:
    found = {}
    for name in blueprint.buckets:
        with if_allowed(f"the bucket {name}", warn):
            region = ABSENT
            with ignoring("404", "NoSuchBucket"):
                region = session.s3.head_bucket(Bucket=name).get("BucketRegion", session.region)
            if region == ABSENT and name not in blueprint.managed_buckets:
                fix = f"Check its name, or write {{name: {name}}} to make it."
                raise failure("No such bucket", f"s3://{name} does not exist.", fix)
            found[pin(name)] = region
    return found


def exists(session: Session, name: str) -> bool | None:
    """None if the caller may not ask, as with another account's bucket."""
    with ignoring("404", "NoSuchBucket"):
        with ignoring(*DENIED):
            session.s3.head_bucket(Bucket=name)
            return True
        return None
    return False


def to_make(session: Session, blueprint: Blueprint) -> set[str]:
    """Looks again, since a try that failed may have made one that Pulumi never heard back about."""
    absent = (name for name in blueprint.managed_buckets if blueprint.cluster.site.pins.get(pin(name)) == ABSENT)
    return {name for name in absent if not exists(session, name)}


def policy(partition: str, reads: Sequence[str], writes: Sequence[str]) -> str:
    """Each path is a bucket, or a bucket and a prefix."""

    def objects(paths: Sequence[str]) -> list[str]:
        return [*(f"{path}/*" for path in paths), *(path for path in paths if "/" in path)]

    grants = (
        (["s3:ListBucket", "s3:GetBucketLocation"], sorted({path.partition("/")[0] for path in reads})),
        (["s3:GetObject", "s3:GetObjectVersion"], objects(reads)),  # rclone reads back the version that it wrote
        (["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"], objects(writes)),
    )
    statements = [
        {"Effect": "Allow", "Action": actions, "Resource": [f"arn:{partition}:s3:::{path}" for path in paths]}
        for actions, paths in grants
        if paths
    ]
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def upload(session: Session, files: Mapping[str, str]) -> None:
    client = session.s3

    def send(url: str) -> None:
        bucket, _, key = url.removeprefix("s3://").partition("/")
        client.upload_file(files[url], bucket, key)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, files))


def delete_if_made(session: Session, name: str, lineage: str) -> None:
    """Pulumi never deletes a bucket, since then a slip in a program could. Only the tag proves who made it."""
    s3 = session.s3
    with ignoring("NoSuchBucket"):
        tags = {}
        with ignoring("NoSuchTagSet", *DENIED):
            tags = {tag["Key"]: tag["Value"] for tag in s3.get_bucket_tagging(Bucket=name)["TagSet"]}
        if tags.get(LINEAGE_TAG) != lineage:
            return
        for page in s3.get_paginator("list_object_versions").paginate(Bucket=name):
            versions: list[Any] = [*page.get("Versions", ()), *page.get("DeleteMarkers", ())]
            if doomed := [{"Key": version["Key"], "VersionId": version["VersionId"]} for version in versions]:
                reply = s3.delete_objects(Bucket=name, Delete={"Objects": doomed, "Quiet": True})  # type: ignore[typeddict-item]
                for kept in reply.get("Errors", ()):  # which come with HTTP 200
                    cause = f"{kept['Code']}: s3://{name}/{kept['Key']}: {kept['Message']}"
                    raise classify(f"operation error S3: DeleteObjectVersion, api error {cause}")
        s3.delete_bucket(Bucket=name)
