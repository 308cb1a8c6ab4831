"""Runs a script that one host runs by itself, and that apply waits for: initialize, setup or start."""

from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from muster.engine.events import Output, Progress, Report
from muster.engine.nodes import node_scripts
from muster.engine.nodes.environment import exports, without_secrets
from muster.engine.nodes.node import Node
from muster.engine.state.model import HostScript, SetupRecord, StepInputs
from muster.schemas.diagnostics import MusterError, failure

_TRIES = 3


@dataclass
class HostScripts:
    cluster: str
    environment: str
    secrets: Mapping[str, str]
    report: Report

    def run(
        self, node: Node, kind: HostScript, record: SetupRecord, inputs: StepInputs
    ) -> tuple[SetupRecord, MusterError | None]:
        """One that a reboot cuts short starts again."""

        def on_line(text: str, transient: bool) -> None:
            self.report(Output(self.cluster, node.rank, text, transient))

        def is_outside(item: str) -> bool:
            manages_containers = kind == "setup" and node.rank == 0 and item.startswith(("docker ", "podman "))
            return kind == "initialize" or manages_containers

        script = (
            node_scripts.item_script([(item, is_outside(item)) for item in inputs.items])
            if inputs.items
            else inputs.script
        )
        environment = self.environment
        if kind == "start":
            envs = without_secrets(inputs.envs, inputs.secrets)
            environment += exports({"RAY_CLOUD_INSTANCE_ID": node.member.machine.id or ""} | envs)
            node.call("end_last_start", record.id)
        for _ in range(_TRIES):
            node_scripts.launch(node, record.id, script, environment, self.secrets.values())
            status = node_scripts.follow(node, record.id, on_line)
            if status.kind not in ("lost", "cancelled"):
                break
            self.report(Progress(self.cluster, node.rank, kind, "started", f"again, since it was {status}"))
            node.call("forget_step", record.id)
        if status.ok:
            return replace(record, status="succeeded"), None
        tail = node_scripts.inspect(node, record.id)[1]
        detail = f"Rank {node.rank}: {kind} {status}." + f" Its last lines:\n{tail}" * bool(tail)
        fix = f"See all of it: muster logs {self.cluster}{' --setup' * (kind != 'start')} --rank {node.rank}"
        return replace(record, status="failed"), failure(f"{kind.capitalize()} failed", detail, fix)
