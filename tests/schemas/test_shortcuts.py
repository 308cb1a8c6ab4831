"""Each quick judgement agrees with the library that it spares."""

import random

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.schemas.json_schemas import surely_meets
from muster.schemas.patterns import Patterns
from muster.schemas.schema_errors import mistakes_in
from tests.cli.test_damaged_input import SPECS, reshaped
from tests.support.mirror import CHECKOUT


@pytest.mark.parametrize(
    "path", [*SPECS, *sorted(CHECKOUT.glob("examples/[hprst]*/*.yaml"))], ids=lambda path: path.stem
)
def test_a_spec_surely_meets_its_schema_only_if_jsonschema_finds_no_mistake(path):
    seed, rng = yaml.safe_load(path.read_text()), random.Random(1)
    schema = "ray.schema.json" if "provider" in seed else "task.schema.json"
    assert surely_meets(seed, schema)
    damaged = [reshaped(seed, rng) for _ in range(60)]
    accepted = [data for data in damaged if surely_meets(data, schema)]
    assert len(accepted) < len(damaged)
    assert [mistake for data in accepted for mistake in mistakes_in(data, schema)] == []


PIECES = [
    "a",
    "b",
    "ab",
    ".",
    "é",
    "*",
    "**",
    "?",
    "/",
    "!",
    "\\",
    "[ab]",
    "[!a]",
    "[a-b]",
    "[",
    "]",
    "[[:alpha:]]",
    " ",
]
LINES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
NAMES = ["a", "b", "ab", "ba", "aab", "a.b", ".a", "é", "éa", "*", "[", "!a", "a ", "]"]


@settings(max_examples=1000)
@given(st.lists(LINES, min_size=1, max_size=3), st.sampled_from(["", "a/", "ab/b/"]), st.booleans())
def test_a_folders_verdicts_are_those_of_its_names_one_by_one(lines, prefix, is_folder):
    patterns = Patterns(lines)
    one_by_one = {name: patterns.verdict(prefix + name, is_folder) for name in NAMES}
    together = patterns.verdicts(prefix, NAMES, NAMES * is_folder)
    assert together == {name: verdict for name, verdict in one_by_one.items() if verdict is not None}
