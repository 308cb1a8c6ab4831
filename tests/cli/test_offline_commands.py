"""validate, plan and show, from the installed command. Nothing here starts a node."""

import pkgutil
import re
import shutil
from importlib import import_module

import click
import pytest

import muster
from muster.engine import cli
from muster.engine.state import documents
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from tests.cli import output_schemas
from tests.support.mirror import CHECKOUT
from tests.support.model import state_after


def test_plan_is_offline_light_and_writes_nothing_in_the_project(lab):
    lab.spec(num_nodes=4, workdir=".", run="touch ran")
    lab.env["XDG_CACHE_HOME"] = str(lab.root / "cache")
    lab.run("validate", "train.yaml")  # only a spec that has not passed before needs jsonschema
    imports = lab.run("plan", "train.yaml", env={"PYTHONPROFILEIMPORTTIME": "1"}).err
    loaded = set(re.findall(r"\| +(\w+)", imports))
    assert "yaml" in loaded
    assert not loaded & {"pulumi", "fabric", "paramiko", "rich", "grpc", "rattler", "boto3", "jsonschema", "dulwich"}
    assert [path.name for path in lab.project.iterdir()] == ["train.yaml"]


def test_help_lists_every_command_and_a_near_name_is_suggested(lab):
    listed = re.findall(r"(?m)^  ([a-z][a-z-]+)  ", lab.run("--help").out)
    modules = [import_module(f"{cli.__name__}.{found.name}") for found in pkgutil.iter_modules(cli.__path__)]
    commands = {found for module in modules for found in vars(module).values() if isinstance(found, click.Command)}
    groups = [found for found in commands if isinstance(found, click.Group) and found.name != "muster"]
    commands -= {inner for group in groups for inner in group.commands.values()}
    assert listed == sorted(found.name for found in commands if found.name != "muster")
    assert "'plan'" in lab.run("plna", code=1).err


def test_the_json_plan_is_shaped_like_terraforms(lab):
    lab.spec(num_nodes=2, run="x", resources={"cloud": "aws", "accelerators": "T4:1"})
    report = lab.json("plan", "train.yaml", "--cloud", "local")
    (cluster,) = report["clusters"]
    assert (cluster["cloud"], cluster["num_nodes"], cluster["hourly_cost"]) == ("local", 2, {"before": 0, "after": 0})
    assert [
        (c["address"], c["type"], c["change"]["actions"], c["change"]["before"]) for c in report["resource_changes"]
    ] == [
        ("train.node[0]", "node", ["create"], None),
        ("train.node[1]", "node", ["create"], None),
        ("train.run", "run", ["create"], None),
    ]


def test_equal_inputs_save_equal_bytes_and_show_reads_them_back(lab):
    lab.spec(workdir=".", run="x", envs={"B": 1, "A": 2})
    lab.write("a.py", "1")
    clone = shutil.copytree(lab.project, lab.root / "elsewhere")
    shown = lab.run("plan", "train.yaml", "--out", "p", "--detailed-exitcode", code=2).out
    lab.run("-C", clone, "plan", "train.yaml", "--out", "p")
    assert (clone / "p").read_bytes() == (lab.project / "p").read_bytes()
    assert lab.run("show", "p").out == shown
    assert lab.json("show", "p") == lab.json("plan", "train.yaml")


def test_validate_judges_the_spec_alone_and_plan_the_rest(lab):
    lab.write("train.yaml", "resources: {cloud: local, gpus: 't4:2'}\nworkdir: missing\nenvs: {A: null}\n")
    (cluster,) = lab.json("validate", "train.yaml")["clusters"]
    assert (cluster["name"], cluster["cloud"], cluster["accelerators"]) == ("train", "local", {"T4": 2})
    errors = [d for d in lab.json("plan", "train.yaml", code=1)["diagnostics"] if d["severity"] == "error"]
    assert [(d["line"], d["summary"]) for d in errors] == [(2, "Cannot read a file to sync"), (3, "Env has no value")]


def test_an_invalid_spec_exits_1_in_both_formats(lab):
    lab.write("train.yaml", "run: x\nnum_node: 2\n")
    assert "train.yaml:2:1: error: Unknown key" in lab.run("validate", "train.yaml", code=1).err
    assert lab.json("validate", "train.yaml", code=1)["valid"] is False


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plan", "Missing argument"),
        ("plan train.yaml --nope", "No such option"),
        ("plan nope.yaml", "Cannot read the spec"),
        ("plan train.yaml --cloud azure", "Cloud not available"),
        ("plan train.yaml --rerun rn", 'Did you mean "run"'),
        ("plan train.yaml --replace node[7]", "Nothing to replace"),
        ("plan train.yaml --out train.yaml", "That is the spec"),
        ("plan train.yaml --out no/such/folder", "No such file"),
        ("plan train.yaml -c ../x", "Invalid name"),
        ("show train.yaml", "Cannot read the plan"),
        ("apply train.yaml", "Approval needed"),
        ("apply train.yaml -y --state .", "Not a state folder"),
        ("destroy tarin -y", "No such cluster"),
        ("destroy train.yaml -y", "has no cluster from train.yaml"),
        ("logs train", "No such cluster"),
        ("force-unlock abc", "No such lock"),
    ],
)
def test_wrong_usage_exits_1_with_its_cause(lab, words, message):
    lab.spec(run="x")
    assert message in lab.run(*words.split(), code=1).err
    assert not lab.node_folders()


@pytest.mark.unit
@pytest.mark.parametrize(
    ("command", "message"),
    [
        (lambda: muster.destroy(""), "Empty argument"),
        (lambda: muster.stop("train", ""), "Empty argument"),
        (lambda: muster.apply_paths(""), "Empty argument"),
        (lambda: muster.plan_paths("", destroy=True), "Empty argument"),
        (lambda: muster.destroy("train.yaml", name=""), "No such cluster"),
        (lambda: muster.plan_paths("train.yaml", destroy=True, name=""), "No such cluster"),
        (lambda: muster.apply_paths("train.yaml", name=""), "Invalid name"),
    ],
)
def test_an_unset_variable_stands_for_no_cluster(here, command, message):
    (here / "train.yaml").write_text("resources: {cloud: local}\nrun: x\n")
    with Transaction(Store(None), "train", "apply") as transaction:
        transaction.save(state_after({"run": "x"}, {}))
    with pytest.raises(muster.MusterError, match=message):
        command()
    assert Store(None).read("train")


@pytest.mark.parametrize("typed", ["DB_PASSWORD:madeUpMarker", "hf_" + "madeUpMarker" * 3])
def test_a_mistyped_env_is_not_repeated(lab, typed):
    lab.spec(run="true")
    said = lab.run("plan", "train.yaml", "--env", typed, code=1).all
    assert "neither NAME nor NAME=VALUE" in said and "madeUpMarker" not in said


def test_a_local_state_that_has_lost_an_attribute_is_refused_with_a_way_back(lab):
    lab.spec(run="x")
    state = documents.encode(state_after({"run": "x"}, {})).decode()
    lab.write(".muster/clusters/train/state.json", state.replace('"confined": true,', ""))
    assert "muster state restore" in lab.run("plan", "train.yaml", code=1).err


def test_text_from_a_spec_cannot_steer_the_terminal_or_forge_a_line(lab):
    lab.spec(run="a\x1b[2J\rPlan: nothing\n::error::x", envs={"A": "1\nNo changes."})
    out = lab.run("plan", "train.yaml").out
    assert "\\x1b[2J" in out
    assert [line for line in out.splitlines() if line[:1].strip()] == [
        "train: 1 node on local",
        "Plan: 1 to create; then run.",
    ]


@pytest.mark.unit
def test_the_published_output_schemas_are_current():
    assert {path.name: path.read_text() for path in (CHECKOUT / "schemas/output").iterdir()} == output_schemas.schemas()


def test_the_readme_shows_the_real_plan(lab):
    plan = lab.run("plan", "hello.yaml", "-C", CHECKOUT / "examples/hello", "--state", lab.root / "none").out
    assert plan in (CHECKOUT / "README.md").read_text()
