"""The part of an apply that changes machines, and the cloud's other resources."""

import contextlib
import threading
from collections.abc import Callable, Mapping, Sequence

from muster.engine.apply import pending
from muster.engine.apply.new_machines import NewMachines
from muster.engine.apply.operation import ApplyOperation
from muster.engine.apply.options import Options
from muster.engine.apply.provisioning import provision
from muster.engine.apply.static_hosts import StaticHosts
from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.plans import ClusterPlan
from muster.engine.state.transaction import Transaction
from muster.stacks import retry
from muster.stacks.errors import Interrupted
from muster.stacks.machines import Deviation


class MachineChanges:
    """All that an apply asks of its provisioner. `deviations` is the drift that the plan repairs."""

    def __init__(
        self,
        cluster: Cluster,
        plan: ClusterPlan,
        transaction: Transaction,
        report: Report,
        setting_values: Mapping[str, str],
        options: Options,
        deviations: Sequence[Deviation],
    ) -> None:
        self._cluster, self._plan, self._transaction, self._report = cluster, plan, transaction, report
        self._setting_values, self._options, self._deviations = setting_values, options, deviations
        self._closed = threading.Event()
        self._operation: ApplyOperation | None = None
        self._new_machines = NewMachines(cluster, plan, transaction, self._closed)

    def close(self) -> None:
        """Interrupts the work, and removes nothing. Any thread may call it."""
        self._closed.set()
        if self._operation:
            self._operation.close()

    def removed_on_failure(self) -> contextlib.AbstractContextManager[None]:
        """If the block fails, removes the new machines that never accepted a login."""
        return self._new_machines.removed_on_failure(keep=self._options.keep_unreachable)

    def apply(self, before_disrupting: Callable[[], None]) -> None:
        """Makes the plan's changes to the infrastructure. Calls `before_disrupting` before it ends any process."""
        plan, transaction, report = self._plan, self._transaction, self._report
        report(Progress(plan.name, None, "machines", "started"))
        hosts = StaticHosts(self._cluster, plan, transaction, report)
        self._operation = ApplyOperation(
            plan, transaction, report, self._setting_values, self._deviations, lambda: hosts.leave(before_disrupting)
        )
        transaction.on_lost(self._operation.close)
        with self._new_machines.marking(), contextlib.closing(self._operation):
            try:
                self._pause(0)  # `close` may have come before there was an operation
                provision(self._cluster.provisioner, self._operation, retry_until_up=self._options.retry_until_up)
            except Interrupted:
                transaction.confirm()  # which names a lost lock as the cause
                raise
        hosts.join()
        if not pending.reasons(transaction.state):
            report(Progress(plan.name, None, "machines", "done"))

    def wait_until_running(self, *, detach: bool) -> bool:
        """Waits for machines that are in a queue. False if some are still pending, and the apply should end here."""
        if self._plan.spec.power != "running" or not pending.reasons(self._transaction.state):
            return True
        if detach:
            self._report(pending.left_pending(self._transaction.state))
            return False
        pending.wait(self._cluster, self._transaction, self._report, self._pause)
        self._new_machines.note_booting()
        return True

    def _pause(self, seconds: float) -> None:
        if retry.sleep(seconds, self._closed):
            raise Interrupted
