"""Importing this imports Invoke, which Fabric builds on, without `unittest.mock`.

Invoke wants that only for its own test double, and it brings asyncio and ssl: a tenth of an edit's start-up.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_MOCK = "unittest.mock"


def _deferred_mock(*arguments: Any, **keywords: Any) -> Any:
    return importlib.import_module(_MOCK).Mock(*arguments, **keywords)


def _import_invoke() -> None:
    stand_in = ModuleType(_MOCK)
    vars(stand_in)["Mock"] = _deferred_mock
    sys.modules.setdefault(_MOCK, stand_in)
    try:
        importlib.import_module("invoke")
    except ImportError:  # it wants more than `Mock`, and Fabric will import it in full
        pass
    finally:
        if sys.modules[_MOCK] is stand_in:
            del sys.modules[_MOCK]


_import_invoke()
