"""The heavy half of a cloud: what applies and observes. Its implementations may import anything."""

import importlib.util
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Literal, Protocol, runtime_checkable

from msgspec import Struct

from muster.schemas.diagnostics import Diagnostic, MusterError, error
from muster.schemas.spec import BucketMount, Network, Power, SshHost, Value
from muster.stacks.cloud import Resource, Shape, Site

BUSY_PATIENCE = 1200.0
ErrorKind = Literal["busy", "transient", "capacity", "quota", "permanent"]


class CloudError(MusterError):
    """`kind` says where trying again can help: here, in another zone, in another region, or nowhere.

    A busy resource is sound, and in the middle of something: it is waited for, and never cleaned up.
    """

    def __init__(self, kind: ErrorKind, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.kind = kind

    @property
    def may_work_elsewhere(self) -> bool:
        return self.kind in ("capacity", "quota")


def busy_pause(tries: int) -> float:
    """Seconds to wait after so many tries found a resource busy."""
    return min(15.0, 0.25 * 1.5 ** min(tries, 20))


class NoAccess(MusterError):
    """The cloud cannot be asked at all: its extra, its credentials or the way to it is missing."""


def require_extra(extra: str, *modules: str) -> None:
    if not all(map(importlib.util.find_spec, modules)):
        detail = f"Planning for {extra.upper()} needs nothing more, but applying does."
        fix = f"Install muster with it: in a clone, pip install '.[{extra}]'"
        raise NoAccess(error(f"The {extra} extra is not installed", detail, fix))


class Way(Value, frozen=True):
    """A host as the user's own OpenSSH finds it, anew at each use. Stored in state."""

    host: SshHost
    proxy_command: str | None = None


class Endpoint(Value, frozen=True):
    """How to reach one host: `address` from here, `private_address` from its peers. Stored in state."""

    user: str
    address: str
    port: int
    private_address: str
    proxy_command: str | None = None
    private_port: int | None = None  # None is `port`
    way: Way | None = None  # if set, this is the way in, and the address only says where it once led


class Deviation(Value, frozen=True):
    """One way in which the live world differs. Stored in state while a repair is owed.

    A backend's `subject` is a machine's key or a resource's name, which the engine turns into an address.
    """

    subject: str
    kind: str
    expected: str
    actual: str
    value: str | None = None  # what a repair needs: a resized machine's type, a stray's id, a bucket's name
    advice: str = ""  # only for what muster cannot repair
    hourly_cost: float | None = None


class Identity(Struct, frozen=True):
    """Which cluster. Only the lineage tells two namesakes apart."""

    name: str
    lineage: str
    site: Site
    network: Network
    machines: Mapping[str, str]  # those that state knows: id to key
    endpoints: Mapping[str, tuple[Endpoint, ...]] = {}  # as last seen, by key


class WantedMachine(Struct, frozen=True):
    key: str  # unique for all time within a lineage; a replacement has a new one
    shape: Shape
    power: Power
    live_power: Power | None = None  # these two are None until it exists
    live_shape: Shape | None = None

    @property
    def launches(self) -> bool:
        """Whether it may need capacity and quota."""
        return self.power == "running" and (self.live_power != "running" or self.live_shape != self.shape)


class Blueprint(Struct, frozen=True):
    cluster: Identity
    machines: tuple[WantedMachine, ...]
    resources: tuple[Resource, ...]
    public_key: str
    buckets: tuple[str, ...]  # all that nodes use
    repairs: frozenset[str] = frozenset()  # the keys and names of what has drifted
    bucket_mounts: tuple[BucketMount, ...] = ()  # the spec's, with those of other clouds
    inspects_route: bool = True  # a caller who may not read routes can still make a cluster

    @property
    def managed_buckets(self) -> set[str]:
        """Those that are made if they are missing."""
        return {resource.attributes["name"] for resource in self.resources if resource.type == "bucket"}


class LiveMachine(Struct, frozen=True):
    key: str
    id: str
    power: Power
    endpoints: tuple[Endpoint, ...]  # one for each host, in order; none when stopped
    fault: str | None = None  # such as "preempted": it is still listed, and will never run again
    instance_type: str | None = None
    accelerators: dict[str, int] = {}  # those that the type does not imply


def leftovers(cluster: Identity, live: Sequence[LiveMachine]) -> list[LiveMachine]:
    """Machines that muster made and never recorded. Someone's copy, with a taken key or none, is not one."""
    taken = set(cluster.machines.values())
    return [m for m in live if m.id not in cluster.machines and m.key not in taken and is_machine_key(m.key)]


def is_machine_key(name: str) -> bool:
    return bool(re.fullmatch(r"[^/]*-g\d+", name))


class Program(Struct, frozen=True):
    """An inline Pulumi program. It names each machine's resource by the machine's key."""

    declare: Callable[[], None]
    plugins: Mapping[str, Sequence[str]] = {}  # the command for each provider of our own
    environment: Mapping[str, str] = {}


class Backend(Protocol):
    ssh_patience: float  # seconds that a running machine may take to accept SSH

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
