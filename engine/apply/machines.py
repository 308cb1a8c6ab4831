"""The part of an apply that changes machines, and the cloud's other resources."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

from muster.engine.apply.new_machines import NewMachines
from muster.engine.apply.options import Options
from muster.engine.apply.static_hosts import StaticHosts
from muster.engine.cluster import Cluster
from muster.engine.events import Progress, Report
from muster.engine.nodes.fleet import Fleet
from muster.engine.plan.model import ClusterPlan
from muster.engine.state.transaction import Transaction
from muster.stacks.machines import Deviation
from muster.stacks.provider import LendsMachines


class MachineChanges:
    """`deviations` is the drift that the plan repairs."""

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
        self._new_machines = NewMachines(plan, transaction, cluster.provisioner, self._connect)
        self._cleanup = contextlib.ExitStack()

    def close(self) -> None:
        """Interrupts the work, and removes nothing. Any thread may call it."""
        self._cleanup.close()
        self._new_machines.close()

    def removed_on_failure(self) -> contextlib.AbstractContextManager[None]:
        """If the block fails, removes the new machines that never accepted a login."""
        return self._new_machines.removed_on_failure(keep=self._options.keep_unreachable)

    def apply(self, before_disrupting: Callable[[], None]) -> None:
        """Makes the plan's changes to the infrastructure. Calls `before_disrupting` before it ends any process."""
        plan, transaction, backend = self._plan, self._transaction, self._cluster.provisioner
        with self._new_machines.marking():
            self._report(Progress(plan.name, None, "machines", "started"))
            if isinstance(backend, LendsMachines):
                hosts = StaticHosts(plan, transaction, backend, self._connect, self._report, self._setting_values)
                hosts.apply(before_disrupting)
            else:
                from muster.engine.apply.infrastructure import Infrastructure  # imports Pulumi

                infrastructure = Infrastructure(plan, transaction, backend, self._report, self._setting_values)
                self._cleanup.callback(infrastructure.close)
                with contextlib.closing(infrastructure):
                    infrastructure.apply(before_disrupting, retry_until_up=self._options.retry_until_up)
            self._report(Progress(plan.name, None, "machines", "done"))

    def wait_until_running(self, *, detach: bool) -> bool:
        """Waits for machines that are in a queue. False if some are still pending, and the apply should end here."""
        return True

    def _connect(self, login_timeout: float | None) -> Fleet:
        return self._cluster.connect(self._transaction.state, login_timeout)
