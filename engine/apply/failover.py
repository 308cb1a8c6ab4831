"""Failover: a new cluster tries the reviewed places in order, and leaves nothing in those that fail."""

import uuid

from msgspec.structs import replace

from muster.engine.apply import records
from muster.engine.apply.stack import Stack
from muster.engine.apply.verification import Verification
from muster.engine.plan.model import ClusterPlan
from muster.engine.state.model import ClusterState, Machine
from muster.engine.state.transaction import Transaction
from muster.schemas.diagnostics import Diagnostic, MusterError, error, listed
from muster.stacks.errors import CloudError
from muster.stacks.machines import Site
from muster.stacks.provider import Candidate


class Failover:
    def __init__(self, plan: ClusterPlan, transaction: Transaction, stack: Stack) -> None:
        self._plan, self._transaction, self._stack = plan, transaction, stack
        self._lineage = transaction.current.lineage if transaction.current else uuid.uuid4().hex[:16]
        self._refusals: list[Diagnostic] = []
        self._moving: ClusterState | None = None

    def move(self) -> None:
        """For a cluster that has lost all its machines. Its buckets, and its record of jobs, go with it."""
        self._moving = home = self._transaction.state
        self._stack.tear_down(keep_data=True)
        try:
            self._search(self._plan.candidates[1:])
        except CloudError:  # nothing is left anywhere, so the next try starts at home again
            self._transaction.save(replace(home, in_progress={}))
            raise

    def land(self) -> None:
        if (current := self._transaction.current) and current.in_progress:
            self._stack.tear_down()
        self._search(self._plan.candidates)

    def _state_at(self, site: Site) -> ClusterState:
        plan = self._plan
        if self._moving:
            return replace(self._moving, site=site, machines=())
        return replace(plan.first_state(self._lineage, site), resources=plan.resources, reviewed=plan.candidates)

    def _search(self, candidates: tuple[Candidate, ...]) -> None:
        plan = self._plan
        for candidate in candidates:
            machines = plan.machines_at(candidate)
            try:
                sites = self._stack.preflight(self._state_at(candidate.site), machines, plan.resources)
                if any(self._try(site, machines) for site in sites):
                    return
            except CloudError as problem:
                if not problem.may_work_elsewhere:
                    raise
                self._pass_over(candidate.site, problem)
        tried = listed(dict.fromkeys(str(candidate.site) for candidate in candidates), most=10)
        closing = error("No place would do", f"muster tried {tried}, and left nothing there.")
        raise CloudError("capacity", *dict.fromkeys(self._refusals), closing)

    def _try(self, site: Site, machines: tuple[Machine, ...]) -> bool:
        """False if the zone has no capacity. Any other error is raised, once the zone is clean."""
        plan, transaction = self._plan, self._transaction
        # The lineage is on record before anything carries it.
        transaction.save(self._state_at(site))
        verification = Verification(plan, replace(transaction.state, established=False), self._stack.backend)
        records.store_intent(transaction, plan, machines)
        try:
            self._stack.up(machines, plan.resources)
            checkpoint_is_stale = self._stack.complete(machines, plan.resources)
            verification.check(transaction.state, self._stack.pause)
        except CloudError as problem:
            if problem.kind == "busy":
                kept = error("Machines are kept", f"They may bill in {site}.", f"Apply again, or destroy {plan.name}.")
                raise MusterError(*problem.diagnostics, kept) from None
            try:
                self._stack.remove_strays()  # first, or one would hold on to the firewall while it bills
                self._stack.tear_down(keep_data=bool(self._moving))
            except MusterError as second:
                left = error(
                    "Not cleaned up", f"Something may be left in {site}.", f"Run `muster destroy {plan.name}`."
                )
                raise MusterError(*dict.fromkeys((*problem.diagnostics, *second.diagnostics)), left) from None
            if problem.kind != "capacity":
                raise
            self._pass_over(site, problem)
            return False
        records.store_result(transaction, plan, machines, self._stack.backend, self._stack.pause, checkpoint_is_stale)
        return True

    def _pass_over(self, site: Site, problem: CloudError) -> None:
        self._refusals += problem.diagnostics
        self._stack.say(f"{site}: {problem.diagnostics[0].summary.lower()}")
