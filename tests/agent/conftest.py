import pytest

from tests.support.agent import PYTHONS, PipedAgent


@pytest.fixture(params=PYTHONS)
def python(request):
    return request.param


@pytest.fixture
def agent(tmp_path, python):
    with PipedAgent(tmp_path, python) as piped:
        yield piped
