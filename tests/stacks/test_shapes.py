"""A stored shape need not have a disk, so a cloud whose machines do must notice that one is missing."""

import pytest
from msgspec.structs import replace

from muster import MusterError
from muster.stacks import registry
from tests.support.model import LOCAL, plan_for, state_after

pytestmark = pytest.mark.unit


@pytest.mark.parametrize("name", ["local", "aws", "gcp"])
def test_a_machine_whose_disk_size_was_edited_away_is_an_error_and_is_not_replaced(name):
    cloud = LOCAL if name == "local" else registry.open_catalog(name)
    state = state_after({}, {}, cloud=cloud)
    (machine,) = state.machines
    attributes = {key: value for key, value in machine.shape.attributes.items() if key != "disk_size"}
    damaged = replace(state, machines=(replace(machine, shape=replace(machine.shape, attributes=attributes)),))
    with pytest.raises(MusterError, match="has no `disk_size`"):
        plan_for({}, {}, damaged, cloud)
