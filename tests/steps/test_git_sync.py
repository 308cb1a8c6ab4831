"""A worktree with credentials in and beside its `.git`, from the plan to the node and the store."""

from muster.engine.files import snapshots
from muster.engine.state.keys import read_keys
from muster.engine.state.store import Store

MARKER = "made-up-marker"


def holders(folder):
    return [path.name for path in folder.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()]


def test_a_worktree_works_on_the_node_and_credentials_stay_here(lab):
    lab.env["MUSTER_STATE"] = str(lab.root / "store")
    main = lab.root / "main"
    lab.git("init", main)
    lab.git("commit", "--allow-empty", "-m", "first", cwd=main)
    lab.git("remote", "add", "origin", f"https://{MARKER}@example.invalid/a.git", cwd=main)
    lab.git("worktree", "add", lab.project, cwd=main)

    def commit(tag):
        lab.spec(workdir=".", detach=True, setup="echo once >> ~/setups", run=f"echo {tag}")
        for words in (["add", "train.yaml"], ["commit", "-m", tag], ["tag", "-a", tag, "-m", tag]):
            lab.git(*words)

    def kept():
        store, scratch = Store(lab.env["MUSTER_STATE"]), lab.root / "kept"
        return scratch, snapshots.restore(store, store.require("train"), read_keys(store, "train"), scratch)

    commit("v1")
    lab.write("gha-creds-1.json", MARKER)
    lab.write(".env", MARKER)
    assert "gha-creds-1.json: ignored by git or written by CI" in lab.apply().all
    assert lab.shell("git describe; git status --short").out == "v1\n?? .env\n"
    assert holders(lab.home(0)) == [".env"]

    # Now that git ignores it, the cluster is as one that an older release sent it to.
    (lab.root / "home/.gitconfig").write_text("[core]\nexcludesFile = ~/ignored\n")
    (lab.root / "home/ignored").write_text(".env\n")
    assert lab.planned() == {}
    commit("v2")
    lab.apply("--rerun", "sync", "--allow-interrupt")
    assert lab.shell("git describe; cat ~/setups").out == "v2\nonce\n"
    assert lab.planned() == {} and lab.json("drift", "train")["findings"] == []
    scratch, tree = kept()
    assert "~/sky_workdir/.git/refs/tags/v2" in tree.entries
    assert holders(lab.home(0)) == holders(scratch) == holders(lab.root / "store") == []
