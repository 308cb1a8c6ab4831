"""A killed client's sync may reach the node in the middle of the next one."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from muster.schemas.diagnostics import MusterError
from tests.support.agent import PipedAgent
from tests.support.syncing import Project

pytestmark = pytest.mark.unit
MB = 1 << 20


@pytest.fixture
def project(tmp_path, monkeypatch):
    with PipedAgent(tmp_path) as agent:
        yield Project(agent, tmp_path, monkeypatch)


def is_overtaken(refusal):
    return "Another sync has overtaken this one." in refusal.diagnostics[0].detail


def test_of_two_syncs_from_one_record_only_the_first_to_begin_goes_on(project):
    project.write(kept="1")
    project.sync()
    (project.here / "kept").unlink()
    with project.reviewed() as (_, send_late):
        project.write(kept="1", added="1")
        with project.reviewed() as (_, send):
            assert [send(), send()] == [1, 1]  # as after a drop
        with pytest.raises(MusterError) as refused:
            send_late()
    assert (is_overtaken(refused.value), project.differing()) == (True, [])


def test_a_whole_sync_that_arrives_again_after_a_later_one_changes_nothing(project):
    project.write(f="first")
    with project.reviewed() as (_, send):
        send()
        project.write(f="second")
        project.sync()
        with pytest.raises(MusterError) as refused:
            send()
    assert (is_overtaken(refused.value), project.differing()) == (True, [])


def test_a_stalled_sync_is_taken_over_and_spoils_no_file_when_it_wakes_up(project):
    has_stalled, wakes_up = threading.Event(), threading.Event()

    def stall():
        if project.sent > 5 * MB:
            project.on_read = lambda: None
            has_stalled.set()
            wakes_up.wait()

    project.write(**{f"f{number}": random.Random(number).randbytes(MB) for number in range(8)})
    project.on_read = stall
    with ThreadPoolExecutor() as pool:
        try:
            stalled = pool.submit(project.sync)
            assert has_stalled.wait(60)
            project.write(**{f"f{number}": "second" for number in range(8)})
            project.sync()
        finally:
            wakes_up.set()
    assert (is_overtaken(stalled.exception()), project.differing()) == (True, [])
