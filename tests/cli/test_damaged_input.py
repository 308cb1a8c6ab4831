"""Damaged specs, settings, env files, saved plans and states, through the commands that use them.

Each gives a result or a diagnostic. Every command here is offline, and the states are of clouds that `status` does
not ask.
"""

import collections
import copy
import json
import random
import shutil
import traceback
from functools import partial
from pathlib import Path

import pytest
import yaml

import muster
from muster.engine.cli import common
from muster.engine.cli.commands import muster as command
from muster.engine.state import documents
from muster.stacks import registry
from tests.support.faults.trial_size import sized
from tests.support.mirror import CHECKOUT
from tests.support.model import state_after

RELEASED = CHECKOUT / "tests/state/format-1"
SEEDS = Path(__file__).parents[1] / "support/faults/seeds"
SPECS = [RELEASED / "train.yaml", *sorted(SEEDS.glob("*.yaml")), CHECKOUT / "examples/own-hosts/own-hosts.yaml"]
ODD = {
    str: ["", " ", "x", "X" * 300, "é😀", "a\nb", "\0", "~nobody-here", "$A", "%s{0}",
          "-1", "1.5", "0", "a:b:c", "a/b", "80\n", "²", "[", "s3://", "*"],
    int: [0, -1, 1, 7, 2**31, 10**30],
    float: [0.0, -1.5, 80.0, 1e-9, 1e308],
    bool: [True, False],
    list: [[], [[]], [None], ["x"], [1, 2]],
    dict: [{}, {"x": None}, {"x": "y"}, {"x": {}}],
    type(None): [None],
}  # fmt: skip
SPLINTERS = [b"\t", b"\r", b"\n", b"\0", b"\xff", b"\xef\xbb\xbf", b"&a ", b"*a", b"<<: ", b"---\n", b"\\ud800", b"${"]
SPLINTERS += [bytes([mark]) for mark in b"[]{}:,'\"#|>!%?-=.0 "]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def reshaped(tree, rng):
    """Mostly with values of the right type, which get past the reader and into what uses them."""
    tree = copy.deepcopy(tree)
    for _ in range(rng.choice((1, 1, 2, 3))):
        parent, key = rng.choice(list(slots(tree)))
        kind, roll = type(parent[key]), rng.random()
        if roll < 0.15:
            del parent[key]
        elif roll < 0.2 and isinstance(parent, list):
            parent.append(copy.deepcopy(parent[key]))
        elif roll < 0.25 and isinstance(parent, dict):
            parent[rng.choice(ODD[str])] = parent.pop(key)
        else:
            parent[key] = copy.deepcopy(rng.choice(ODD[kind if roll < 0.75 else rng.choice(list(ODD))]))
    return tree


def splintered(content, rng):
    for _ in range(rng.choice((1, 1, 2, 4))):
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.choice([b"", *SPLINTERS]) + content[at + rng.choice((0, 0, 1, 5, 5, 10**6)) :]
    return content


def swept(tree):
    """The tree with each value in turn missing, and then of the same type but odd. It is changed in place."""
    for parent, key in list(slots(tree)):
        whole = parent.copy()
        for odd in (..., *ODD[type(parent[key])]):
            if odd is ...:
                del parent[key]
            else:
                parent[key] = odd
            yield tree
            parent.clear()
            parent.update(whole) if isinstance(parent, dict) else parent.extend(whole)


def damaged(seeds, dump, count, rng):
    """Yields a seed's number, its damaged bytes, and whether only values were changed."""
    for number, seed in enumerate(sized((), seeds)):
        yield from ((number, dump(tree).encode(), True) for tree in swept(seed))
    for number in rng.choices(range(len(seeds)), k=count):
        if rng.random() < 0.85:
            yield number, dump(reshaped(seeds[number], rng)).encode(), True
        else:
            yield number, splintered(dump(seeds[number]).encode(), rng), False


class Trials:
    def __init__(self, capsys):
        self.counts, self.crashes, self._output = collections.Counter(), {}, capsys

    def run(self, *words):
        """True if the command succeeded."""
        common.chosen.clear()
        try:
            outcome = "refused" if command.main(words, standalone_mode=False) else "passed"
        except muster.MusterError as problem:
            common.say(problem.diagnostics)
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
    common.chosen.clear()
    print(dict(trials.counts))
    if trials.crashes:
        pytest.fail("\n".join(f"{place} {what}" for place, what in trials.crashes.items()))
    assert trials.counts["passed"] and trials.counts["refused"]


def test_specs(trials):
    rng, seeds = random.Random(1), [yaml.safe_load(path.read_text()) for path in SPECS]
    for _, content, is_reshaped in damaged(seeds, partial(yaml.dump, Dumper=yaml.CSafeDumper), sized(150, 2000), rng):
        Path("train.yaml").write_bytes(content)
        if trials.run("validate", "train.yaml") and is_reshaped:  # a splintered path could lead anywhere
            trials.run("plan", "train.yaml", "--format", rng.choice(["text", "markdown"]), "--out", "../plan.json")


def test_settings_and_env_files(trials):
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


def test_saved_plans(trials):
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


def test_states(trials):
    rng, (specs, seeds) = random.Random(4), zip(*applied_specs(), strict=True)
    for number, content, _ in damaged(seeds, json.dumps, sized(150, 2000), rng):
        shutil.copy(specs[number], "train.yaml")
        lay_out_state(content)
        trials.run("state", "history", "train")
        if trials.run("status"):
            trials.run("plan", "train.yaml", "--format", rng.choice(["text", "markdown"]))
            trials.run("plan", "train", "--destroy")
