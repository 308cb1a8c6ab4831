"""What a fetch does to the folder that it fills."""

import hashlib

import pytest

from muster.engine.files.fetched import Destination
from muster.engine.files.scanning import scan
from muster.schemas.diagnostics import MusterError
from tests.support.model import spec_from

pytestmark = pytest.mark.unit


def put(folder, path, text, cluster="train"):
    with Destination(folder, cluster) as destination:
        if not destination.has(path, text):
            destination.draft.write_text(text)
            destination.put_file(path, text, hashlib.sha256(text.encode()).hexdigest()[:32])


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if not path.name.startswith(".")}


def test_only_what_this_cluster_fetched_and_nobody_edited_is_replaced(tmp_path):
    for text in ("one", "two"):
        put(tmp_path, "a", text)
    put(tmp_path, "a", "another's", cluster="other")
    assert contents(tmp_path) == {"a": "two", "a.from-other": "another's"}
    (tmp_path / "a").write_text("TWO")
    for text in ("two", "three", "four"):
        put(tmp_path, "a", text)
    (tmp_path / "a.from-train").write_text("FOUR")
    put(tmp_path, "a", "five")
    assert contents(tmp_path) == {
        "a": "TWO",
        "a.from-other": "another's",
        "a.from-train": "FOUR",
        "a.from-train.2": "five",
    }


def test_a_damaged_record_costs_no_local_file(tmp_path):
    put(tmp_path, "a", "one")
    (tmp_path / ".muster-fetched").write_text("{")
    put(tmp_path, "a", "two")
    assert contents(tmp_path) == {"a": "one", "a.from-train": "two"}


def test_nothing_is_written_outside_the_folder_by_a_path_or_through_a_link(tmp_path):
    (tmp_path / "outside").mkdir()
    results = tmp_path / "results"
    with pytest.raises(MusterError, match="wrong path"):
        put(results, "../outside/a", "text")
    with Destination(results, "train") as destination:
        destination.put_link("latest", "../outside")
    put(results, "latest/a", "text")
    assert not contents(tmp_path / "outside") and contents(results / "latest") == {"a": "text"}


def test_results_are_synced_by_no_cluster_and_cannot_hold_the_workdir(here):
    (here / "train.py").touch()
    (here / "mine").mkdir()
    (here / "mine/old").touch()
    put(here / "anothers", "model", "text", cluster="other")
    (here / "anothers/source.py").touch()
    tree = scan(spec_from({"workdir": ".", "artifacts": {"out": "mine"}}), None)
    assert sorted(tree.manifest) == ["~/sky_workdir/anothers/source.py", "~/sky_workdir/train.py"]
    assert [(found.severity, found.summary) for found in tree.diagnostics] == [("warning", "Not synced")]
    (here / "mine/net.py").touch()
    tree = scan(spec_from({"workdir": ".", "artifacts": {"out": "mine"}}), None)
    assert [(found.severity, found.summary) for found in tree.diagnostics] == [("error", "Not synced")]
    assert "~/start/model" in scan(spec_from({"file_mounts": {"~/start": "anothers"}}), None).manifest
    tree = scan(spec_from({"workdir": ".", "artifacts": {"out": "."}}), None)
    assert [found.summary for found in tree.diagnostics] == ["Artifacts would be synced back"]
