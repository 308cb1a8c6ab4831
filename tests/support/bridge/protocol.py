"""Pulumi's messages, without the rest of its SDK, whose import would double the time that the plugin takes to start."""

import importlib
import importlib.util
import sys
import types

_SDK = importlib.util.find_spec("pulumi").submodule_search_locations[0]
_package = sys.modules["pulumi_messages"] = types.ModuleType("pulumi_messages")
_package.__path__ = [f"{_SDK}/runtime/proto"]

pb = importlib.import_module("pulumi_messages.provider_pb2")
plugin_pb2 = importlib.import_module("pulumi_messages.plugin_pb2")
UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"
"""Pulumi's "known after apply"."""
