"""destroy --purge forgets nothing for a failure that may pass, and what it forgets can still be destroyed."""

import sys

import pytest
from botocore.config import Config

from muster.engine.apply.purge import is_hopeless
from muster.engine.cli import commands
from muster.stacks.aws import errors, session
from muster.stacks.gcp import errors as gcp_errors

PURGE = ("destroy", "train", "-y", "--purge")


@pytest.mark.unit
@pytest.mark.parametrize(
    ("classify", "message", "hopeless"),
    [
        (errors.classify, "No valid credential sources found", False),
        (errors.classify, "operation error EC2: TerminateInstances, api error RequestExpired: It has expired", False),
        (errors.classify, "operation error EC2: DeleteKeyPair, https response error StatusCode: 502", False),
        (errors.classify, "dial tcp: connect: network is unreachable", False),
        (errors.classify, "api error RequestLimitExceeded: Request limit exceeded.", False),
        (errors.classify, "api error OperationNotPermitted: The instance may not be terminated.", True),
        (gcp_errors.classify, 'oauth2: "invalid_grant" "reauth related error"', False),
        (gcp_errors.classify, "googleapi: Error 401: Request had invalid authentication credentials.", False),
        (gcp_errors.classify, "googleapi: Error 400: Resource cannot be deleted if it's protected", True),
    ],
)
def test_only_a_refusal_that_will_stand_is_hopeless(classify, message, hopeless):
    assert is_hopeless(classify(message)) == hopeless


@pytest.mark.slow
def test_only_a_lasting_refusal_purges_and_the_machine_can_be_destroyed_later(lab, aws, monkeypatch, capsys):
    began = aws.inventory()
    aws.spec({"cpus": 2})
    lab.apply()
    signed_out = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    assert "No AWS credentials" in lab.run(*PURGE, env=signed_out, code=1).err

    def purge_without_retries(**env):
        with monkeypatch.context() as patch:
            for name, value in (lab.env | {"TEST_LAB": ""} | env).items():
                patch.setenv(name, value)
            patch.setattr(session, "_CONFIG", Config(retries={"total_max_attempts": 1}))
            patch.setattr(sys, "argv", ["muster", *PURGE])
            patch.chdir(lab.project)
            assert commands.run() == 1
        assert "Nothing was forgotten" in capsys.readouterr().err

    purge_without_retries(AWS_ENDPOINT_URL="http://127.0.0.1:9", NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    for status, code in ((503, "RequestLimitExceeded"), (502, "BadGateway"), (400, "RequestExpired")):
        aws.fail("DescribeInstances", status, code, times=1)
        purge_without_retries()
    assert lab.status()["nodes"][0]["power"] == "running"

    aws.fail("DescribeInstances", 403, "UnauthorizedOperation")
    said = lab.run(*PURGE).err
    assert lab.json("status")["clusters"] == [] and len(aws.alive()) == 1
    (purged,) = lab.json("status", "--all")["clusters"]
    assert purged["standing"] == "purged" and purged["destroy_command"] in said
    later = (*purged["destroy_command"].split()[1:], "-y")
    assert "the last copy" in lab.run(*later, "--purge", code=1).err

    aws.faults.clear()
    lab.run(*later)
    assert aws.inventory() == began and lab.json("status", "--all")["clusters"] == []
