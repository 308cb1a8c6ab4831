"""Makes, replaces or removes the container that a host's scripts run in."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from muster.engine.changes import Action, Risk, StepChange
from muster.engine.state.model import ClusterState, Host
from muster.engine.state.step_fingerprints import (
    container_fingerprint,
    container_targets,
)
from muster.engine.steps.planning import Planning, ranks_of
from muster.engine.steps.step import Finding, Step, on_rank
from muster.schemas.spec import ClusterSpec

if TYPE_CHECKING:
    from muster.engine.nodes.node import Node
    from muster.engine.steps.applying import Applying, HostApply


NOT_MADE = "not made"  # a host's container, from the first try to make one until that succeeds


class Container(Step):
    name = "container"

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        for address, members in planning.by_role(self.name).items():
            group = members[0].machine.group
            wanted = container_fingerprint(planning.spec, group)
            if not (pending := [member for member in members if member.host.container != wanted]):
                continue
            was_there = any(member.host.container for member in pending)
            before = _fields(planning.state.spec, group) if planning.state and was_there else None
            after = _fields(planning.spec, group)
            action: Action = "delete" if not after else "replace" if was_there else "create"
            reason = "scripts run inside it" if after else "the spec has none"
            risks: tuple[Risk, ...] = ()
            if any(_has_had_one(member.host) for member in pending):
                reason, risks = "the machine stays; what was written outside the mounts is lost", ("loses_disk",)
            yield StepChange(address, self.name, action, reason, before, after, ranks_of(pending), risks)

    def needs_secrets(self, spec: ClusterSpec) -> bool:
        return True

    def with_intent(self, state: ClusterState, applying: Applying) -> ClusterState:
        """Marks the containers as unknown: the old one may go, and the spec may then go back."""
        hosts = {member.id: member.host for member in state.members if self.name in applying.changes_on(member)}
        return state.with_hosts(
            {
                at: replace(host, container="unfinished" if _has_had_one(host) else NOT_MADE)
                for at, host in hosts.items()
            }
        )

    def apply(self, change: StepChange, host: HostApply) -> None:
        from muster.engine.nodes import container

        self.prepare(host)
        with host.progress(self.name):
            container.set_container(host.node, host.spec, container_targets(host.spec), host.applying.masks)
            wanted = container_fingerprint(host.spec, host.node.member.machine.group)
            host.record = replace(host.record, container=wanted)

    def prepare(self, host: HostApply) -> None:
        from muster.engine.nodes import container

        if "sync" in host.changes or "mount" in host.changes:
            container.report_replaced_edits(host.node, host.applying.report)

    def check(self, node: Node, state: ClusterState) -> Finding | None:
        if not (node.member.host.container and node.call("if_container_gone")):
            return None
        emptied = replace(node.member.host, container=None, setup=None, start=None, serving=False)
        return Finding("container_gone", "its container", f"there is none{on_rank(node)}", host=emptied)


def _has_had_one(host: Host) -> bool:
    return host.container not in (None, NOT_MADE)


def _fields(spec: ClusterSpec, group: str) -> dict[str, Any] | None:
    if not (container := spec.group(group).container):
        return None
    return {"image": container.image, "run_options": list(container.run_options), "mounts": container_targets(spec)}
