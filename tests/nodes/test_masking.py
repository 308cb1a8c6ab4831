"""Secrets are masked in a script's output, however it is cut or quoted."""

import base64
import itertools
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.engine.nodes.masking import LONGEST_LINE, LineSplitter, Masker

pytestmark = pytest.mark.unit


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


PRINTERS = r"""
(set -x; : "$S"; copy=$S; : "Bearer $S") 2>&1
export -p | grep -A9 '^declare -x S=' | grep -v '^declare -x [^S]\|^declare -x S[^=]'
declare -p S; printf '%q\n' "$S" "x$S"; echo "${S@Q}"; set | grep -a '^S='
printf %s "$S" | base64; echo "$S" | base64 -w0; echo
"$PYTHON" -c '
import base64, json, os, shlex, urllib.parse as url
s = os.environ["S"]
print(json.dumps({"k": s}), json.dumps(s, ensure_ascii=False), [s], [s + chr(34)], os.fsencode(s), shlex.quote(s))
print(url.quote(s), url.quote(s, ""), url.urlencode({"k": s}))'
(set -x; : "$("$PYTHON" -c 'import json, os; print(json.dumps(os.environ["S"]))')") 2>&1
"""


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
@pytest.mark.parametrize(
    "secret", ["zq'zq$zq\"zq", "zq\\zq`zq !zq/&=~zq", "zq'\nzq\"\tzq\x1bzq\n", "#zq\u00e9zq'zq,{zq}", "zq/zq+zq=" * 12]
)
def test_a_secret_is_masked_however_bash_and_python_quote_it(secret, locale):
    env = {"S": secret, "LC_ALL": locale, "PYTHON": sys.executable, "PYTHONUTF8": "1", "PATH": "/usr/bin:/bin"}
    printed = subprocess.run(["bash", "-c", PRINTERS], env=env, capture_output=True, check=True)
    masked = Masker([secret.encode()]).text(printed.stdout)
    assert "zq" not in masked and base64.b64encode(secret.encode())[:8].decode() not in masked, masked
    assert "declare -x S=" in masked


@pytest.mark.parametrize("user", [b"a", b"ab", b"abc"])
def test_a_secret_is_masked_inside_a_basic_login(user):
    masked = Masker([b"made-up-password"]).text(base64.b64encode(user + b":made-up-password"))
    assert re.fullmatch(r"\w{3,6}\*\*\*\w?=*", masked)


def test_the_password_of_a_url_is_masked_by_itself():
    assert Masker([b"postgres://app:made-up-password@db/x"]).text(b"app, made-up-password") == "app, ***"
