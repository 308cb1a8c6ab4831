import pytest

from tests.support.kubernetes.namespace import namespace_for


@pytest.fixture
def k(lab):
    """A new namespace, in which the lab has only the manual's Role."""
    with namespace_for(lab) as namespace:
        yield namespace
