"""What a release has stored must open, whole, in every later one. Never rewrite the files in format-*/."""

import json
from pathlib import Path

import pytest

import muster
from muster.engine.plan import saved
from muster.engine.plan.planner import Request, make_plan
from muster.engine.state import documents
from muster.engine.state.store import Store
from muster.stacks import registry

pytestmark = pytest.mark.unit
FOLDERS = sorted(Path(__file__).parent.glob("format-*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_state_opens_whole_and_a_newer_muster_makes_no_diff(folder):
    content = (folder / "state.json").read_bytes()
    state = Store(None).decode("train", content)
    assert json.loads(documents.encode(state)) == json.loads(content) | {"format_version": 3}
    spec = muster.load(folder / "train.yaml")[0].spec.in_store("s3")
    request = Request(spec, state.origin, state.manifests[state.files])
    assert make_plan(request, state, registry.open_catalog("aws"))[0].changes == ()


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_saved_plan_opens_whole_and_still_fits_its_state(folder, here):
    plan = saved.read_plan(folder / "plan.json")
    saved.write_plan(plan, here / "again.json")
    assert saved.read_plan(here / "again.json").clusters == plan.clusters
    (released,), (again,) = (
        json.loads(path.read_bytes())["clusters"] for path in (folder / "plan.json", here / "again.json")
    )
    for change in again["changes"]:  # format 2 has moved the scripts' inputs into their changes
        del change["kind"]
        if "inputs" in change:
            assert change.pop("inputs") == released[change["type"]]
    assert again == {name: value for name, value in released.items() if name not in ("setup", "run")}
    assert plan.clusters[0].basis == Store(None).decode("train", (folder / "state.json").read_bytes()).basis()
