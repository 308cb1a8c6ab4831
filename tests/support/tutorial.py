"""The code blocks of the tutorial."""

import re
from typing import NamedTuple

from tests.support.mirror import CHECKOUT


class Step(NamedTuple):
    commands: str
    output: str  # of the `text` block that follows, if any; a first line of "..." stands for earlier lines


def tutorial_steps():
    steps = []
    for language, text in re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", (CHECKOUT / "docs/tutorial.md").read_text()):
        assert language in ("sh", "text"), f"no test would run this block:\n{text}"
        if language == "sh":
            steps.append(Step(text, ""))
        else:
            steps[-1] = steps[-1]._replace(output=text)
    return steps
