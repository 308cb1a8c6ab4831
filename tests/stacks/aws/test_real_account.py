"""`make test-cloud`: rents five g5.xlarge machines in a real account, for some minutes."""

import os
import uuid

import pytest

from tests.support.life_cycle import live_whole_life

pytestmark = pytest.mark.real_cloud


def test_the_life_cycle_on_a_real_account(real):
    region = os.environ.get("AWS_REGION", "us-east-1")
    real.spec(resources={"cloud": "aws", "region": region, "accelerators": "A10G:1", "ports": 6006})
    live_whole_life(real, f"muster-test-{uuid.uuid4().hex}")
