"""How the ranks' exit statuses decide a job's outcome."""

import pytest

from muster.engine.agent.steps import Status
from muster.engine.jobs.gang import judge
from muster.engine.state.model import Job, StepInputs

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    ("stored", "ranks", "expected"),
    [
        ("running", "exited 0 1, exited 0 2", ("succeeded", None, 0)),
        ("running", "exited 0 1, running", ("running", None, None)),
        ("running", "exited 1 9.5, stopped 1, exited 7 9.2", ("failed", 2, 7)),
        ("running", "exited 1 2, cancelled 1", ("cancelled", None, None)),
        ("running", "exited 1 1, cancelled 2", ("failed", 0, 1)),
        ("running", "exited 1 1, lost", ("lost", 1, None)),
        ("starting", "running, absent", ("starting", None, None)),
        ("starting", "running, running", ("running", None, None)),
    ],
)
def test_the_first_thing_that_went_wrong_decides(stored, ranks, expected):
    statuses = [Status.parse(text) if " " in text else Status(text) for text in ranks.split(", ")]
    job = judge(Job(1, "task", StepInputs("x"), (), stored, "then"), statuses)
    assert (job.status, job.failed_rank, job.exit_code) == expected
