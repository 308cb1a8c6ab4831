"""Parses durations and sizes that have passed the schema."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AMOUNT = re.compile(r"([0-9.]+) ?([a-z]*)")


def seconds(text: str, bare_unit: str = "s") -> float:
    return sum(float(amount) * _SECONDS[unit or bare_unit] for amount, unit in _AMOUNT.findall(text.lower()))


def gigabytes(text: str) -> float:
    """Converts a size to GB. Every unit is a power of 1024, and a bare number is in GB."""
    ((amount, unit),) = _AMOUNT.findall(text.lower())
    return float(amount) * 1024.0 ** ("kmgtp".index(unit[:1] or "g") - 2)
