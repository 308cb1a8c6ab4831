"""A bucket that the nodes could not use is refused before any machine is made."""

import contextlib
import re
from types import SimpleNamespace

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from tests.support.aws.gaps import ACCOUNT, xml
from tests.support.gcp.emulator import Emulator
from tests.support.preflight import preflight_findings
from tests.support.serving import serve

PROFILE = {"instance_profile": "trainer"}
NAMED, SOURCE = {"name": "ckpt", "mode": "MOUNT_CACHED"}, {"source": "s3://ckpt"}
OTHER = "999999999999"


@pytest.fixture
def bucket(lab, aws):
    """The one bucket of an S3 that knows of owners and policies, which moto's does not."""
    bucket = SimpleNamespace(owner=OTHER, admits="nobody")

    @Request.application
    def answer(request):
        if request.path == "/":
            listed = {"Bucket": {"Name": "ckpt"}} if bucket.owner == ACCOUNT else ""
            return Response(xml({"ListAllMyBucketsResult": {"Buckets": listed}}))
        is_signed, prefix = "Authorization" in request.headers, request.args.get("prefix", "")
        admitted = {"nobody": False, "caller": is_signed, "folder": is_signed and prefix == "data/", "anyone": True}
        if admitted[bucket.admits] and request.headers.get("x-amz-expected-bucket-owner") in (None, bucket.owner):
            return Response(xml({"ListBucketResult": {"KeyCount": 0}}))
        return Response(xml({"Error": {"Code": "AccessDenied", "Message": "Access Denied"}}), 403)

    server = make_server("127.0.0.1", 0, answer, threaded=True)
    end = serve(server)
    lab.env["AWS_ENDPOINT_URL_S3"] = f"http://127.0.0.1:{server.server_port}"
    yield bucket
    end()


@pytest.fixture
def preflight(lab, aws, monkeypatch):
    """Returns the summaries of what it finds about buckets."""
    monkeypatch.chdir(lab.project)

    def run(mount, resources):
        for name, value in lab.env.items():
            monkeypatch.setenv(name, value)
        aws.spec(resources, {"create": True}, file_mounts={"/ckpt": mount})
        return preflight_findings("aws")

    return run


def test_a_strangers_bucket_name_is_refused_and_nothing_is_made(lab, aws, bucket):
    aws.spec({"accelerators": "T4"}, file_mounts={"/ckpt": NAMED})
    assert "s3://ckpt exists, and is not yours" in lab.apply(code=1).err
    assert [call.action for call in aws.calls if not re.match("Describe|Get", call.action)] == []
    assert lab.json("status")["clusters"] == []


CASES = [
    (NAMED, {}, OTHER, "anyone", "error: The bucket name is taken"),
    (NAMED, PROFILE, OTHER, "nobody", "error: The bucket name is taken"),
    ("s3://ckpt/data", {}, OTHER, "nobody", "error: Cannot read the bucket"),
    (SOURCE | {"mode": "MOUNT_CACHED"}, {}, OTHER, "anyone", "error: Cannot write to the bucket"),
    (SOURCE, {}, OTHER, "anyone", "warning: The bucket is read-only"),
    (SOURCE, PROFILE, OTHER, "nobody", "warning: Not checked"),
    (NAMED, {}, OTHER, "caller", "warning: Bucket in another account"),
    ("s3://ckpt/data", {}, OTHER, "folder", "warning: Bucket in another account"),
    ("s3://ckpt/data", {}, OTHER, "anyone", None),
    (NAMED, PROFILE, OTHER, "caller", None),
    (NAMED, {}, ACCOUNT, "anyone", None),
    (NAMED, {}, ACCOUNT, "nobody", None),
]


@pytest.mark.slow
def test_a_bucket_passes_only_if_the_nodes_can_use_it(bucket, preflight):
    for mount, resources, bucket.owner, bucket.admits, found in CASES:  # in one test, since an account is slow to make
        assert preflight(mount, resources) == ([found] if found else []), (mount, resources, bucket)


def test_a_bucket_of_the_other_cloud_must_be_public(lab, preflight):
    with contextlib.closing(Emulator(lab.root)) as google:
        lab.env["GOOGLE_STORAGE_CUSTOM_ENDPOINT"] = f"{google.url}/storage/v1/"
        google.add_bucket("data", {"set/a.txt": "text"})
        assert preflight("gs://data/set", {}) == preflight("gs://missing", {}) == ["error: Cannot read the bucket"]
        google.policies["data"]["bindings"].append({"role": "roles/storage.objectViewer", "members": ["allUsers"]})
        assert preflight("gs://data/set", {}) == []
