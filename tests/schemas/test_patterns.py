"""Matching a whole folder at once gives what matching its names one by one gives."""

import random

import pytest

from muster.schemas.patterns import Patterns

pytestmark = pytest.mark.unit
PIECES = [*"ab.é*?/!\\[] ", "ab", "**", "[ab]", "[!a]", "[a-b]", "[[:alpha:]]"]
NAMES = ["a", "b", "ab", "ba", "aab", "a.b", ".a", "é", "éa", "*", "[", "!a", "a ", "]"]


@pytest.mark.parametrize("prefix", ["", "a/", "ab/b/"])
@pytest.mark.parametrize("is_folder", [False, True])
def test_a_folder_matches_as_its_names_do_one_by_one(prefix, is_folder):
    rng = random.Random(f"{prefix} {is_folder}")
    for _ in range(300):
        lines = ["".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        patterns = Patterns(lines)
        one_by_one = {name: patterns.match(prefix + name, is_folder) for name in NAMES}
        together = patterns.match_names(prefix, NAMES, NAMES if is_folder else ())
        assert together == {name: verdict for name, verdict in one_by_one.items() if verdict is not None}, lines
