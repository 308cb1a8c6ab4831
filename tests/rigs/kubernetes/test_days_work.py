"""Further jobs, artifacts and teardown on a real pod."""

import pytest

from tests.support.days_work import work_a_day
from tests.support.kubernetes.namespace import resources

pytestmark = [pytest.mark.rig, pytest.mark.xdist_group("gpus")]


def test_a_teardown_leaves_the_namespace_as_it_began(lab, k):
    began = k.contents()
    lab.spec(resources=resources(accelerators="H100:1"), ready=[])
    work_a_day(lab)
    assert k.contents() == began
