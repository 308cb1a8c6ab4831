import pytest

from tests.support.slurm.rig import rig_for


@pytest.fixture
def rig(lab):
    """A new cluster, which the lab knows as `hpc`, and reaches as alice."""
    with rig_for(lab) as cluster:
        yield cluster
