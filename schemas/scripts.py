"""Inspects a script's text without running it."""

import re


def without_comments(script: str) -> str:
    """Removes comments, and keeps line numbers. A # after a quote on its line may be text, and is kept."""
    return re.sub(r"""(?m)^([^#'"\n]*[ \t])?#.*""", lambda found: found[1] or "", script)
