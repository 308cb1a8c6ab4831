"""Which GPUs a submitted job gets."""

from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.engine.agent.placement import Gpus, Host

pytestmark = pytest.mark.unit

HOSTS = [Host("a", "", 2), Host("b", "", 2)]


def placed(*wanted):
    gpus, found = Gpus(), []
    for share, count in wanted:
        seats = gpus.find(HOSTS, count, share)
        gpus.take(seats or [], share)
        found.append(seats and [(seat.host, seat.devices) for seat in seats])
    return found


def test_small_jobs_leave_whole_gpus_and_whole_nodes_free():
    assert placed((0.5, 1), (1, 1), (0.5, 1), (2, 1), (0.1, 1), (0, 2)) == [
        [("a", [0])],
        [("a", [1])],
        [("a", [0])],
        [("b", [0, 1])],
        None,
        [("a", []), ("b", [])],
    ]


def test_ten_tenths_make_one_gpu():
    assert placed(*[(0.1, 1)] * 11)[-2:] == [[("a", [0])], [("a", [1])]]


@given(st.lists(st.tuples(st.sampled_from(["0.1", "0.25", "0.3", "0.5", "1", "2"]), st.integers(1, 2)), max_size=20))
def test_no_gpu_is_given_out_more_than_once(wanted):
    taken = Counter()
    for (share, count), seats in zip(wanted, placed(*((float(share), count) for share, count in wanted)), strict=True):
        assert seats is None or len(dict(seats)) == count
        for host, devices in seats or ():
            assert len(set(devices)) == max(1, int(Fraction(share)))
            taken.update({(host, device): min(1, Fraction(share)) for device in devices})
    assert max(taken.values(), default=0) <= 1
