"""The scripts that each host runs by itself, and that apply waits for: initialize, setup and start."""

from __future__ import annotations

import uuid
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from muster.engine.changes import Action, ScriptChange, StepChange
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState, Host, HostScript, Member, SetupRecord, StepInputs
from muster.engine.steps.planning import Planning, script_of, shown
from muster.engine.steps.step import Finding, Step, on_rank
from muster.schemas.diagnostics import failure
from muster.schemas.spec import ClusterSpec

if TYPE_CHECKING:
    from muster.engine.nodes.node import Node
    from muster.engine.steps.applying import Applying, HostApply


_TRIES = 3


class _ScriptStep(Step):
    name: HostScript
    action: Action = "setup"
    rerun_by: tuple[str, ...] = ()

    def record_of(self, host: Host) -> SetupRecord | None:
        record: SetupRecord | None = getattr(host, self.name)
        return record

    def with_record(self, host: Host, record: SetupRecord | None) -> Host:
        return replace(host, **{self.name: record})

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        stored = planning.state.setups if planning.state else {}
        head_starts = False
        for address, members in planning.by_role(self.name).items():
            group = members[0].machine.group
            inputs, script = planning.inputs(group, self.name), script_of(planning.spec, group, self.name)
            if not (inputs and script):
                continue
            wanted, before = fingerprint(inputs), None
            reasons: dict[int, str] = {}
            explained: dict[str, str] = {}
            for member in members:
                if not (record := self.record_of(member.host)):
                    reasons[member.rank] = "it has not run there" + (" since boot" if self.repeats_after_boot else "")
                elif record.inputs != wanted and record.inputs not in stored:
                    reasons[member.rank] = "what ran there is not on record"
                elif record.inputs != wanted:
                    before = stored[record.inputs]
                    if record.inputs not in explained:
                        explained[record.inputs] = planning.explain(before, inputs, script)
                    reasons[member.rank] = explained[record.inputs]
                elif record.status != "succeeded":
                    fate = "failed" if record.status == "failed" else "was not seen to end"
                    reasons[member.rank] = f"its last try {fate}"
                elif any(step in planning.rerun for step in self.rerun_by):
                    reasons[member.rank] = "asked for with --rerun"
                elif head_starts:
                    reasons[member.rank] = "the head starts again"
            head_starts |= self.name == "start" and 0 in reasons
            if reasons:
                reason, sides = "; ".join(dict.fromkeys(reasons.values())), (shown(before), shown(inputs))
                yield ScriptChange(address, self.name, self.action, reason, *sides, tuple(reasons), inputs=inputs)

    def needs_secrets(self, spec: ClusterSpec) -> bool:
        return True

    def with_intent(self, state: ClusterState, applying: Applying) -> ClusterState:
        own = (c for c in applying.changes if isinstance(c, ScriptChange) and c.type == self.name)
        keyed = {change.address: (fingerprint(change.inputs), change.inputs) for change in own}
        hosts, new_id = {}, f"{self.name}-{uuid.uuid4().hex[:12]}"
        for member in state.members:
            changes, record = applying.changes_on(member), self.record_of(member.host)
            if change := changes.get(self.name):
                key = keyed[change.address][0]
                # One that was never seen to end keeps its id, and so is followed again and not repeated.
                is_undone = self.name != "initialize" and "container" in changes
                if is_undone or not (record and (record.inputs, record.status) == (key, "started")):
                    hosts[member.id] = self.with_record(member.host, SetupRecord(new_id, key, "started"))
            elif record and not script_of(state.spec, member.machine.group, self.name):
                hosts[member.id] = self.with_record(member.host, None)
        return replace(state.with_hosts(hosts), setups=state.setups | dict(keyed.values()))

    def apply(self, change: StepChange, host: HostApply) -> None:
        """Runs the script to its end. One that a reboot cuts short starts again."""
        from muster.engine.events import Output
        from muster.engine.nodes import node_scripts

        node, applying, record = host.node, host.applying, self.record_of(host.record)
        assert record and isinstance(change, ScriptChange)
        script = change.inputs.script
        if items := change.inputs.items:
            script = node_scripts.item_script([(item, self.runs_outside_container(item, node)) for item in items])

        def on_line(text: str, transient: bool) -> None:
            applying.report(Output(host.spec.name, node.rank, text, transient))

        with host.progress(self.name):
            exports = applying.exports_for("setup") + self.begin(host, record, change.inputs)
            for _ in range(_TRIES):
                node_scripts.launch(node, record.id, script, exports, applying.masks.values())
                status = node_scripts.follow(node, record.id, on_line)
                if status.kind not in ("lost", "cancelled"):
                    break
                host.say(self.name, f"again, since it was {status}")
                node.call("forget_step", record.id)
            host.record = self.with_record(host.record, replace(record, status="succeeded" if status.ok else "failed"))
            self.end(host, has_succeeded=status.ok)
            if not status.ok:
                tail = node_scripts.inspect(node, record.id)[1]
                detail = f"Rank {node.rank}: {self.name} {status}." + (f" Its last lines:\n{tail}" if tail else "")
                flag = "" if self.name == "start" else " --setup"
                fix = f"See all of it: muster logs {host.spec.name}{flag} --rank {node.rank}"
                raise failure(f"{self.name.capitalize()} failed", detail, fix)

    def runs_outside_container(self, item: str, node: Node) -> bool:
        return False

    def begin(self, host: HostApply, record: SetupRecord, inputs: StepInputs) -> str:
        """Runs before the script, and returns further exports for it."""
        return ""

    def end(self, host: HostApply, *, has_succeeded: bool) -> None:
        """Runs after the script."""

    def is_unfinished(self, state: ClusterState, member: Member) -> bool:
        record = self.record_of(member.host)
        return bool(record and record.status != "succeeded" and script_of(state.spec, member.machine.group, self.name))


class Initialize(_ScriptStep):
    name = "initialize"

    def runs_outside_container(self, item: str, node: Node) -> bool:
        return True

    def end(self, host: HostApply, *, has_succeeded: bool) -> None:
        if has_succeeded:
            host.node.close()  # so that a group which the user has just joined takes effect


class Setup(_ScriptStep):
    name = "setup"
    rerun_by = ("setup",)

    def runs_outside_container(self, item: str, node: Node) -> bool:
        return node.rank == 0 and item.startswith(("docker ", "podman "))


class Start(_ScriptStep):
    """A service's start commands, which return and leave daemons."""

    name = "start"
    action = "run"
    rerun_by = ("setup", "run")
    repeats_after_boot = True

    def begin(self, host: HostApply, record: SetupRecord, inputs: StepInputs) -> str:
        from muster.engine.nodes.environment import exports, without_secrets

        host.node.call("end_last_start", record.id)
        instance = {"RAY_CLOUD_INSTANCE_ID": host.node.member.machine.id or ""}
        return exports(instance | without_secrets(inputs.envs, inputs.secrets))

    def end(self, host: HostApply, *, has_succeeded: bool) -> None:
        host.record = replace(host.record, serving=has_succeeded)

    def check(self, node: Node, state: ClusterState) -> Finding | None:
        record = node.member.host.start
        if not (record and record.status == "succeeded" and node.call("if_before_this_boot", record.id)):
            return None
        rebooted = replace(node.member.host, start=None, serving=False)
        expected = "the daemons that its start commands left"
        return Finding("job_died", expected, f"it has rebooted{on_rank(node)}", host=rebooted)
