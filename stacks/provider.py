"""What a cloud must provide: a catalog for planning, which is offline, and a provisioner for applying."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from muster.schemas.diagnostics import Diagnostic, MusterError
from muster.schemas.spec import ClusterSpec, ReadyCheck, Resources, Value
from muster.stacks.errors import CloudError
from muster.stacks.machines import Blueprint, Deviation, Endpoint, Identity, LiveMachine, Resource, Shape, Site
from muster.stacks.pricing.offers import Offer

Effect = Literal["update", "restart", "replace"]


class Candidate(Value, frozen=True):
    site: Site
    shapes: dict[str, Shape]  # by group

    @property
    def outline(self) -> str:
        """What a reviewer saw of it, without the prices."""
        kinds = [(s.instance_type, s.accelerators, s.attributes.get("use_spot")) for s in self.shapes.values()]
        return f"{self.site} {kinds}"


class Proposal(Struct, frozen=True):
    """A cloud's answer to a spec. `candidates` is empty only beside an error."""

    candidates: tuple[Candidate, ...]
    resources: tuple[Resource, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    ready: tuple[ReadyCheck, ...] = ()  # for a spec that has no checks of its own


class Capabilities(Struct, frozen=True):
    """What one kind of machine is and can do. The engine asks these, and never which cloud it has."""

    why_no_stop: str | None = None  # the reason that it cannot power off and keep its disk
    has_disk: bool = True  # deleting it loses data
    is_shared: bool = False  # it outlives the cluster and holds its owner's files, so muster tracks its own footprint
    ranks_follow_spec: bool = False  # otherwise survivors keep their order, and new machines come last

    @property
    def can_stop(self) -> bool:
        return self.why_no_stop is None


class Catalog(Protocol):
    """Whatever a cloud must read, it reads once: these methods give the same answer to the same question."""

    name: str
    title: str  # as scripts see it in SKYPILOT_CLUSTER_INFO
    store: str  # the scheme of its buckets' addresses
    is_billed: bool  # if not, it is never chosen unasked, and `status` always looks at it

    def offers(self, wanted: Resources) -> list[Offer]:
        """Cheapest first. May raise NotThisCloud, as may `propose`."""

    def nearest(self, wanted: Resources) -> str:
        """Advice for a request that has no offers."""

    def propose(self, spec: ClusterSpec, current: Candidate | None, applied: ClusterSpec | None) -> Proposal:
        """Where a new cluster may land, best first. An existing one gets its own site, and keeps what still fits."""

    def effects(self, before: Shape, after: Shape) -> Mapping[str, Effect]:
        """What each field that differs does to a machine."""

    def capabilities(self, shape: Shape) -> Capabilities: ...

    def portable_pins(self, site: Site) -> dict[str, str]:
        """Those that a cluster keeps when it moves to another region."""

    def power_off_command(self, shape: Shape) -> str | None:
        """The shell with which such a machine powers itself off, and stops billing. None if it cannot."""


class Program(Struct, frozen=True):
    """An inline Pulumi program. It names each machine's resource by the machine's key."""

    declare: Callable[[], None]
    plugins: Mapping[str, Sequence[str]] = {}  # the command for each provider of our own
    environment: Mapping[str, str] = {}


class Backend(Protocol):
    login_timeout: float  # seconds that a running machine may take to accept SSH

    def prepare(self, blueprint: Blueprint, warn: Callable[[Diagnostic], None]) -> list[Site]:
        """The preflight: returns the sites that could work, with pins, or raises. Changes nothing in the cloud."""

    def program(self, blueprint: Blueprint) -> Program | None:
        """None for a cloud whose machines muster does not make."""

    def complete(self, blueprint: Blueprint, discarded: Sequence[Resource]) -> bool:
        """After Pulumi, does what it cannot or may not. `discarded` may lose their data. True if a machine changed."""

    def classify(self, message: str) -> CloudError:
        """Makes sense of one of Pulumi's errors."""

    def observe(self, cluster: Identity) -> list[LiveMachine]:
        """Every machine that carries the lineage, whether or not any state knows of it."""

    def inspect(self, blueprint: Blueprint) -> list[Deviation]:
        """How what exists differs from the blueprint, other than in power. Changes nothing."""

    def halted_themselves(self, cluster: Identity) -> bool:
        """For a cluster of which nothing runs: false if the cloud knows that someone else ended a machine."""

    def remove(self, cluster: Identity, machines: Sequence[LiveMachine]) -> None:
        """Deletes machines that Pulumi has no record of."""

    def sweep(self, cluster: Identity, recorded: Collection[str]) -> None:
        """Deletes the lineage's other resources, except those whose id or name is in Pulumi's checkpoint."""

    def obstacles(self, cluster: Identity) -> list[str]:
        """What would keep a destroy from finishing, once the machines have gone."""

    def console(self, cluster: Identity, machine_id: str) -> str:
        """What a machine has printed while booting."""

    def diagnose(self, known: Sequence[Identity]) -> Iterator[Diagnostic]:
        """Findings for `doctor`, with notes for what works."""


def problems_observing(backend: Backend, clusters: Sequence[Identity]) -> Iterator[Diagnostic]:
    for cluster in clusters:
        try:
            backend.observe(cluster)
        except MusterError as problem:
            yield from problem.diagnostics


@runtime_checkable
class LendsMachines(Protocol):
    """Also provided by the backend of a cloud whose shapes are borrowed. Pulumi has no part in such a cluster."""

    def reach(self, shapes: Sequence[Shape]) -> list[Endpoint]:
        """Logs in to each, and changes nothing. Raises with all that do not answer."""


@runtime_checkable
class HasBuckets(Protocol):
    """Also provided by the backend of a cloud whose light half accepts buckets."""

    def upload(self, cluster: Identity, files: Mapping[str, str]) -> None:
        """`files` maps each object's URL to a local path."""

    def bucket_place(self, cluster: Identity, bucket: str) -> str:
        """How a node finds it: `gs`, or the region of an S3 bucket."""
