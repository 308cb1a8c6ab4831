"""A call's output is told from the login shell's, wherever the chunks are cut."""

import io

from hypothesis import given
from hypothesis import strategies as st

from muster.engine.nodes.calls import Frame

BYTES = st.lists(st.sampled_from([b"\x1e", b"\x1emuster-", b"a", b"\n", b"\xff", b"007"])).map(b"".join)


@given(BYTES, BYTES, BYTES, st.integers(0, 255), st.integers(1, 40), st.booleans())
def test_only_the_calls_own_bytes_pass_and_only_all_of_them_give_a_status(before, own, after, status, size, trailing):
    out = io.BytesIO()
    frame = Frame(out.write, io.BytesIO().write, trailing=trailing)
    whole = b"%s%s%s%s%03d" % (before, frame.mark.encode(), own, frame.mark.encode(), status)
    frame.stderr(whole)
    for at in range(0, len(whole + after), size):
        assert (frame.status is None) == (at < len(whole))
        frame.stdout((whole + after)[at : at + size])
    assert (frame.status, out.getvalue()) == (status, own + after * trailing)
