"""A real SeaweedFS: its buckets on nodes, with the real rclone and FUSE, and as the state store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.stacks.local.sandbox import FUSE
from tests.support.lab import command_line
from tests.support.mirror import CACHE
from tests.support.seaweedfs import ACCESS_KEY, OTHER_KEYS, SECRET_KEY, seaweedfs

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("seaweedfs")]
KEYS = {"LAB_ACCESS_KEY_ID": ACCESS_KEY, "LAB_SECRET_ACCESS_KEY": SECRET_KEY}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("store") / "seaweedfs") as started:
        started.add("data", {"set/a.txt": "a", "one.txt": "one"})
        yield started


def test_a_wrong_key_or_bucket_is_found_before_any_machine_is_made(lab, server):
    lab.spec(stores={"lab": {"endpoint": server.endpoint}}, file_mounts={"/data": "lab://dtaa/set"})
    assert "needs LAB_SECRET_ACCESS_KEY for its buckets" in lab.apply(code=1).err
    assert "SignatureDoesNotMatch" in lab.apply(env=KEYS | {"LAB_SECRET_ACCESS_KEY": "wrong"}, code=1).err
    assert f"lab://dtaa at {server.endpoint} does not exist" in lab.apply(env=KEYS, code=1).err
    assert lab.node_folders() == []


def test_an_own_host_gets_rclone_and_is_left_as_it_was(lab, own, server):
    lab.env["XDG_CACHE_HOME"] = str(CACHE)
    own.boot("gpu").start(own.key.with_suffix(".pub").read_text().strip(), confined=True, volumes={FUSE: ""})
    own.alias("gpu"), own.trust("gpu")
    before = own.disk("gpu")
    lab.spec(
        resources={"cloud": "ssh"},
        hosts=["gpu"],
        stores={"s3": {"endpoint": server.endpoint, "access_key": "KEY_ID", "secret_key": "KEY"}},
        file_mounts={"~/deep/ckpt": {"name": "data", "store": "s3", "mode": "MOUNT_CACHED"}},
        artifacts={"~/deep/ckpt/last": "s3://data/own"},
        run="echo -n 1 > ~/deep/ckpt/last",
    )
    lab.apply(env={"KEY_ID": ACCESS_KEY, "KEY": SECRET_KEY})
    assert server.objects("data").items() >= {"last": "1", "own/last": "1"}.items()
    lab.run("destroy", "train", "-y")
    assert not [command for command in own.commands("gpu") if "rclone" in command]
    assert own.disk("gpu") == before  # a folder that was still mounted could not have gone


def test_local_nodes_copy_mount_and_upload_and_the_keys_stay_in_one_private_file(lab, server):
    stores = f'lab = {{endpoint = "{server.endpoint}"}}\nfree = {{endpoint = "{server.endpoint}", public = true}}'
    lab.write("muster.toml", f"[stores]\n{stores}")
    lab.write("labels.csv", "v1")
    mounts = {
        "/copied": "lab://data/set",
        "~/single": "free://data/one.txt",
        "/inputs": {"name": "inputs", "store": "lab", "source": ["labels.csv"], "mode": "COPY"},
        "/direct": {"source": "lab://data"},
        "/cached": {"name": "made", "store": "lab", "mode": "MOUNT_CACHED"},
    }
    run = """
        echo $(cat /copied/a.txt ~/single /inputs/labels.csv /direct/one.txt) ${LAB_SECRET_ACCESS_KEY-unset}
        mkdir -p out; ln -sf /gone 'out/[link]'
        echo -n $MUSTER_NODE_RANK | tee out/rank /cached/$MUSTER_NODE_RANK >/direct/$MUSTER_NODE_RANK
    """
    lab.spec(num_nodes=2, file_mounts=mounts, artifacts={"out": "lab://data/results"}, run=run)
    lab.run("plan", "train.yaml", "--out", "saved")
    applied = lab.run("apply", "saved", "-y", env=KEYS)
    assert applied.by_rank() == {rank: ["aonev1one unset"] for rank in (0, 1)}
    assert server.objects("made") == {"0": "0", "1": "1"}
    written = {"0": "0", "1": "1", "results/rank-0/rank": "0", "results/rank-1/rank": "1"}
    assert server.objects("data").items() >= written.items()

    holders = {
        (file.parent.name if "@" in file.name else file.name, file.stat().st_mode & 0o777)
        for file in lab.root.rglob("*")
        if file.is_file() and file.stat().st_size < 1 << 20 and SECRET_KEY.encode() in file.read_bytes()
    }
    assert holders == {("stores", 0o600), ("masks", 0o600)}
    assert len(servers := lab.node_processes("mount")) == 4
    assert SECRET_KEY not in str([applied, *((command_line(each), each.environ()) for each in servers)])
    # The right to mount must not let a script write to this machine's own folders.
    checked = lab.shell("grep secret_ ~/.muster/*/*/stores/lab@*; ! mount -o remount,bind,rw /usr", "--rank", "0")
    assert "secret_access_key = ***" in checked.out

    lab.run("stop", "train", "-y")
    lab.run("start", "train", "-y")
    assert lab.shell("cat /cached/1", "--rank", "0").out.strip() == "1"

    lab.write("labels.csv", "v2")
    lab.write("keys.env", "".join(f"{name}={key}\n" for name, key in zip(KEYS, OTHER_KEYS, strict=True)))
    before = lab.node_processes("mount")
    assert lab.apply("--env-file", "keys.env").by_rank()[1] == ["aonev2one unset"]
    assert len(after := lab.node_processes("mount")) == 4 and not before & after
    assert OTHER_KEYS[1] in next(lab.home(1).glob(".muster/*/*/stores/lab@*")).read_text()
    assert lab.planned() == {}


def test_the_state_is_kept_locked_and_removed_there(lab, server, monkeypatch):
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
