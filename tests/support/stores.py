"""Each kind of store, empty and on loopback, for this process and for the `lab`'s commands alike."""

import contextlib
import importlib
import os
from dataclasses import dataclass
from typing import Any

import pytest

from muster.engine.state import bucket_blobs
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from tests.support.model import state_after

BUCKET = "team-state"
EMULATORS = {"s3": "tests.support.aws.emulator", "gs": "tests.support.gcp.emulator"}  # which are slow to import


@dataclass
class S3:
    cloud: Any
    address: str = f"s3://{BUCKET}/ml/muster"

    def fail(self, access, status, times=10**9, key=""):
        code = {403: "AccessDenied", 503: "SlowDown"}[status]
        for method in {"read": ("GET", "HEAD"), "write": ("PUT", "DELETE")}[access]:
            self.cloud.fail(method, status, code, when=lambda call: call.form["path"].endswith(key), times=times)

    def requests(self):
        return len([call for call in self.cloud.calls if call.is_ours])

    def stored_keys(self):
        return [item["Key"] for item in self.cloud.client("s3").list_objects_v2(Bucket=BUCKET).get("Contents", ())]


@dataclass
class Gcs:
    cloud: Any
    address: str = f"gs://{BUCKET}/ml/muster"

    def fail(self, access, status, times=10**9, key=""):
        def is_for_key(call):
            return (call.params.get("object") or call.params.get("name", "")).endswith(key)

        for method in {"read": ("get", "list"), "write": ("insert", "delete")}[access]:
            self.cloud.fail(f"storage.objects.{method}", status, when=is_for_key, times=times)

    def requests(self):
        return len(self.cloud.calls)

    def stored_keys(self):
        return list(self.cloud.files(BUCKET))


@dataclass
class Folder:
    address: str


@pytest.fixture
def open_place(lab, monkeypatch):
    """Makes a place of the given kind, which is not yet a store."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(bucket_blobs, "TRIES", 3)
    lab.env["MUSTER_PASSPHRASE"] = "correct horse"
    emulators = []

    def opened(kind):
        place = Folder(str(lab.root / "store"))
        if kind != "folder":
            (lab.root / kind).mkdir()
            cloud = importlib.import_module(EMULATORS[kind]).Emulator(lab.root / kind)
            emulators.append(cleanup.enter_context(contextlib.closing(cloud)))
            lab.env |= cloud.environment(lab.env["PATH"])
        if kind == "s3":
            place, elsewhere = S3(cloud), {"LocationConstraint": "eu-west-1"}
            cloud.client("s3", "eu-west-1").create_bucket(Bucket=BUCKET, CreateBucketConfiguration=elsewhere)
        elif kind == "gs":
            place = Gcs(cloud)
            cloud.add_bucket(BUCKET)
        for name, value in lab.env.items():
            if name != "TEST_LAB":  # which marks the processes that the lab kills
                monkeypatch.setenv(name, value)
        return place

    with contextlib.ExitStack() as cleanup:
        yield opened
    assert [mistake for cloud in emulators for mistake in cloud.mistakes] == []


@pytest.fixture(params=["folder", "s3", "gs"])
def place(request, open_place):
    return open_place(request.param)


@pytest.fixture
def shared(place, lab):
    """A store that holds one cluster, train, at serial 1. The lab's commands use it."""
    lab.env["MUSTER_STATE"] = place.address
    store = Store(place.address)
    store.initialise()
    with Transaction(store, "train", "apply") as transaction:
        transaction.save(state_after({"run": "r"}, {}))
    return store
