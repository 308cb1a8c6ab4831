"""Workdirs that git knows: a worktree with credentials beside it, and a private repository."""

import functools
import http.server
import threading

import pytest

from muster.engine.files import snapshots
from muster.engine.state.keys import read_keys
from muster.engine.state.store import Store

pytestmark = pytest.mark.slow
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


def test_every_node_gets_the_same_commit_of_a_private_repository_until_asked_for_a_newer(lab):
    source = lab.root / "source"
    source.mkdir()

    def commit(text):
        for name in ("code", "config"):
            (source / name).write_text(text)
        for words in (("init", "-b", "main"), ("add", "."), ("commit", "-m", text), ("update-server-info",)):
            lab.git(*words, cwd=source)

    class Private(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            super().do_GET() if self.headers["Authorization"] == "Basic eC1hY2Nlc3MtdG9rZW46dDBr" else self.send_error(
                403
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Private, directory=source)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        commit("one")
        lab.write("mine", "-mounted")
        workdir = {"url": f"http://127.0.0.1:{server.server_port}/.git", "ref": "main"}
        lab.write("code", "from a folder")
        lab.spec(workdir=".")
        lab.apply()
        lab.spec(workdir=workdir, file_mounts={"config": "mine"}, run="cat code config; echo")
        assert "set GIT_TOKEN" in lab.apply(code=1).err
        lab.env["GIT_TOKEN"] = "t0k"
        assert lab.apply().by_rank() == {0: ["one-mounted"]}
        commit("two")
        lab.edit(num_nodes=2)
        assert lab.apply().by_rank() == {0: ["one-mounted"], 1: ["one-mounted"]}
        assert lab.apply("--rerun", "sync").by_rank() == {0: ["two-mounted"], 1: ["two-mounted"]}
        lab.edit(file_mounts={})
        assert lab.apply().by_rank() == {0: ["twotwo"], 1: ["twotwo"]}
        server.shutdown()
    assert lab.planned() == {} and "eC1h" not in (lab.home(0) / "sky_workdir/.git/config").read_text()
