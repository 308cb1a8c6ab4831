"""Fingerprints depend on what is stored, and on no Python name."""

import msgspec
import pytest

from muster.engine.state.fingerprints import fingerprint
from muster.schemas.spec import Value

pytestmark = pytest.mark.unit


class Before(Value, frozen=True):
    wait: int = 0


class Renamed(Value, frozen=True):
    timeout: int = msgspec.field(default=0, name="wait")


class StoredOtherwise(Value, frozen=True):
    wait: int = msgspec.field(default=0, name="timeout")


def test_a_field_that_is_renamed_in_python_keeps_its_fingerprint():
    assert fingerprint([Renamed(5)]) == fingerprint([Before(5)]) == fingerprint([{"wait": 5}])
    assert fingerprint(StoredOtherwise(5)) != fingerprint(Before(5))
