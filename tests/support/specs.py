"""Loads a spec from its text, in the current folder."""

from pathlib import Path

import muster
from muster.schemas.loader import load_specs
from muster.schemas.spec import Overrides


def spec_of(text, **overrides):
    Path("train.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return muster.load("train.yaml", **overrides)[0].spec


def diagnostics_of(text):
    Path("train.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_specs([Path("train.yaml")], Overrides())[1]
