"""A stop that comes while a job's last checkpoint is still on its way to the bucket."""

import shlex
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.lab import eventually


@pytest.mark.parametrize(
    ("script", "sign", "expected"),
    [
        ("true", "steps/run-1/uploading", "exited 0"),
        ("trap 'exit 0' TERM; touch ~/up; sleep 999 & wait", "up", "cancelled"),
    ],
    ids=["it had exited", "it exits 0 because of the stop"],
)
def test_a_job_with_only_its_uploads_left_succeeds_once_they_are_done(
    call, tmp_path, monkeypatch, script, sign, expected
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (record := tmp_path / "cache/0/vfsMeta/bucket/ckpt").parent.mkdir(parents=True)
    record.write_text('{"Dirty": true}')
    no_login = 'in_login() { bash "$2"; }'  # an interactive shell would take the terminal of whoever runs the tests
    assert call("in_turn", no_login, shlex.join(["launch", "run-1", script, "", "", "120"])) == (0, "")
    eventually((tmp_path / sign).exists)
    with ThreadPoolExecutor() as pool:
        pool.submit(call, "stop_step", "run-1", "cancelled")
        eventually((tmp_path / "steps/run-1/stopped").exists)
        record.unlink()
    assert call("in_turn", "finish_uploaded run-1", "step_status run-1 >&2")[1].startswith(expected)
