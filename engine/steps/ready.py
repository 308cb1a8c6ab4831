"""Waits until a host passes the spec's readiness checks, once for each boot."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from muster.engine.changes import StepChange
from muster.engine.state.fingerprints import fingerprint
from muster.engine.state.model import ClusterState
from muster.engine.steps.planning import Planning, ranks_of
from muster.engine.steps.step import Finding, Step, on_rank
from muster.schemas.placeholders import PREFIX
from muster.schemas.spec import ClusterSpec

if TYPE_CHECKING:
    from muster.engine.nodes.node import Node
    from muster.engine.steps.applying import HostApply


class Ready(Step):
    name = "ready"
    is_work = needs_review = False

    def plan(self, planning: Planning) -> Iterator[StepChange]:
        spec, wanted = planning.spec, fingerprint(planning.spec.ready)
        pending = [member for member in planning.members if member.host.ready != wanted]
        if not (spec.ready and pending):
            return
        reason = "the checks changed" if any(member.host.ready for member in pending) else "not checked since boot"
        if spec.ready_from == "cloud":
            reason += "; the image needs this check, which `ready:` replaces"
        after = {"checks": msgspec.to_builtins(spec.ready)}
        yield StepChange(planning.address(self.name), self.name, "run", reason, None, after, ranks_of(pending))

    def needs_secrets(self, spec: ClusterSpec) -> bool:
        return any(PREFIX in check.target for check in spec.ready)

    def apply(self, change: StepChange, host: HostApply) -> None:
        from muster.engine.nodes import readiness

        with host.progress(self.name):
            for check in host.spec.ready:
                readiness.wait_until_ready(host.node, check, host.applying.fleet.pause)
            host.record = replace(host.record, ready=fingerprint(host.spec.ready))
        host.node.call_in_turn(host.calls_to_end_old_scripts())

    def check(self, node: Node, state: ClusterState) -> Finding | None:
        from muster.engine.nodes import readiness

        for check in state.spec.ready:
            if (said := readiness.why_failing(node, check)) is not None:
                last_line = said.rpartition("\n")[2][:200]
                actual = f"it fails{on_rank(node)}" + (f": {last_line}" if last_line else "")
                return Finding("not_ready", f"{check.kind} `{check.target}` passes", actual, needs_restart=True)
        return None
