"""Finds the blocks of a large file that a node has already, so that only the others are sent.

In a sync's source, such a file starts at a multiple of BLOCK, and its blocks' hashes follow at the next one.
"""

from __future__ import annotations

import hashlib
import os
from dataclasses import dataclass, field
from typing import Iterator

from . import context
from .pieces import PIECE, Range

BLOCK = PIECE
LARGE = 4 * BLOCK
HASH_SIZE = 16
_HASHES_AT_ONCE = 256  # the client reads that many blocks for one answer


def hash_of(block: bytes) -> bytes:
    return hashlib.sha256(block).digest()[:HASH_SIZE]


def count_in(size: int) -> int:
    return -(-size // BLOCK)


def hashes_of(content: Range) -> Iterator[Range]:
    """Yields the ranges that hold the hashes of a file's blocks."""
    count = count_in(content.size)
    for first in range(0, count, _HASHES_AT_ONCE):
        yield content.part(count * BLOCK + first * HASH_SIZE, min(_HASHES_AT_ONCE, count - first) * HASH_SIZE)


@dataclass
class Recipe:
    """Where each block of a file comes from, by its offset."""

    missing: list[int] = field(default_factory=list)
    staged: list[int] = field(default_factory=list)  # an earlier call has written them
    copied: dict[int, int] = field(default_factory=dict)  # their offsets in the basis


def match(size: int, hashes: bytes, staged: int | None, basis: int) -> Recipe:
    """Looks for each block in two open files. In the basis, it may be as far from the start or as far from the end."""
    recipe = Recipe()
    shifts = list(dict.fromkeys([0, os.fstat(basis).st_size - size]))
    for number, at in enumerate(range(0, size, BLOCK)):
        context.require_caller()
        wanted, length = hashes[number * HASH_SIZE : (number + 1) * HASH_SIZE], min(BLOCK, size - at)
        if staged is not None and _holds(staged, at, length, wanted):
            recipe.staged.append(at)
            continue
        shift = next((shift for shift in shifts if _holds(basis, at + shift, length, wanted)), None)
        if shift is None:
            recipe.missing.append(at)
        else:
            recipe.copied[at] = at + shift
            shifts.sort(key=shift.__ne__)  # the next block is most likely beside this one
    return recipe


def _holds(descriptor: int, at: int, length: int, wanted: bytes) -> bool:
    return at >= 0 and len(block := os.pread(descriptor, length, at)) == length and hash_of(block) == wanted
