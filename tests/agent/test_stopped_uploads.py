"""A stop that comes while a job's last checkpoint is still on its way to the bucket."""

import threading

import pytest

from muster.engine.agent import steps
from muster.engine.nodes import node_scripts
from tests.support.lab import eventually


@pytest.fixture
def record(agent):
    (agent.folder / "env").write_text("cd\n")
    (record := agent.folder / "cache/0/vfsMeta/bucket/ckpt").parent.mkdir(parents=True)
    record.write_text('{"Dirty": true}')
    return record


def stop_and_finish_uploads(agent, record):
    """Stops the job while the upload is pending, as `cancel` does, and returns its status once that is done."""
    stopped = agent.folder / "steps/run-1/stopped"
    remover = threading.Thread(target=lambda: eventually(stopped.exists) and record.unlink())
    remover.start()
    agent.node.call(steps.stop, "run-1", "cancelled")
    remover.join()
    agent.node.call(steps.finish_uploaded, "run-1")
    return agent.node.call(steps.status, "run-1")


def test_a_job_with_only_its_uploads_left_succeeds_once_they_are_done(agent, record):
    agent.node.upload_timeout = 120
    node_scripts.launch(agent.node, "run-1", "true", "", [])
    eventually((agent.folder / "steps/run-1/uploading").exists)
    assert agent.node.call(steps.status, "run-1").kind == "running"
    assert stop_and_finish_uploads(agent, record).ok


def test_a_job_that_exits_0_because_of_the_stop_stays_cancelled(agent, record):
    agent.node.upload_timeout = 120
    node_scripts.launch(agent.node, "run-1", "trap 'exit 0' TERM; touch ~/up; sleep 999 & wait", "", [])
    eventually((agent.home / "up").exists)
    assert stop_and_finish_uploads(agent, record).kind == "cancelled"


def test_a_job_whose_uploads_do_not_end_fails_and_names_them(agent, record):
    agent.node.upload_timeout = 0
    node_scripts.launch(agent.node, "run-1", "true", "", [])
    eventually(lambda: agent.node.call(steps.status, "run-1").code == 75)
    assert (agent.folder / "steps/run-1/log").read_text() == "Not uploaded after 0 seconds: s3://ckpt\n"
