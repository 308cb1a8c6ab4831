"""Has a provisioner carry out a plan: a new cluster finds a site, and one that exists is changed where it is."""

from msgspec.structs import replace

from muster.engine.apply.failover import Failover
from muster.engine.apply.operation import ApplyOperation
from muster.engine.state.blueprints import blueprint_of
from muster.engine.state.live_machines import with_live_machines
from muster.schemas.diagnostics import MusterError, error
from muster.stacks.errors import CloudError
from muster.stacks.machines import leftovers
from muster.stacks.provider import Provisioner
from muster.stacks.retry import Retry, exponential


def provision(provisioner: Provisioner, operation: ApplyOperation, *, retry_until_up: bool) -> None:
    """Makes the plan's changes. When this raises, state knows every machine that is left, and what is still to do."""
    plan, transaction = operation.plan, operation.transaction
    provisioner.recover(operation)
    if plan.mode == "destroy":
        operation.wind_down()
        operation.store_intent(())
        provisioner.destroy(operation)
        transaction.save(replace(transaction.state, machines=(), in_progress={}))
        return

    def announce(problem: CloudError, seconds: float) -> None:
        operation.progress(f"{problem.diagnostics[0].summary}: trying again in {seconds:g} s")

    retrying = Retry(
        CloudError,
        exponential(5, 60),
        when=lambda problem: retry_until_up and problem.may_work_elsewhere,
        before_wait=announce,
        sleep=operation.pause,
    )
    if transaction.current and transaction.state.established:
        try:
            retrying(_change_in_place, provisioner, operation)
        except CloudError as problem:
            if not (problem.may_work_elsewhere and plan.recovers and len(plan.candidates) > 1):
                raise
            Failover(provisioner, operation).move()
        return
    try:
        retrying(lambda: Failover(provisioner, operation).create())
    except MusterError:
        left = transaction.current
        if not (left and (left.established or left.in_progress)):
            transaction.forget()
        raise


def _change_in_place(provisioner: Provisioner, operation: ApplyOperation) -> None:
    plan, transaction = operation.plan, operation.transaction
    # `stop` leaves a machine that has gone as it is.
    wanted = [machine for machine in plan.machines if machine.id or plan.mode == "apply"]
    if plan.mode != "stop":
        state = replace(transaction.state, spec=plan.spec)
        blueprint = blueprint_of(state, wanted, plan.resources, operation.deviations, operation.public_key)
        transaction.save(replace(transaction.state, site=provisioner.preflight(blueprint, operation.warn)[0]))
    provisioner.check(operation.blueprint(wanted, plan.resources), operation)
    if any(change.disrupts for change in plan.changes):
        operation.wind_down()
    operation.store_intent(plan.machines)
    try:
        provisioner.converge(operation.blueprint(wanted, plan.resources), operation)
    except CloudError as problem:
        try:
            _release_new_machines(provisioner, operation)
        except MusterError as second:
            left = error("Not cleaned up", "New machines may still be running.", "Apply again, or destroy.")
            raise MusterError(*dict.fromkeys((*problem.diagnostics, *second.diagnostics)), left) from None
        raise
    operation.store_result(provisioner, plan.machines)


def _release_new_machines(provisioner: Provisioner, operation: ApplyOperation) -> None:
    """Removes the new machines of a gang that cannot fill. The old ones are never given up for an error."""
    state = operation.transaction.state
    live = provisioner.observe(state.identity)
    operation.confirm_lock()
    provisioner.remove(state.identity, leftovers(state.identity, live))
    operation.transaction.save(with_live_machines(state, live))
