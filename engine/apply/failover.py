"""Failover: a new cluster tries the reviewed candidates in order, and leaves nothing in those that fail."""

import uuid

from msgspec.structs import replace

from muster.engine.apply.operation import ApplyOperation
from muster.engine.state.model import ClusterState, Machine
from muster.schemas.diagnostics import Diagnostic, MusterError, error, listed
from muster.stacks.errors import CloudError
from muster.stacks.machines import Site
from muster.stacks.provider import Candidate


class Failover:
    def __init__(self, operation: ApplyOperation) -> None:
        self._provisioner, self._operation = operation.cluster.provisioner, operation
        self._plan, self._transaction = operation.plan, operation.transaction
        self._lineage = self._transaction.state.lineage if self._transaction.current else uuid.uuid4().hex[:16]
        self._refusals: list[Diagnostic] = []
        self._moving: ClusterState | None = None

    def create(self) -> None:
        """Makes a new cluster at the first candidate that has room, after removing what a failed try left."""
        if (current := self._transaction.current) and current.in_progress:
            self._operation.destroy(keep_data=False)
        self._search(self._plan.candidates)

    def move(self) -> None:
        """Moves a cluster that has lost all its machines. Its buckets, and its record of jobs, go with it."""
        self._moving = home = self._transaction.state
        self._operation.destroy(keep_data=True)
        try:
            self._search(self._plan.candidates[1:])
        except CloudError:  # nothing is left anywhere, so the next try starts at home again
            self._transaction.save(replace(home, in_progress={}))
            raise

    def _state_at(self, site: Site) -> ClusterState:
        plan = self._plan
        if self._moving:
            return replace(self._moving, site=site, machines=())
        return replace(plan.first_state(self._lineage, site), resources=plan.resources, reviewed=plan.candidates)

    def _search(self, candidates: tuple[Candidate, ...]) -> None:
        for candidate in candidates:
            machines = self._plan.machines_at(candidate)
            try:
                sites = self._operation.preflight(self._state_at(candidate.site), machines)
                if any(self._try(site, machines) for site in sites):
                    return
            except CloudError as problem:
                if not problem.may_work_elsewhere:
                    raise
                self._skip(candidate.site, problem)
        tried = listed(dict.fromkeys(str(candidate.site) for candidate in candidates), most=10)
        closing = error("No zone has capacity", f"muster tried {tried}, and left nothing there.")
        raise CloudError("capacity", *dict.fromkeys(self._refusals), closing)

    def _try(self, site: Site, machines: tuple[Machine, ...]) -> bool:
        """Makes the cluster in one zone. False if that has no capacity. Other errors are raised once it is clean."""
        plan, operation = self._plan, self._operation
        self._transaction.save(self._state_at(site))  # the lineage is on record before anything carries it
        self._provisioner.check(operation.blueprint(machines, plan.resources), operation)
        operation.store_intent(machines)
        try:
            self._provisioner.converge(operation.blueprint(machines, plan.resources), operation)
        except CloudError as problem:
            if problem.kind == "busy":
                kept = error("Machines are kept", f"They may bill in {site}.", f"Apply again, or destroy {plan.name}.")
                raise MusterError(*problem.diagnostics, kept) from None
            try:
                operation.destroy(keep_data=bool(self._moving))
            except MusterError as second:
                fix = f"Run `muster destroy {plan.name}`."
                left = error("Not cleaned up", f"Something may be left in {site}.", fix)
                raise MusterError(*dict.fromkeys((*problem.diagnostics, *second.diagnostics)), left) from None
            if problem.kind != "capacity":
                raise
            self._skip(site, problem)
            return False
        operation.store_result(machines)
        return True

    def _skip(self, site: Site, problem: CloudError) -> None:
        self._refusals += problem.diagnostics
        self._operation.progress(f"{site}: {problem.diagnostics[0].summary.lower()}")
