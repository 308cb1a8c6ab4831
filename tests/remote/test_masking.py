import itertools

from hypothesis import given
from hypothesis import strategies as st

from muster.engine.remote.masking import LONGEST_LINE, LineSplitter, Masker


def lines_of(*chunks, secrets=()):
    lines = []
    splitter = LineSplitter(Masker(secrets), lambda text, transient: lines.append((text, transient)))
    for chunk in chunks:
        splitter.feed(chunk)
    splitter.finish()
    return lines


WORDS = st.text("ab\n", min_size=1, max_size=4).map(str.encode)


@given(st.lists(WORDS, min_size=1, max_size=3), st.lists(WORDS, max_size=12))
def test_masking_does_not_depend_on_where_chunks_are_cut(secrets, chunks):
    masker = Masker(secrets)
    streamed = b"".join(map(masker.feed, chunks)) + masker.finish()
    assert streamed.decode() == Masker(secrets).text(b"".join(chunks))
    assert not any(secret.strip() and secret.strip() in streamed for secret in secrets)


def test_a_secret_of_several_lines_is_masked_when_refolded():
    assert lines_of(b"first-line second-line\n", secrets=[b"first-line\nsecond-line\n"]) == [("*** ***", False)]


def test_a_progress_bar_shows_as_it_goes_and_ends_as_a_line():
    assert lines_of(b"\r1%", b"\r2%", b"\r3%\r", b"\ndone") == [
        *(("1%", True), ("2%", True), ("3%", True)),
        *(("3%", False), ("done", False)),
    ]


def test_bytes_that_are_not_text_and_characters_cut_in_two():
    assert lines_of(b"\xff \xc3", b"\xa9\n\n") == [("\ufffd \u00e9", False), ("", False)]


def test_an_endless_line_is_passed_on_in_bounded_pieces():
    pieces = [len(text) for text, _ in lines_of(*itertools.repeat(b"x" * (1 << 20), 12))]
    assert sum(pieces) == 12 << 20
    assert max(pieces) <= LONGEST_LINE + (1 << 20)
