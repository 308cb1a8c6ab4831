"""The interface of a step. Planning imports every step, so a step imports what talks to nodes where it uses it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from muster.engine.changes import StepChange
    from muster.engine.nodes.node import Node
    from muster.engine.state.model import ClusterState, Host, Member
    from muster.engine.steps.applying import Applying, HostApply
    from muster.engine.steps.planning import Planning
    from muster.schemas.spec import ClusterSpec


class Finding(Struct, frozen=True):
    """Drift that a step has found on one host. Any of the last three fields makes a plan repair it."""

    kind: str
    expected: str
    actual: str
    paths: tuple[str, ...] = ()  # the step's plan gets them from `Planning.drift`
    host: Host | None = None  # the host's record, without what no longer holds
    needs_restart: bool = False


def on_rank(node: Node) -> str:
    """Names the rank, for a finding on a machine with several hosts."""
    return f" on rank {node.rank}" if len(node.member.machine.hosts) > 1 else ""


class Step:
    """One thing that muster keeps up to date on each host. It overrides only the methods that it needs.

    An apply calls them in the order in which they stand here. A new step keeps its fingerprint in `Host.steps`.
    """

    name = ""  # its changes' type
    is_work = True  # it needs the spec's files, and lets through those that a detached job holds back
    needs_review = True  # `apply --reviewed` refuses it if the reviewed plan did not show it
    repeats_after_boot = False  # so `muster start` may make its change too

    def plan(self, planning: Planning) -> Iterable[StepChange]:
        return ()

    def needs_secrets(self, spec: ClusterSpec) -> bool:
        return False

    def is_done_already(self, change: StepChange, applying: Applying) -> bool:
        """Settles a change that the plan made conditional on what the nodes show."""
        return False

    def before_hosts(self, applying: Applying) -> None:
        """Runs once, before any host is changed."""

    def with_intent(self, state: ClusterState, applying: Applying) -> ClusterState:
        """Returns the state to store before any host is changed. It must hold wherever the apply is killed."""
        return state

    def apply(self, change: StepChange, host: HostApply) -> None:
        """Makes the change on one host, in that host's thread, and notes it in `host.record`."""

    def prepare(self, host: HostApply) -> None:
        """Runs in place of `apply` on a host for which the step has no change, to provide what later steps need."""

    def after_hosts(self, applying: Applying) -> None:
        """Runs once, if every host has succeeded."""

    def check(self, node: Node, state: ClusterState) -> Finding | None:
        """Looks for drift on one host, and changes nothing."""
        return None

    def is_unfinished(self, state: ClusterState, member: Member) -> bool:
        """Whether state shows that an apply failed or was cut off before this step was done on the host."""
        return False
