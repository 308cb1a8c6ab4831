"""GitHub's rate limits, which answer with the same status as a missing permission."""

import contextlib
import time

import pytest
from msgspec.structs import replace

from muster.engine.ci.github import GitHub, Refused, retried
from tests.support.github.api import REPOSITORY, Server, reply

pytestmark = pytest.mark.unit
SPENT = {"X-RateLimit-Remaining": "0"}


def pauses_before_success(refusal):
    answers, pauses = [refusal, reply([])], []
    with contextlib.closing(Server(lambda *_: answers.pop(0))) as server:
        hub = GitHub(server.url, REPOSITORY, "token")
        assert replace(retried, sleep=pauses.append)(hub.comments, 1) == []
    return pauses


@pytest.mark.parametrize(
    ("refusal", "seconds"),
    [
        (reply({}, 429, {"Retry-After": "30"}), 30),
        (reply({}, 403, SPENT | {"X-RateLimit-Reset": "1"}), 0),
        (reply({"message": "You have exceeded a secondary rate limit."}, 403), 60),
    ],
)
def test_a_short_limit_is_waited_out(refusal, seconds):
    assert pauses_before_success(refusal) == [seconds + 0.5]


def test_a_long_limit_is_not_called_a_missing_permission():
    with pytest.raises(Refused) as raised:
        pauses_before_success(reply({}, 403, SPENT | {"X-RateLimit-Reset": int(time.time()) + 3000}))
    assert raised.value.diagnostics[0].fix == "Run the job again later."
