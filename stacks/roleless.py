"""What a plan says of buckets on nodes that no cloud gives a role."""

from collections.abc import Iterator

from muster.schemas.diagnostics import Diagnostic, FieldPath, error
from muster.schemas.object_stores import how_to_declare
from muster.schemas.spec import ANY_STORE, BucketMount, ClusterSpec


def buckets_without_keys(spec: ClusterSpec, nodes: str) -> Iterator[Diagnostic]:
    """Refuses each bucket that is in none of the spec's `stores`. `nodes` begins the message, as in "Pods"."""
    for bucket in (bucket for bucket in spec.buckets if not bucket.service):
        detail = f"{nodes} have no role with which to reach the bucket {bucket.name}."
        fix = how_to_declare("s3" if bucket.store == ANY_STORE else bucket.store)
        if bucket.store == ANY_STORE:
            fix = f"Give it `store: s3`, or another store's name. {fix}"
        elif not bucket.is_writable:
            fix += " For a public bucket, give the store `public: true` in place of keys."
        yield error("Not supported", detail, fix, at=field_of(bucket))


def field_of(bucket: BucketMount) -> FieldPath:
    return ("artifacts" if bucket.mode == "UPLOAD" else "file_mounts", bucket.target)
