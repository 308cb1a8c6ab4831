"""A sync's files arrive whole and on the disk, and no byte that a node has is sent again."""

import os
import random
import shutil
import time

import pytest

from muster.engine.agent import inspecting, installation, late_writes, syncing
from muster.engine.agent.messages import request
from muster.engine.nodes.sources import Source
from muster.engine.nodes.sync import Sync
from muster.schemas.diagnostics import MusterError, failure
from tests.support.agent import LINEAGE
from tests.support.mirror import OLDEST_PYTHON
from tests.support.syncing import Project

MB = 1 << 20
LARGE = random.Random(1).randbytes(16 * MB + 123)
TRACING = """
def _traced(module, name, subject):
    real = getattr(module, name)
    def traced(*arguments):
        with open(SHARED / "trace", "a") as trace:
            print(name, os.path.basename(subject(*arguments)).rpartition("-")[2], file=trace)
        return real(*arguments)
    setattr(module, name, traced)
_traced(os, "fsync", lambda descriptor: os.readlink(f"/proc/self/fd/{descriptor}"))
_traced(os, "replace", lambda staged, path: path)
_traced(flushing, "_flush_file_system", str)
"""
under_one_python = pytest.mark.parametrize("python", [OLDEST_PYTHON / "bin/python"], ids=["oldest"])


@pytest.fixture
def project(agent, tmp_path, monkeypatch):
    return Project(agent, tmp_path, monkeypatch)


def test_a_review_hears_only_of_what_is_not_as_it_was_sent(project):
    project.write(**{"a": "1", "b": "1", "empty": "", "deep/gone": "1"})
    (project.here / "link").symlink_to("a")
    project.sync()
    assert project.differing() == [] and (project.there / "link").is_symlink()
    manifest = Source.of_value(project.tree().manifest)
    project.write(a="2", b="2")
    (project.here / "deep/gone").unlink()
    (project.there / "b").write_text("edited")
    node = project.agent.node
    assert node.call(inspecting.edited, node.offer(manifest)) == {"~/work/b": "edited"}

    likely = Sync(project.tree(), LINEAGE, []).likely_inspection
    with project.reviewed() as (review, send):
        assert likely == request(inspecting.inspect, review.difference.query.value)
        assert set(review.seen.files) == review.conflicts == {str(project.there / "b")}
        (project.there / "a").write_text("written after the review")
        assert (send(), project.differing()) == (None, ["a", "b", "deep/gone", "link"])
    project.sync()
    copies = sorted(path.read_text() for path in project.agent.folder.glob("overwritten/**/work/*"))
    assert (project.differing(), copies) == ([], ["edited", "written after the review"])


def write_in_place(path):
    path.write_text("the job's")


def rename_an_old_file(path):
    draft = path.with_name("draft")
    draft.write_text("the job's")
    os.utime(draft, (1, 1))
    draft.rename(path)


def in_mid_sync(project, action):
    """Has the action happen once, after the node's last check and before any file is in place."""

    def on_read():
        if project.sent > 2 * MB:
            project.on_read = lambda: None
            time.sleep(0.02)  # a file's times move in ticks of the kernel's clock
            action()

    project.sent, project.on_read = 0, on_read


@pytest.mark.parametrize("write", [write_in_place, rename_an_old_file])
@pytest.mark.parametrize("agent_dies", [False, True])
@under_one_python
def test_what_is_written_during_a_sync_is_kept_and_named(project, write, agent_dies):
    project.write(**{"edited": "1", "untouched": "1"})
    project.sync()
    project.write(**{"edited": "2", "untouched": "2", "new": "2", "large": LARGE})
    (project.here / "link").symlink_to("new")
    written = [project.there / name for name in ("edited", "new", "large", "link")]

    def job():
        for path in written:
            write(path)
        for resident in project.agent.residents() if agent_dies else ():
            resident.kill()

    in_mid_sync(project, job)
    review = project.sync()
    copies = {path.name: path.read_text() for path in project.agent.folder.glob("overwritten/**/work/*")}
    assert copies == {path.name: "the job's" for path in written}
    assert (project.differing(), review.copied) == ([], set(map(str, written)))


@pytest.mark.parametrize("write", [write_in_place, rename_an_old_file])
@under_one_python
def test_what_was_written_during_a_cut_sync_needs_consent(project, write):
    module = project.agent.folder / "agent" / installation.version() / "staging.py"
    module.write_text(module.read_text() + "_BATCH_FILES = 1\n")
    project.write(first=LARGE[: 6 * MB], second=LARGE, written=LARGE[MB:])

    def cut():
        if (project.there / "first").exists():
            raise failure("Interrupted")

    def job():
        write(project.there / "written")
        project.on_read = cut

    in_mid_sync(project, job)
    with pytest.raises(MusterError, match="Interrupted"):
        project.sync()
    project.on_read = lambda: None
    project.write(first="edited since")
    with project.reviewed() as (review, _):
        assert review.conflicts == {str(project.there / "written")}


@under_one_python
def test_what_another_host_syncs_to_the_same_folder_meanwhile_is_not_copied(project):
    project.write(small="1", large=LARGE)
    (project.here / "link").symlink_to("small")
    in_mid_sync(project, lambda: shutil.copytree(project.here, project.there, dirs_exist_ok=True, symlinks=True))
    assert (project.sync().copied, project.differing()) == (set(), [])


def test_an_obsolete_file_that_is_written_after_the_check_stays(agent):
    paths = [agent.home / name for name in ("written", "untouched")]
    for path in paths:
        path.write_text("1")
    checked = agent.node.call(late_writes.versions_of, list(map(str, paths)))
    write_in_place(paths[0])
    agent.node.call(syncing.remove, list(checked), [], late_writes.Watch(checked, [], "copies"))
    assert [path.exists() for path in paths] == [True, False]


def test_files_are_flushed_before_they_appear_and_the_record_after(project):
    module = project.agent.folder / "agent" / installation.version() / "sync_record.py"
    module.write_text(module.read_text() + TRACING)
    trace = project.agent.folder / "trace"
    project.agent.new_client().connect()  # so that the agent's own start is over

    def traced_sync():
        trace.write_text("")
        project.sync()
        return [line for line in trace.read_text().splitlines() if not line.startswith("replace synced")]

    project.write(**{f"f{number}": "1" for number in range(300)})
    many = [line for line in traced_sync() if not line.startswith("replace boot")]
    assert many[:3] == ["fsync synced.pending", "fsync node", "_flush_file_system work"]
    assert sorted(many[3:303]) == sorted(f"replace f{number}" for number in range(300))
    assert [line[:17] for line in many[303:]] == ["fsync work", "fsync synced.json"]
    project.write(f1="2")
    assert traced_sync() == [*many[:2], "fsync f1.part", "replace f1", "fsync work", "fsync synced.json"]


@under_one_python
def test_a_change_in_a_large_file_sends_the_blocks_around_it(project):
    content = LARGE[: 9 * MB + 5]
    project.write(large=content)
    project.sync()
    for at, removed, added in ((3 * MB, 9, b"overwrite"), (99 * MB, 0, b"end"), (MB + 7, 0, b"in"), (MB, 999, b"")):
        content, project.sent = content[:at] + added + content[at + removed :], 0
        project.write(large=content)
        project.sync()
        assert (project.differing(), project.sent < 2 * MB) == ([], True)


@under_one_python
def test_blocks_that_change_while_they_are_reused_spoil_nothing(project):
    project.write(large=LARGE[: 5 * MB], small="1")
    project.sync()
    project.write(large=LARGE[: 5 * MB] + b"more", small="2")
    project.sent = 0

    def spoil_once_matched():
        if project.sent:  # the hashes have gone
            with (project.there / "large").open("r+b") as old:
                old.write(b"spoiled")

    project.on_read = spoil_once_matched
    project.sync()
    assert (project.differing(), project.sent > 5 * MB) == ([], True)


@pytest.mark.parametrize("victim", ["agent", "client"])
@under_one_python
def test_a_cut_sync_goes_on_where_it_stopped(project, victim):
    small = {f"a{number}": LARGE[number:][:MB] for number in range(6)}
    project.write(large=LARGE, **small)

    def cut():
        if project.sent < 18 * MB:
            return
        if victim == "client":
            raise failure("Interrupted")
        project.on_read = lambda: None
        for resident in project.agent.residents():
            resident.kill()

    project.on_read = cut
    if victim == "client":
        with pytest.raises(MusterError, match="Interrupted"):
            project.sync()
        assert not (project.there / "large").exists()
        project.on_read = lambda: None
    review = project.sync()
    assert (project.differing(), review.copied, project.sent < 28 * MB) == ([], set(), True)


@under_one_python
def test_what_a_cut_sync_staged_goes_once_it_is_not_wanted(project):
    project.write(**{"deep/large": LARGE, "deep/small": "1"})

    def cut():
        if project.sent > 7 * MB:
            raise failure("Interrupted")

    project.on_read = cut
    with pytest.raises(MusterError, match="Interrupted"):
        project.sync()
    assert len(list(project.there.glob("deep/.*.part"))) == 2
    project.on_read = lambda: None
    for name in ("large", "small"):
        (project.here / "deep" / name).unlink()
    project.sync()
    assert project.differing() == []


@under_one_python
def test_a_large_file_that_changes_while_it_is_sent_is_refused_unless_only_touched(project):
    project.write(large=LARGE[: 5 * MB])
    project.on_read = (project.here / "large").touch
    project.sync()
    project.write(large=LARGE[MB : 6 * MB])
    project.on_read = lambda: os.truncate(project.here / "large", MB)
    with pytest.raises(MusterError, match="The plan is stale"):
        project.sync()
    assert (project.there / "large").read_bytes() == LARGE[: 5 * MB]
