"""What can be told from a script's text, without running it."""

import re


def without_comments(script: str) -> str:
    """Every line stays in its place. A # after a quote on its line may be text, and is kept."""
    return re.sub(r"""(?m)^([^#'"\n]*[ \t])?#.*""", lambda found: found[1] or "", script)
