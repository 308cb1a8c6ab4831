"""What git finds in the files that a node gets, once the originals are gone."""

import hashlib
import io
import subprocess
import tarfile
from pathlib import Path

import pytest

from muster.engine.files.archive import Archive
from muster.engine.plan.origins import checkout_of
from tests.support.trees import lay_out, tree

MARKER = "made-up-marker"
IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "protocol.file.allow=always")


def git(folder, *words):
    return subprocess.run(["git", "-C", folder, *IDENTITY, *words], check=True, capture_output=True, text=True).stdout


def repository(folder):
    lay_out(Path(folder), {"a.py": folder})
    for words in (["init"], ["add", "."], ["commit", "-m", "first"], ["tag", "-a", "v1", "-m", "v1"]):
        git(folder, *words)


def delivered(here, workdir):
    """Unpacks the sync in another place, and moves the project away."""
    entries = {path.removeprefix("~/"): entry for path, entry in tree(workdir=workdir).for_nodes.items()}
    with tarfile.open(fileobj=io.BytesIO(b"".join(Archive(here / "packed", entries, (0, 0))))) as archive:
        archive.extraction_filter = lambda member, _: member.replace(uid=None, gid=None)
        archive.extractall(here / "node")
    for path, entry in entries.items():
        if entry.hash.startswith(("file", "program")) and "/objects/" not in path:
            assert entry.hash.endswith(hashlib.sha256((here / "node" / path).read_bytes()).hexdigest()[:32])
    (here / "p").rename(here / "gone")
    return here / "node/sky_workdir"


def test_git_arrives_with_no_credentials(here):
    url = f"https://me:{MARKER}@example.invalid/a.git"
    repository("p/lib"), repository("p/main"), repository("p/main/nested")
    git("p/main", "submodule", "add", "../lib")
    git("p/main", "clone", "--bare", "../lib", "bare.git")
    settings = {
        "remote.origin.url": url,
        "remote.origin.pushurl": f"https://{MARKER}@example.invalid/a.git",
        "remote.query.url": f"https://example.invalid/a.git?private_token={MARKER}",
        "remote.quote.url": f"https://me:it's-{MARKER}@example.invalid/a.git",
        "remote.ssh.url": "ssh://git@example.invalid/tokenizers.git",
        "http.https://example.invalid/.extraheader": f"AUTHORIZATION: basic {MARKER}",
        "http.proxy": f"me:{MARKER}@proxy.invalid:80",
        f"url.{url}.insteadOf": "git@example.invalid:",
        "credential.helper": f"!echo {MARKER}",
        "github.token": MARKER,
        "include.path": "more",
        "user.name": 'A "B" #C',
    }
    for folder in (".git", ".git/modules/lib", "nested/.git", "bare.git"):
        lay_out(here / "p/main" / folder, {"FETCH_HEAD": f"{'0' * 40}\t\tbranch 'main' of {url}\n"})
        for key, value in settings.items():
            git("p/main", "config", "--file", f"{folder}/config", key, value)
    git("p/main", "commit", "-m", f"pull {url}")
    lay_out(here / "p/main/.git", {"more": f"[http]\n\textraHeader = a \\\n {MARKER}\n", "credentials": MARKER})
    lay_out(here / "p/main/.git", {"config.bak": f"[http]\n#\textraheader = {MARKER}\n"})
    (here / "p/main/.git/COMMIT_EDITMSG").write_text("[fix] a typo\n")
    status = git("p/main", "status", "--short")
    node = delivered(here, "p/main")
    assert [path for path in node.rglob("*") if path.is_file() and MARKER.encode() in path.read_bytes()] == []
    assert git(node, "status", "--short") == status and git(node / "lib", "describe") == "v1\n"
    assert git(node, "config", "remote.origin.url") == "https://example.invalid/a.git\n"
    for key in ("remote.ssh.url", "user.name"):
        assert git(node, "config", "--local", key) == settings[key] + "\n"
    assert (node / ".git/COMMIT_EDITMSG").read_text() == "[fix] a typo\n"
    assert MARKER in (here / "gone/main/.git/config").read_text()


@pytest.mark.unit
@pytest.mark.parametrize("url", [f"example.invalid/a/b.git?token={MARKER}", f"me:x/{MARKER}@example.invalid/a/b"])
def test_the_projects_name_in_state_holds_no_credential(here, url):
    repository("p")
    git("p", "remote", "add", "origin", f"https://{url}")
    assert checkout_of(here / "p")[0] == "a/b"


LAYOUTS = {
    "worktree": [("p/main", "worktree", "add", "../work")],
    "worktree of a bare clone": [("p", "clone", "--bare", "main", "bare"), ("p/bare", "worktree", "add", "../work")],
    "submodule": [("p", "init"), ("p", "submodule", "add", "./main", "work")],
    "separate folder": [("p", "clone", "--separate-git-dir", "apart", "main", "work")],
    "alternates": [("p/main", "gc"), ("p", "clone", "--shared", "main", "b"), ("p", "clone", "--shared", "b", "work")],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_git_works_on_a_node_wherever_its_folder_is_here(here, layout):
    repository("p/main"), repository("p/lib")
    for command in LAYOUTS[layout]:
        git(*command)
    git("p/work", "submodule", "add", str(here / "p/lib"))
    git("p/work", "commit", "-m", "second")
    git("p/work", "config", "http.extraheader", MARKER)
    (here / "p/work/a.py").write_text("edited")
    questions = [("describe", "--dirty"), ("status", "--short"), ("rev-parse", "HEAD"), ("submodule", "status")]
    answers = [git("p/work", *question) for question in questions]
    node = delivered(here, "p/work")
    assert [git(node, *question) for question in questions] == answers
    git(node, "fsck")
    assert MARKER not in git(node, "config", "--list")


@pytest.mark.unit
def test_a_worktree_inside_the_workdir_finds_its_folder(here):
    repository("p/main")
    git("p/main", "worktree", "add", "inner")
    assert git(delivered(here, "p/main") / "inner", "describe") == "v1\n"


@pytest.mark.unit
def test_a_packed_branch_gets_a_file_that_replaces_the_nodes_own(here):
    repository("p/main")
    git("p/main", "checkout", "-b", "fix/loss")
    git("p/main", "pack-refs", "--all")
    commit = git("p/main", "rev-parse", "HEAD")
    node = delivered(here, "p/main")
    assert (node / ".git/refs/heads/fix/loss").read_text() == commit == git(node, "rev-parse", "HEAD")
