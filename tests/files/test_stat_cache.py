"""The cache may spare a reading, and may never change a hash."""

import hashlib
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from muster.engine.files import file_tree, stat_cache
from muster.engine.files.scanning import scan
from muster.schemas import validation
from muster.schemas.document import Document
from muster.schemas.spec import ClusterSpec, Mount


class Workdir:
    def __init__(self, root, patch):
        self.folder, self.cache, self.read = root / "work", root / "cache/muster/signatures", []
        self.folder.mkdir()
        self.file = self.folder / "a.py"
        self.file.write_text("one")
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        patch.setattr(stat_cache, "read_file", self._read_file)

    def _read_file(self, name, folder):
        self.read.append(name)
        return file_tree.read_file(name, folder)

    def scan(self, folder=None):
        self.read.clear()
        tree = scan(ClusterSpec("train", (), "~", mounts=(Mount(str(folder or self.folder), "~/w", ()),)), None)
        assert not tree.diagnostics
        return {path.removeprefix("~/w/"): file_hash for path, file_hash in tree.manifest.items()}

    def remember(self):
        """Scans until nothing has to be read."""
        while (found := self.scan()) and self.read:
            time.sleep(0.01)
        return found


def file_hash(text, kind="file"):
    return f"{kind}:{hashlib.sha256(text.encode()).hexdigest()[:32]}"


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    return Workdir(tmp_path, monkeypatch)


@pytest.fixture
def work(fresh, monkeypatch):
    """The file is in the cache. Files settle in a few of the kernel's ticks here."""
    monkeypatch.setattr(stat_cache, "SETTLING_SECONDS", 0.03)
    time.sleep(0.05)
    fresh.scan()
    assert (fresh.scan(), fresh.read) == ({"a.py": file_hash("one")}, [])
    return fresh


@pytest.mark.unit
def test_only_what_has_changed_is_read(work):
    (work.folder / "b.py").write_text("new")
    assert (work.scan(), work.read) == ({"a.py": file_hash("one"), "b.py": file_hash("new")}, ["b.py"])
    work.remember()
    work.file.unlink()
    assert (work.scan(), work.read) == ({"b.py": file_hash("new")}, [])


@pytest.mark.unit
def test_an_edit_within_one_tick_of_the_clock_is_seen(fresh, monkeypatch):
    def in_whole_seconds(status, exact=file_tree.stamp_of):
        inode, size, mtime, ctime, device = exact(status)
        return inode, size, mtime - mtime % 10**9, ctime - ctime % 10**9, device

    for module in (file_tree, stat_cache):
        monkeypatch.setattr(module, "stamp_of", in_whole_seconds)
    stamps = set()
    for number in range(100, 150):
        fresh.file.write_text(str(number))
        stamps.add(in_whole_seconds(fresh.file.stat()))
        assert fresh.scan() == {"a.py": file_hash(str(number))}
    assert len(stamps) < 50


def edit_in_place(file):
    file.write_text("two")


def replace_inode(file):
    file.with_name("draft").write_text("two")
    file.with_name("draft").replace(file)


def edit_through_a_hard_link(file):
    (other := file.parent.parent / "other").hardlink_to(file)
    other.write_text("two")


@pytest.mark.unit
@pytest.mark.parametrize("edit", [edit_in_place, replace_inode, edit_through_a_hard_link])
def test_an_edit_that_keeps_the_size_and_restores_the_mtime_is_seen(work, edit):
    before = work.file.stat()
    edit(work.file)
    os.utime(work.file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work.scan() == {"a.py": file_hash("two")}


@pytest.mark.unit
def test_a_folder_that_is_swapped_for_one_as_old_is_seen(work, tmp_path):
    (tmp_path / "other").mkdir()
    (twin := tmp_path / "other/a.py").write_text("two")
    os.utime(twin, ns=(work.file.stat().st_mtime_ns,) * 2)
    time.sleep(0.05)
    work.folder.rename(tmp_path / "former")
    twin.parent.rename(work.folder)
    assert work.scan() == {"a.py": file_hash("two")}


@pytest.mark.unit
def test_a_file_dated_centuries_ahead_is_no_error(work):
    os.utime(work.file, (2**35, 2**35))
    time.sleep(0.05)
    assert work.scan() == work.scan() == {"a.py": file_hash("one")}


@pytest.mark.unit
def test_a_new_execute_bit_is_seen(work):
    work.file.chmod(0o755)
    assert work.scan() == {"a.py": file_hash("one", "program")}


def test_a_cache_with_any_byte_damaged_or_missing_is_not_believed(work):
    (stored,) = work.cache.iterdir()
    whole = stored.read_bytes()
    for at in range(len(whole)):
        for content in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            stored.write_bytes(content)
            assert (work.scan(), work.read) == ({"a.py": file_hash("one")}, ["a.py"])


def test_scans_that_write_at_once_agree_and_leave_one_sound_cache(work):
    wanted = {"a.py": file_hash("one")}
    with ThreadPoolExecutor(8) as pool:
        for number in range(10):
            (work.folder / f"{number}.py").write_text(str(number))
            wanted[f"{number}.py"] = file_hash(str(number))
            time.sleep(0.05)
            assert list(pool.map(work.scan, [None] * 8)) == [wanted] * 8
    assert (work.scan(), work.read, len(list(work.cache.iterdir()))) == (wanted, [], 1)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("kind", "read"), [("nfs4", ["a.py"]), ("vfat", ["a.py"]), ("fuse.sshfs", ["a.py"]), ("xfs", [])]
)
def test_a_file_system_without_a_ctime_of_this_machines_is_always_read(work, tmp_path, monkeypatch, kind, read):
    device = work.file.stat().st_dev
    (mounts := tmp_path / "mountinfo").write_text(f"9 1 {os.major(device)}:{os.minor(device)} / / rw - {kind} x rw\n")
    monkeypatch.setattr(stat_cache, "_MOUNTS", mounts)
    next(work.cache.iterdir()).unlink()
    work.scan()
    assert (work.scan(), work.read) == ({"a.py": file_hash("one")}, read)


@pytest.mark.unit
@pytest.mark.parametrize("limit", ["MOST_TREES", "MOST_BYTES"])
def test_the_least_recently_used_trees_go_when_the_cache_is_full(work, tmp_path, monkeypatch, limit):
    size = next(work.cache.iterdir()).stat().st_size
    monkeypatch.setattr(stat_cache, limit, 3 if limit == "MOST_TREES" else 3 * size + size // 2)
    for number in range(6):
        (other := tmp_path / f"wor{number}").mkdir()
        (other / "a.py").write_text("one")
        time.sleep(0.05)
        work.scan(other)
        time.sleep(0.02)
        work.scan()
        assert not work.read
    assert len(list(work.cache.iterdir())) == 3


@pytest.mark.unit
def test_the_cache_is_never_synced(work, tmp_path):
    validation.check(Document("train.yaml", {"run": str(tmp_path)}), "task.schema.json")
    assert list(tmp_path.glob("cache/muster/validated/*"))
    assert set(work.scan(tmp_path)) == {"work/a.py"}


def test_a_plan_needs_no_cache_that_it_can_write(lab):
    lab.spec(workdir=".", resources={"cloud": "aws"})
    lab.write("a.py", "one")
    time.sleep(stat_cache.SETTLING_SECONDS)
    (cache := lab.root / "cache").mkdir(mode=0o555)
    own_user = ["unshare", "--user"]  # in which not even root may write there
    assert subprocess.run([*own_user, "touch", cache / "x"], capture_output=True).returncode
    refused = lab.run("plan", "train.yaml", env={"XDG_CACHE_HOME": str(cache)}, wrapper=own_user)
    cache.chmod(0o755)
    assert refused == lab.run("plan", "train.yaml", env={"XDG_CACHE_HOME": str(cache)})
    assert len(list(cache.glob("muster/signatures/*"))) == 1
    assert sorted(path.name for path in lab.project.iterdir()) == ["a.py", "train.yaml"]
