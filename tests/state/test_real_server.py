"""The state store on a real SeaweedFS."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from tests.support.seaweedfs import ACCESS_KEY, SECRET_KEY, seaweedfs

pytestmark = pytest.mark.slow


def test_a_cluster_is_applied_locked_and_destroyed(lab, monkeypatch):
    with seaweedfs(lab.root / "seaweedfs") as server:
        server.add("team")
        variables = {
            "AWS_ENDPOINT_URL_S3": server.endpoint.replace("127.0.0.1", "localhost"),
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "MUSTER_STATE": "s3://team/ml",
            "MUSTER_PASSPHRASE": "correct horse",
        }
        lab.env |= variables
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        lab.spec(run="echo trained")
        lab.run("state", "init")
        assert lab.apply().by_rank() == {0: ["trained"]}
        assert any("/pulumi/.pulumi/stacks/" in key for key in server.objects("team"))

        def count_under_the_lock(store):
            with Transaction(store, "train", "apply", lock_timeout=900) as transaction:
                transaction.save(replace(transaction.state, jobs_started=transaction.state.jobs_started + 1))

        store = Store("s3://team/ml")
        before = store.read("train").jobs_started
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(count_under_the_lock, [Store(store.address) for _ in range(4)]))
        assert store.read("train").jobs_started == before + 4

        lab.run("destroy", "train", "-y")
        # This server goes on listing a folder for a while after its last object has gone.
        assert (store.was_destroyed("train"), store.names(), lab.node_folders()) == (True, [], [])
