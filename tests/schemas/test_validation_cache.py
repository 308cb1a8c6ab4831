"""The cache of values that passed their schema saves time, and never changes a result."""

import hashlib
import shutil
from pathlib import Path

import pytest

from muster.schemas import schema_errors, validation
from tests.support.specs import diagnostics_of

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("here")]
VALID, INVALID = "num_nodes: 1\nsecrets: {TOKEN: hunter2}", "num_nodes: true\nsecrets: {TOKEN: hunter2}"
HASH_BYTES = hashlib.sha256().digest_size


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/muster/validated/hashes"


@pytest.fixture
def checked(monkeypatch):
    """The values that jsonschema was given."""
    values, real = [], schema_errors.schema_errors
    monkeypatch.setattr(schema_errors, "schema_errors", lambda value, name: values.append(value) or real(value, name))
    return values


def summaries_in_a_new_process(text):
    validation._passed.cache_clear()
    return [found.summary for found in diagnostics_of(text)]


def results():
    return [summaries_in_a_new_process(text) for text in (VALID, INVALID, VALID, INVALID)]


EXPECTED = [[], ["Invalid value"], [], ["Invalid value"]]


def test_only_a_pass_is_stored_and_only_as_a_hash(cache, checked):
    assert results() == EXPECTED
    assert [repr(value["num_nodes"]) for value in checked] == ["1", "True", "True"]
    assert [path.stat().st_size for path in cache.parent.iterdir()] == [HASH_BYTES]
    assert cache.parent.stat().st_mode & 0o077 == 0


def test_a_pass_holds_for_no_other_schema(cache):
    Path("muster.toml").write_text('cloud = "local"')
    assert [found.summary for found in diagnostics_of("cloud: local")] == ["Unknown key"]


@pytest.mark.parametrize("name", ["task.schema.json", "ray.schema.json", "settings.schema.json", "schema_errors.py"])
def test_a_changed_schema_or_validator_checks_again(name, cache, checked, here, monkeypatch):
    diagnostics_of(VALID)
    for schema in validation.SCHEMAS.glob("*schema*"):
        shutil.copy(schema, here)
    with (here / name).open("a") as stream:
        stream.write("\n")
    monkeypatch.setattr(validation, "SCHEMAS", here)
    monkeypatch.setattr(validation, "_validator_version", validation._validator_version.__wrapped__)
    diagnostics_of(VALID)
    assert len(checked) == 2


@pytest.mark.parametrize("size", [0, 7, validation.MAX_CACHE_BYTES - 1, 2 * validation.MAX_CACHE_BYTES])
def test_a_damaged_or_full_cache_recovers_within_its_limit(size, cache, checked):
    cache.parent.mkdir(parents=True)
    cache.write_bytes(b"\xff" * size)
    assert results() == EXPECTED
    assert len(checked) == 3 and cache.stat().st_size <= validation.MAX_CACHE_BYTES


def test_a_cache_that_cannot_be_opened_only_costs_time(cache, checked):
    cache.mkdir(parents=True)
    assert results() == EXPECTED
    shutil.rmtree(cache.parent)
    cache.parent.touch()
    assert results() == EXPECTED
    assert len(checked) == 8


def test_a_full_disk_only_costs_time(cache):
    cache.parent.mkdir(parents=True)
    cache.symlink_to("/dev/full")
    assert results() == EXPECTED
