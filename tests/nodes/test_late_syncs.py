"""A killed client's sync may reach the node in the middle of the next one."""

import io
import shlex
import tarfile

import pytest

pytestmark = pytest.mark.unit


def archive_of(path):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as tar:
        tar.addfile(tarfile.TarInfo(str(path).lstrip("/")))
    return stream.getvalue()


def test_of_two_syncs_from_one_record_only_the_first_to_begin_goes_on(call, tmp_path):
    (kept := tmp_path / "kept").touch()
    removing = f"old_files=({shlex.quote(str(kept))}) record=('{{}}')"
    for _ in range(2):  # as after a drop
        assert call("sync_prepare", "first", "", "record=('{}')") == (0, "")
    assert call("sync_prepare", "late", "", removing) == (1, "Another sync has overtaken this one.")
    assert call("sync_extract", "first", stdin=archive_of(tmp_path / "sent")) == (0, "")
    assert call("sync_commit", "first") == (0, "")
    assert (kept.exists(), (tmp_path / "sent").exists(), (tmp_path / "synced.id").read_text()) == (True, True, "first")


def test_a_client_that_has_seen_an_unfinished_sync_takes_over(call, tmp_path):
    assert call("sync_prepare", "cut", "", "record=('{}')") == (0, "")
    assert call("sync_prepare", "next", (tmp_path / "synced.id").read_text(), "record=('{}')") == (0, "")
    assert [call("sync_prepare", "cut", "", "record=('{}')")[0], call("sync_commit", "cut")[0]] == [1, 1]
    assert call("sync_commit", "next") == (0, "")
