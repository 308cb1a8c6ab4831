"""Parses durations and sizes. Each must have passed the schema, or `is_duration`."""

import re

_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_AMOUNT = re.compile(r"([0-9.]+) ?([a-z]*)")
_NUMBER = r"[0-9]{1,9}(\.[0-9]{1,9})?"
_DURATION = re.compile(f"{_NUMBER}|({_NUMBER} ?(ms|[smhdSMHD]))+")


def is_duration(text: str) -> bool:
    """Whether the text is what the schema calls a duration."""
    return bool(_DURATION.fullmatch(text))


def is_size(text: str) -> bool:
    return bool(re.fullmatch(f"{_NUMBER}( ?[kmgtp](b|ib?)?)?", text.lower()))


def seconds(text: str, bare_unit: str = "s") -> float:
    return sum(float(amount) * _SECONDS[unit or bare_unit] for amount, unit in _AMOUNT.findall(text.lower()))


def gigabytes(text: str) -> float:
    """Converts a size to GB. Every unit is a power of 1024, and a bare number is in GB."""
    ((amount, unit),) = _AMOUNT.findall(text.lower())
    return float(amount) * 1024.0 ** ("kmgtp".index(unit[:1] or "g") - 2)
