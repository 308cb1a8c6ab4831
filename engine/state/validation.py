"""What a document must hold besides its types, for the code that uses it. Each check raises ValidationError."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, TypedDict

import msgspec

from muster.engine.state.model import ClusterState, Machine, Origin
from muster.schemas.spec import ClusterSpec
from muster.stacks.machines import Shape


class _Attributes(TypedDict, total=False):
    """Those of an existing machine that a plan builds on."""

    disk_size: Annotated[int, msgspec.Meta(ge=1, le=1 << 53)]
    disk_type: str
    image: str
    runtime_version: str
    labels: dict[str, str]


def require(condition: object, mistake: str) -> None:
    if not condition:
        raise msgspec.ValidationError(mistake)


def check_state(state: ClusterState) -> None:
    require(re.fullmatch(r"[\w-]{1,64}", state.lineage), "`lineage` is not an id")  # it names folders
    if state.updated_at:
        moment = msgspec.convert(state.updated_at, datetime)
        require(moment.tzinfo, "`updated_at` has no time zone")
    check_cluster(state.spec, state.origin, state.machines)


def check_cluster(spec: ClusterSpec, origin: Origin, machines: Iterable[Machine]) -> None:
    require(spec.groups and all(group.choices for group in spec.groups), "`spec` lacks `groups`, or their `choices`")
    require("\0" not in "".join((origin.file, origin.base, *(m.source for m in spec.mounts))), "A path holds a NUL")
    for machine in machines:
        require(machine.hosts, f"Machine {machine.key} has no `hosts`")
        check_shape(machine.shape)


def check_shape(shape: Shape) -> None:
    msgspec.convert(shape.attributes, _Attributes)
    require(1 <= shape.hosts <= 1 << 16, "A `shape` has an impossible number of `hosts`")
