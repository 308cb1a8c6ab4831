"""What PulumiProvisioner needs from a cloud, besides what any provisioner has. The engine calls none of it."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec import Struct

from muster.schemas.diagnostics import error
from muster.stacks.errors import CloudError
from muster.stacks.machines import Blueprint, Identity, LiveMachine, Resource
from muster.stacks.provider import Provisioner


class Program(Struct, frozen=True):
    """An inline Pulumi program. It names each machine's resource by the machine's key."""

    declare: Callable[[], None]
    plugins: Mapping[str, Sequence[str]] = {}  # the command for each provider of our own


class Backend(Provisioner):
    """The defaults suit a cloud that has nothing but machines."""

    @abstractmethod
    def program(self, blueprint: Blueprint) -> Program: ...

    @abstractmethod
    def delete_machines(self, cluster: Identity, machines: Sequence[LiveMachine]) -> None:
        """Deletes machines without Pulumi."""

    def complete(self, blueprint: Blueprint, discarded: Sequence[Resource]) -> bool:
        """Does what Pulumi cannot or may not, after it. `discarded` may lose their data. True if a machine changed."""
        return False

    def classify(self, message: str) -> CloudError:
        """Tells what kind of failure one of Pulumi's messages is."""
        return CloudError("permanent", error("Pulumi failed", message, "Fix the cause, and run the command again."))

    def sweep(self, cluster: Identity, recorded: Collection[str]) -> None:
        """Deletes the lineage's other resources, except those whose id or name is in Pulumi's checkpoint."""

    def obstacles(self, cluster: Identity) -> list[str]:
        """Lists what would keep a destroy from finishing, once the machines have gone."""
        return []
