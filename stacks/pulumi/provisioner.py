"""The provisioner of every cloud whose machines Pulumi makes. Pulumi is imported only to change them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from muster.stacks.machines import Blueprint, Identity, LiveMachine, leftovers
from muster.stacks.operation import Operation
from muster.stacks.pulumi import checkpoint_files
from muster.stacks.pulumi.backend import Backend

if TYPE_CHECKING:
    from muster.stacks.pulumi.update import Update


class PulumiProvisioner(Backend):
    """A cloud subclasses it, and supplies the Backend."""

    _update: "Update | None" = None

    def recover(self, operation: Operation) -> None:
        self._update_for(operation).recover()

    def check(self, blueprint: Blueprint, operation: Operation) -> None:
        self._update_for(operation).check(blueprint)

    def converge(self, blueprint: Blueprint, operation: Operation) -> None:
        self._update_for(operation).converge(blueprint)

    def destroy(self, operation: Operation, *, keep_data: bool = False) -> None:
        self._update_for(operation).destroy(keep_data=keep_data)

    def remove(self, cluster: Identity, machines: Sequence[LiveMachine]) -> None:
        self.delete_machines(cluster, machines)
        if self._update:
            self._update.stack.needs_refresh = True

    def duplicates(self, live: Sequence[LiveMachine], operation: Operation) -> set[str]:
        unknown = leftovers(operation.record().cluster, live)
        return checkpoint_files.read(operation.checkpoints).lacks(machine.id for machine in unknown)

    def _update_for(self, operation: Operation) -> "Update":
        from muster.stacks.pulumi.update import Update

        if not self._update or self._update.operation is not operation:
            self._update = Update(self, operation)
        return self._update
