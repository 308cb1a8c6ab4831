"""Tells which GPU a site's own word stands for, such as a node's label or a GRES type."""

import re
from collections.abc import Sequence

from muster.schemas.accelerators import NAMES


def is_model(value: str, name: str) -> bool:
    """Whether the word is that GPU. A plain name covers its variants, and none covers a slice of a GPU."""
    words = _words(value)
    if "A100" in words and "80GB" not in words:
        words.add("40GB")
    if {"NVLINK", "HBM3"} & words:
        words.add("SXM")
    return _words(name) <= words and "MIG" not in words and not re.search(r"\dg\.\d+gb", value)


def best_name(values: Sequence[str]) -> str | None:
    """Returns the name by which a spec best asks for the GPU that these words describe."""
    names = [n for n in NAMES if any(is_model(value, n) for value in values) and not n.endswith(("-SXM", "-40GB"))]
    return max(names, key=lambda name: len(_words(name)), default=None)


def _words(text: str) -> set[str]:
    return set(re.findall(r"RTX|PRO|SXM|[A-Z0-9]+", text.upper())) - {"SERVER"}
