"""Which files a scan finds, and what it hashes of them."""

import hashlib
import os
import random
import subprocess

import pytest

from muster.engine.files.file_tree import FOLDER
from muster.engine.files.scanning import scan
from muster.schemas.spec import ClusterSpec, Mount
from tests.support.trees import lay_out, names, tree

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]


def test_gitignore_is_read_as_git_reads_it(here):
    subprocess.run(["git", "init", "-q"], check=True)
    rules = {
        ".gitignore": "\ufeff*.log\r\n!keep.log\r\n/top\r\nbuild/\r\n!build/back\r\ndocs/**/draft\r\n\\#x\r\nbad\\\r\n",
        "sub/.gitignore": "!*.log\n/local\n",
        ".git/info/exclude": "private\n",
        "data/.gitignore": "*\n!*/\n!*.md\n",
    }
    plain = "a.log keep.log top sub/top sub/b.log sub/local sub/deep/local build/back x/build private #x docs/a/b/draft"
    lay_out(here, rules | dict.fromkeys([*plain.split(), "data/x.bin", "data/in/x.md", "data/in/y.bin"], ""))
    listing = ["git", "-c", "core.excludesFile=", "ls-files", "--others", "--exclude-standard"]
    assert names(tree().manifest) == set(subprocess.check_output(listing, text=True).split())


def test_skyignore_replaces_gitignore(here):
    lay_out(here, {".gitignore": "a\n", ".skyignore": "b\n.git\n", "a": "", "b": "", ".git/HEAD": ""})
    assert names(tree().entries) == {".gitignore", ".skyignore", "a"}


def test_git_and_folders_go_along_but_do_not_count(here):
    lay_out(here, {".gitignore": "logs\n", ".git/logs/HEAD": ""})
    (here / "empty").mkdir()
    assert names(tree().entries) == {".gitignore", ".git", ".git/logs", ".git/logs/HEAD", "empty"}
    assert names(tree().manifest) == {".gitignore"}


def test_only_content_and_the_owners_execute_bit_count(here):
    lay_out(here, {"a.py": "x"})
    before = tree().manifest
    (here / "a.py").chmod(0o675)
    os.utime(here / "a.py", (1, 1))
    assert tree().manifest == before
    (here / "a.py").chmod(0o744)
    assert tree().manifest != before


@pytest.mark.parametrize("size", [0, 1, (1 << 18) - 1, 1 << 18, (1 << 18) + 1, 3 << 18])
def test_a_file_is_hashed_to_its_last_byte(here, size):
    (here / "a").write_bytes(content := random.Random(size).randbytes(size))
    assert list(tree().manifest.values()) == [f"file:{hashlib.sha256(content).hexdigest()[:32]}"]


def test_a_file_that_cannot_be_read_is_named_with_its_folder(lab):
    lab.spec(workdir=".", resources={"cloud": "aws"})
    lab.write("deep/secret", "").chmod(0)
    said = lab.run("plan", "train.yaml", code=1, wrapper=["unshare", "--user"]).err  # in which not even root may
    assert f"{lab.project}/deep/secret: Permission denied" in said


def test_a_store_is_never_synced(here):
    lay_out(here, {".skyignore": "", "state/muster-store": "", "state/clusters/x/keys.json": ""})
    assert names(tree().entries) == {".skyignore"}


def test_the_inner_mount_wins(here):
    lay_out(here, {"w/cfg/old": "", "w/data": "", "cfg": "", "d/new": ""})
    assert names(tree(workdir="w", file_mounts={"cfg": "cfg", "data": "d"}).manifest) == {"cfg", "data/new"}


def test_what_cannot_be_sent_is_named(here):
    (here / "out").symlink_to("/elsewhere")
    (here / "inner").symlink_to("out")
    os.mkfifo(here / "pipe")
    (here / os.fsdecode(b"caf\xe9")).touch()
    found = tree(workdir=".", file_mounts={"/a": "missing"}).diagnostics
    assert sorted((d.severity, d.detail.split()[0]) for d in found) == [
        ("error", "caf\ufffd"),
        ("error", "missing:"),
        ("warning", "out:"),
        ("warning", "pipe:"),
    ]


def test_rays_rules_send_what_git_ignores_unless_told_and_anchor_only_a_leading_slash(here):
    present = ("kept.log", "a/cache/x", "top", "a/top", ".git/HEAD", "a/.rules", "a/secret")
    lay_out(here, dict.fromkeys(present, "secret") | {".gitignore": "*.log"})
    mount = Mount(".", "~/sky_workdir", (), ignore_files=(".rules",), excludes=("cache/x", "/top", "**/.git/**"))
    found = scan(ClusterSpec("train", (), "~", mounts=(mount,)), None).entries
    assert names(path for path in found if found[path].hash != FOLDER) == {
        ".gitignore",
        "kept.log",
        "a/top",
        "a/.rules",
    }
