"""Damaged specs, settings, env files, saved plans and states, through the commands that use them.

Each gives a result or a diagnostic. Every command here is offline, and the states are of clouds that `status` does
not ask.
"""

import collections
import json
import random
import shutil
import traceback
from functools import partial
from pathlib import Path

import pytest
import yaml

import muster
from muster.engine.cli import options, output
from muster.engine.cli.commands import muster as command
from muster.engine.state import documents
from muster.stacks import registry
from tests.support.faults.damage import (
    RELEASED,
    SEEDS,
    SPECS,
    damaged,
    splintered,
)
from tests.support.faults.trial_size import sized
from tests.support.model import state_after


class Trials:
    def __init__(self, capsys):
        self.counts, self.crashes, self._output = collections.Counter(), {}, capsys

    def run(self, *words):
        """True if the command succeeded."""
        options.chosen.clear()
        try:
            outcome = "refused" if command.main(words, standalone_mode=False) else "passed"
        except muster.MusterError as problem:
            output.say(problem.diagnostics)
            outcome = "refused"
        except OSError:  # which the entry point words
            outcome = "refused"
        except Exception as crash:
            own = [
                frame for frame in traceback.extract_tb(crash.__traceback__) if "site-packages" not in frame.filename
            ]
            self.crashes.setdefault(f"{own[-1].filename}:{own[-1].lineno}", f"{words}: {crash!r}"[:250])
            outcome = "crashed"
        self.counts[outcome] += 1
        self._output.readouterr()
        return outcome == "passed"


@pytest.fixture
def trials(here, capsys):
    (here / "project/data").mkdir(parents=True)
    (here / "project/data/a.py").write_text("a")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(here / "project")
        patch.setenv("HOME", str(here / "project"))
        yield (trials := Trials(capsys))
    options.chosen.clear()
    print(dict(trials.counts))
    if trials.crashes:
        pytest.fail("\n".join(f"{place} {what}" for place, what in trials.crashes.items()))
    assert trials.counts["passed"] and trials.counts["refused"]


def test_a_damaged_spec_is_no_crash(trials):
    rng, seeds = random.Random(1), [yaml.safe_load(path.read_text()) for path in SPECS]
    for _, content, is_reshaped in damaged(seeds, partial(yaml.dump, Dumper=yaml.CSafeDumper), sized(150, 2000), rng):
        Path("train.yaml").write_bytes(content)
        if trials.run("validate", "train.yaml") and is_reshaped:  # a splintered path could lead anywhere
            trials.run("plan", "train.yaml", "--format", rng.choice(["text", "markdown"]), "--out", "../plan.json")


def test_damaged_settings_and_env_files_are_no_crash(trials):
    rng = random.Random(2)
    samples = {
        "muster.toml": b'state = "s"\ncloud = "aws"\nmax_hourly_cost = 20\nssh_keys = []\n'
        b'[network]\nvpc = "v"\ncreate = false\nssh_from = ["203.0.113.0/24"]\n',
        ".env": b"# note\nexport A=1\nB=\"two\nlines ${A}\"\nC='${B:-x}' # why\nTOKEN=t\n",
    }
    Path("train.yaml").write_text("secrets: [TOKEN]")
    for _ in range(sized(100, 3000)):
        victim = rng.choice(list(samples))
        for name, content in samples.items():
            Path(name).write_bytes(splintered(content, rng) if name == victim else content)
        trials.run("validate", "train.yaml", "--env-file", ".env")


def lay_out_state(content):
    Path(".muster/clusters/train/history").mkdir(parents=True, exist_ok=True)
    for item in ("state.json", "history/00000001.json"):
        Path(".muster/clusters/train", item).write_bytes(content)
    Path(".muster/muster-store").touch()


def applied_specs():
    """Each spec with the state that it leaves."""
    yield RELEASED / "train.yaml", json.loads((RELEASED / "state.json").read_bytes())
    for path in sorted(SEEDS.glob("*.yaml")):
        cloud = registry.open_catalog(path.stem.partition("-")[2])
        yield path, json.loads(documents.encode(state_after(yaml.safe_load(path.read_text()), {"a": 1}, cloud=cloud)))


def test_a_damaged_saved_plan_is_no_crash(trials):
    rng, seeds = random.Random(3), [json.loads((RELEASED / "plan.json").read_bytes())]
    for spec, state in applied_specs():
        shutil.copy(spec, "train.yaml")
        lay_out_state(json.dumps(state).encode())
        assert trials.run("plan", "train.yaml", "--out", "plan.json")
        seeds.append(json.loads(Path("plan.json").read_bytes()))
    for _, content, _ in damaged(seeds, json.dumps, sized(300, 4000), rng):
        Path("plan.json").write_bytes(content)
        if trials.run("show", "plan.json"):
            trials.run("show", "plan.json", "--format", "markdown")


def test_a_damaged_state_is_no_crash(trials):
    rng, (specs, seeds) = random.Random(4), zip(*applied_specs(), strict=True)
    for number, content, _ in damaged(seeds, json.dumps, sized(150, 2000), rng):
        shutil.copy(specs[number], "train.yaml")
        lay_out_state(content)
        trials.run("state", "history", "train")
        if trials.run("status"):
            trials.run("plan", "train.yaml", "--format", rng.choice(["text", "markdown"]))
            trials.run("plan", "train", "--destroy")


def test_a_state_with_an_impossible_manifest_is_refused(trials):
    shutil.copy(RELEASED / "train.yaml", "train.yaml")
    whole = json.loads((RELEASED / "state.json").read_bytes())
    lay_out_state(json.dumps(whole).encode())
    assert trials.run("status")
    lay_out_state(json.dumps(whole | {"files": "\0"}).encode())
    assert not trials.run("plan", "train.yaml")
