"""Asks a node what lies at the paths that muster is about to write."""

import dataclasses
import math
from typing import Generic, TypeVar

from muster.engine.agent import inspecting
from muster.engine.agent.inspecting import Inspection, Query
from muster.engine.agent.messages import Request, encode, request
from muster.engine.agent.pieces import Range
from muster.engine.nodes.node import Node
from muster.engine.nodes.sources import Source

T = TypeVar("T")

_LARGEST_INLINE = 1 << 12


class SharedArgument(Generic[T]):
    """A value that many nodes get. A large one is encoded once, and crosses the wide network once."""

    def __init__(self, value: T) -> None:
        encoded = encode(value)
        self.value, self._source = value, Source.of_bytes(encoded) if len(encoded) > _LARGEST_INLINE else None

    @property
    def is_inline(self) -> bool:
        return self._source is None

    def for_node(self, node: Node) -> T | Range:
        return node.offer(self._source) if self._source else self.value


def inspect(node: Node, query: SharedArgument[Query]) -> Inspection:
    seen = node.call(inspecting.inspect, query.for_node(node))
    # A static host had no image: what was there before muster is its owner's.
    return dataclasses.replace(seen, first_login=-math.inf) if node.capabilities.is_shared else seen


def request_for(query: SharedArgument[Query]) -> Request | None:
    """Returns the request that `inspect` makes of any node, unless the query is too large to be part of one."""
    return request(inspecting.inspect, query.value) if query.is_inline else None
