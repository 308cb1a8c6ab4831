"""The readiness check that a host repeats by itself, with no client attached."""

import pytest

from muster.engine.agent import commands
from muster.schemas.diagnostics import MusterError

COUNT = "echo >>~/tries; tries=$(wc -l <~/tries)"


def test_a_check_is_repeated_until_it_passes(agent):
    agent.node.call(commands.await_passing, f"{COUNT}; ((tries >= 3))", "it", 120, 0.01, 0)
    assert len((agent.home / "tries").read_text()) == 3


def test_a_check_that_must_stay_up_has_to_pass_twice_in_a_row(agent):
    script = f"{COUNT}; ((tries % 2 || tries > 4))"
    agent.node.call(commands.await_passing, script, "it", 120, 0.01, 0.001)
    assert len((agent.home / "tries").read_text()) == 6


@pytest.mark.parametrize(("script", "said"), [("false", "did not pass"), ("true", "did not stay up for 600 s")])
def test_the_timeout_says_what_was_missing(agent, script, said):
    with pytest.raises(MusterError, match=f"it {said} within 0.1 s"):
        agent.node.call(commands.await_passing, script, "it", 0.1, 0.01, 600)
