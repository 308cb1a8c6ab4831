"""Frames are told from a login's noise, wherever the stream is cut into chunks."""

import gc
import threading
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.engine.agent import ticker
from muster.engine.agent.caller import Caller
from muster.engine.agent.messages import decode, encode
from muster.engine.agent.pieces import PIECE, Range
from muster.engine.agent.wire import Kind, Link, frame

pytestmark = pytest.mark.unit
NOISE = st.lists(st.sampled_from([b"\x1e", b"\x1e\xffm", b"a", b"\n", b"\0"])).map(b"".join)
PAYLOADS = st.one_of(st.binary(max_size=40), st.just(frame(Kind.DONE, 1, b"inner")))


class Chunks:
    def __init__(self, data, size):
        self._chunks = (data[at : at + size] for at in range(0, len(data), size))

    def read(self):
        return next(self._chunks, b"")

    def close(self):
        pass


def frames_in(data, size):
    found, closed = [], threading.Event()
    link = Link(Chunks(data, size), lambda kind, call, payload: found.append(payload), closed.set)
    link.start()
    assert closed.wait(60)
    return found, link.noise


@given(st.lists(st.tuples(NOISE, PAYLOADS), min_size=1, max_size=4), NOISE, st.integers(1, 60))
def test_each_frame_arrives_whole_and_one_that_was_cut_short_not_at_all(parts, last_noise, size):
    data = b"".join(noise + frame(Kind.OUTPUT, 1, payload) for noise, payload in parts)
    payloads = [payload for _, payload in parts]
    assert frames_in(data + last_noise, size)[0] == payloads
    assert frames_in(last_noise, size) == ([], last_noise)
    assert frames_in(data[:-1], size)[0] == payloads[:-1]


def test_a_closed_link_lets_go_of_its_stream_without_the_collector():
    stream, freed = Chunks(b"", 1), threading.Event()
    weakref.finalize(stream, freed.set)
    gc.disable()
    try:
        Caller(stream)
        del stream
        assert freed.wait(20)
    finally:
        gc.enable()


def test_a_tick_that_fails_does_not_end_the_others():
    failures, ticked = [OSError()], threading.Event()

    def failing():
        if failures:
            raise failures.pop()
        return False

    ticker.watch(failing)
    ticker.watch(lambda: bool(failures or ticked.set()))
    assert ticked.wait(20)


def test_values_come_back_as_they_went():
    value = [None, 1.5, "é\udcff", bytes(range(256)), {"": [Range("a b", 1, 2)]}]
    assert decode(encode(value)) == value
    with pytest.raises(TypeError, match="set cannot be sent"):
        encode({1})


def test_ranges_that_overlap_share_their_pieces():
    whole = Range("a b", 0, 3 * PIECE)
    part = [Range.of_key(key) for key in whole.part(5, 2 * PIECE).keys()]  # noqa: SIM118
    assert part == [whole.part(5, PIECE - 5), whole.part(PIECE, PIECE), whole.part(2 * PIECE, 5)]
