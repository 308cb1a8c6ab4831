"""The light half of a cloud: all that planning needs, with no credentials, network or SDK.

The value types are stored in state and in saved plans: add fields with defaults, and never rename one.
"""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from msgspec import Struct

from muster.schemas.diagnostics import Diagnostic, MusterError
from muster.schemas.spec import ClusterSpec, ReadyCheck, Resources, Value
from muster.stacks.offers import Offer

HOURS_A_MONTH = 730
Effect = Literal["update", "restart", "replace"]


class Shape(Value, frozen=True):
    """One kind of machine. Only its cloud reads `attributes`; plans show them."""

    instance_type: str
    accelerators: dict[str, int] = {}
    attributes: dict[str, Any] = {}
    hosts: int = 1
    hourly_cost: float | None = None  # US dollars; None when unknown
    stopped_hourly_cost: float | None = None
    borrowed: bool = False  # it is the user's own: leaving it loses no disk, and the spec's order gives the ranks

    @property
    def fields(self) -> dict[str, Any]:
        return {"instance_type": self.instance_type, "accelerators": self.accelerators, **self.attributes}


class Site(Value, frozen=True):
    """Where a cluster lives. `pins` are what apply found out once, and keeps to."""

    region: str
    zone: str | None = None
    pins: dict[str, str] = {}

    def __str__(self) -> str:
        return self.zone or self.region


class Placement(Value, frozen=True):
    site: Site
    shapes: dict[str, Shape]  # by group

    @property
    def outline(self) -> str:
        """What a reviewer saw of it, without the prices."""
        kinds = [(s.instance_type, s.accelerators, s.attributes.get("use_spot")) for s in self.shapes.values()]
        return f"{self.site} {kinds}"


class Resource(Value, frozen=True):
    """Something other than a machine, such as a firewall."""

    type: str
    name: str
    attributes: dict[str, Any] = {}
    open_to_world: tuple[str, ...] = ()
    on_delete: Literal["delete", "keep", "lose_data"] = "delete"


class Proposal(Struct, frozen=True):
    """A cloud's answer to a spec. `placements` is empty only beside an error."""

    placements: tuple[Placement, ...]
    resources: tuple[Resource, ...] = ()
    diagnostics: tuple[Diagnostic, ...] = ()
    ready: tuple[ReadyCheck, ...] = ()  # for a spec that has no checks of its own


class Foreign(MusterError):
    """The request names a place or a thing that this cloud cannot have, though another may."""


class Cloud(Protocol):
    """Whatever a cloud must read, it reads once: these methods give the same answer to the same question."""

    name: str
    title: str  # as scripts see it in SKYPILOT_CLUSTER_INFO
    store: str  # the scheme of its buckets' addresses
    is_billed: bool  # if not, it is never chosen unasked, and `status` always looks at it

    def offers(self, wanted: Resources) -> list[Offer]:
        """Cheapest first. May raise Foreign, as may `propose`."""

    def nearest(self, wanted: Resources) -> str:
        """Advice for a request that has no offers."""

    def propose(self, spec: ClusterSpec, current: Placement | None, applied: ClusterSpec | None) -> Proposal:
        """Where a new cluster may land, best first. An existing one gets its own site, and keeps what still fits."""

    def effects(self, before: Shape, after: Shape) -> Mapping[str, Effect]:
        """What each field that differs does to a machine."""

    def why_unstoppable(self, shape: Shape) -> str | None:
        """The reason that such a machine cannot be stopped, if it cannot."""

    def portable_pins(self, site: Site) -> dict[str, str]:
        """Those that a cluster keeps when it moves to another region."""

    def power_off_command(self, shape: Shape) -> str | None:
        """The shell with which such a machine powers itself off, and stops billing. None if it cannot."""


def differences(before: Shape, after: Shape) -> list[str]:
    old, new = before.fields, after.fields
    return sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
