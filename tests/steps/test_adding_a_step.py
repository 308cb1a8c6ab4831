"""A new step is one class and one entry in STEPS. Planning, saved plans, apply, drift and repair then know it."""

import sys

WITH_MOTD = """
import sys
from msgspec.structs import replace
from muster.engine.agent import commands
from muster.engine.changes import StepChange
from muster.engine.cli.main import main
from muster.engine.nodes.sources import Source
from muster.engine.steps import STEPS
from muster.engine.steps.step import Finding, Step

class Motd(Step):
    name = "motd"

    def plan(self, planning):
        wanted = planning.spec.envs["MOTD"]
        members = planning.members
        pending = [m for m in members if m.host.steps.get("motd") != wanted or planning.drift.paths_on(m, "motd_gone")]
        if pending:
            ranks = tuple(member.rank for member in pending)
            yield StepChange(planning.address("motd"), "motd", "update", "it differs", None, {"text": wanted}, ranks)

    def apply(self, change, host):
        with host.progress("motd"):
            text = host.node.offer(Source.of_bytes(change.after["text"].encode()))
            host.node.call(commands.pipe, "cat > ~/motd", text)
            host.record = replace(host.record, steps=host.record.steps | {"motd": change.after["text"]})

    def check(self, host):
        if not host.node.call(commands.attempt, "test -s ~/motd", 60).passed:
            return Finding("motd_gone", "a greeting", "none", paths=("~/motd",))

STEPS.insert(2, Motd())
del sys.argv[0]
main()
"""


def test_a_step_that_only_the_list_knows_is_planned_applied_checked_and_repaired(lab):
    with_motd = {"wrapper": (sys.executable, "-c", WITH_MOTD)}
    lab.spec(envs={"MOTD": "hello"}, run="cat ~/motd")
    assert "train.motd" in lab.run("plan", "train.yaml", "--out", "saved", **with_motd).out
    assert "There is no step called motd" in lab.run("apply", "saved", code=1).err
    assert lab.run("apply", "saved", **with_motd).by_rank() == {0: ["hello"]}
    lab.run("plan", "train.yaml", "--detailed-exitcode", **with_motd)

    motd = lab.home(0) / "motd"
    motd.unlink()
    assert "a greeting" in lab.run("drift", code=2, **with_motd).out
    assert not lab.apply("--refresh", **with_motd).by_rank()
    assert motd.read_text() == "hello"
