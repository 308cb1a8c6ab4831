"""`make test-cloud`: rents five g2-standard-4 machines, and then a tpu-v2-8, in a real project."""

import uuid

import pytest

from tests.support.life_cycle import live_whole_life

pytestmark = pytest.mark.real_cloud


def test_the_life_cycle_in_a_real_project(real):
    real.spec(resources={"cloud": "gcp", "accelerators": "L4:1", "ports": 6006})
    live_whole_life(real, f"muster-test-{uuid.uuid4().hex}")


def test_a_real_tpu_stops_and_starts(real):
    real.spec(resources={"accelerators": "tpu-v2-8"}, run="echo $SKYPILOT_NODE_RANK | tee ~/kept")
    assert real.apply().by_rank() == {0: ["0"]}
    real.run("stop", "train", "-y")
    real.run("start", "train", "-y")
    assert (real.shell("cat ~/kept").out, real.planned("--refresh")) == ("0\n", {})
