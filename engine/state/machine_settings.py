"""Finds user data, metadata and proxy commands in what state and plans hold of machines."""

from msgspec.structs import replace

from muster.engine.state.model import ClusterState, Host, Machine
from muster.schemas.machine_settings import Edit, edit_fields, edit_spec, hiding
from muster.stacks.machines import Endpoint, Shape
from muster.stacks.provider import Candidate


def edit_shape(shape: Shape, edit: Edit) -> Shape:
    return replace(shape, attributes=edit_fields(shape.attributes, edit))


def edit_shapes(machines: tuple[Machine, ...], edit: Edit) -> tuple[Machine, ...]:
    return tuple(replace(machine, shape=edit_shape(machine.shape, edit)) for machine in machines)


def edit_candidates(candidates: tuple[Candidate, ...], edit: Edit) -> tuple[Candidate, ...]:
    return tuple(
        replace(candidate, shapes={group: edit_shape(shape, edit) for group, shape in candidate.shapes.items()})
        for candidate in candidates
    )


def edit_endpoint(endpoint: Endpoint, edit: Edit) -> Endpoint:
    if endpoint.proxy_command:
        endpoint = replace(endpoint, proxy_command=edit("proxy_command", endpoint.proxy_command))
    if (route := endpoint.route) and route.proxy_command:
        endpoint = replace(endpoint, route=replace(route, proxy_command=edit("proxy_command", route.proxy_command)))
    return endpoint


def edit_endpoints(machines: tuple[Machine, ...], edit: Edit) -> tuple[Machine, ...]:
    def host(old: Host) -> Host:
        return replace(old, endpoint=old.endpoint and edit_endpoint(old.endpoint, edit))

    return tuple(replace(machine, hosts=tuple(map(host, machine.hosts))) for machine in machines)


def with_settings_hidden(state: ClusterState) -> tuple[ClusterState, dict[str, str]]:
    """Returns the state with placeholders in its settings, and the values that an older release left there."""
    found: dict[str, str] = {}
    hide = hiding(found)
    spec, machines = edit_spec(state.spec, hide), edit_shapes(state.machines, hide)
    reviewed = edit_candidates(state.reviewed, hide)
    if not found:  # an endpoint only repeats the spec's command, with a machine's id that may look like a credential
        return state, {}
    return replace(state, spec=spec, machines=edit_endpoints(machines, hide), reviewed=reviewed), found
