"""Plan and apply for ML clusters. The names below are the whole public API; see docs/python.md."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from muster.engine.api import MusterError, apply, load, plan

__all__ = ["MusterError", "apply", "load", "plan"]


def __getattr__(name: str) -> object:
    # Lazy, because helper processes import parts of this package and need none of the engine.
    if name in __all__:
        return getattr(importlib.import_module("muster.engine.api"), name)
    raise AttributeError(f"module 'muster' has no attribute {name!r}")
