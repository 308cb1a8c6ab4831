"""The spot example, preempted on the emulated AWS."""

import json
import shutil

import pytest

from tests.support.lab import eventually
from tests.support.mirror import CHECKOUT

pytestmark = pytest.mark.slow


def test_the_spot_example_goes_on_from_the_checkpoint_in_its_bucket(lab, aws):
    shutil.copytree(CHECKOUT / "examples/spot", lab.project, dirs_exist_ok=True)
    lab.write("muster.toml", f"[network]\nssh_proxy_command = {json.dumps(aws.proxy_command)}\n")
    lab.write(".env", "BUCKET=checkpoints\nEPOCHS=5\nSKYPILOT_TASK_ID=earlier\n")
    s3, checkpoint = aws.client("s3"), {"Bucket": "checkpoints", "Key": "earlier.json"}
    s3.create_bucket(Bucket="checkpoints")
    s3.put_object(**checkpoint, Body=b'{"epoch": 3, "weight": 5}')

    lab.run("apply", "spot.yaml", "-y", "--cloud", "aws", "--env-file", ".env")
    eventually(lambda: json.load(s3.get_object(**checkpoint)["Body"]) == {"epoch": 5, "weight": 2})
    lab.run("destroy", "spot", "-y")
    assert aws.alive() == [] and s3.head_object(**checkpoint)
