"""Syncs to a static host whose disk is nearly full, or whose folder is root's."""

import hashlib
import os
import random
import shutil

import pytest

from tests.support.faulty_link import Fault
from tests.support.own_hosts import OwnHosts

pytestmark = pytest.mark.slow
MB = 1 << 20
# In a namespace of its own a user has root's rights over the user's files, though `test` sees them only in uid 0.
SUDO = """#!/bin/sh
shift
[ "$1" != test ] || exec unshare --map-root-user "$@"
exec unshare --map-current-user --keep-caps "$@"
"""


@pytest.fixture
def own(lab, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", lab.env["XDG_CACHE_HOME"])
    return OwnHosts(lab)


def on_host(lab, **keys):
    lab.spec(resources={"cloud": "ssh"}, hosts=["a"], **keys)


def test_a_mounted_folder_becomes_a_file_and_a_folder_again(lab, own):
    own.add("a")
    there = own.home("a") / "a"
    on_host(lab, file_mounts={"~/a": "./a"})
    lab.write("a/deep/x", "first")
    lab.apply()
    shutil.rmtree(lab.project / "a")
    lab.write("a", "second")
    lab.apply()
    assert there.read_text() == "second"
    (lab.project / "a").unlink()
    lab.write("a/x", "third")
    lab.apply()
    assert (there / "x").read_text() == "third"
    lab.run("destroy", "train.yaml", "-y")
    assert not there.exists()


def test_a_file_with_no_room_for_a_second_copy_is_changed_where_it_lies(lab, own):
    large, content = lab.project / "large", random.Random(1).randbytes(12 * MB)

    def apply_and_compare():
        large.write_bytes(content)
        on_host(lab, file_mounts={"/data/large": "large"}, run="md5sum < /data/large; ls -A /data")
        assert lab.apply().by_rank() == {0: [f"{hashlib.md5(content).hexdigest()}  -", "large"]}

    with own.add_behind_link("a", mounts=("--size", str(16 * MB), "--tmpfs", "/data")) as link:
        apply_and_compare()
        link.faults.append(unsent := Fault("reset", "up", 7 * MB))
        for at, removed, added in ((2 * MB, 0, b"inserted" * 999), (MB + 5, 77777, b"")):
            content = content[:at] + added + content[at + removed :]
            apply_and_compare()
        assert link.faults == [unsent]
        link.faults.clear()
        content = random.Random(2).randbytes(13 * MB)
        apply_and_compare()


def test_a_folder_that_only_sudo_can_write_to_is_synced_with_it(lab, own):
    sudo = own.add("a").root / ".node/bin/sudo"
    sudo.write_text(SUDO)
    sudo.chmod(0o755)
    closed = own.home("a") / "closed"
    closed.mkdir(mode=0o555)
    on_host(lab, file_mounts={"~/closed": "files"}, run="touch ~/closed/new 2>/dev/null || echo closed")
    files = {"small": b"1", "deep/large": os.urandom(5 * MB), "becomes-a-folder": b""}
    for _ in range(2):
        for name, content in files.items():
            lab.write(f"files/{name}", "").write_bytes(content)
        assert lab.apply().by_rank() == {0: ["closed"]}
        assert {str(at.relative_to(closed)): at.read_bytes() for at in closed.rglob("*") if at.is_file()} == files
        shutil.rmtree(lab.project / "files")
        files = {"small": b"2", "deep/large": files["deep/large"] + b"more", "becomes-a-folder/x": b""}
