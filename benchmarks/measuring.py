"""Times whole processes in turn, and prints medians, spread and ratios."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks import launcher
from tests.support.lab import Lab


@contextlib.contextmanager
def new_lab():
    with tempfile.TemporaryDirectory(prefix="bench-") as folder, contextlib.closing(Lab(Path(folder))) as lab:
        yield lab


@dataclass
class Side:
    """One command. `before` and `check`, which is given its output, are not timed."""

    name: str
    words: list
    lab: Lab
    before: Callable[[], object] = lambda: None
    check: Callable[[str], bool] = lambda output: True
    env: dict = field(default_factory=dict)
    cwd: Path | None = None
    meanwhile: Callable[[subprocess.Popen], object] = lambda launcher: None
    seconds: list = field(default_factory=list)
    megabytes: float = 0.0  # the peak of its largest process

    @property
    def median(self):
        return statistics.median(self.seconds)

    def run(self):
        self.before()
        with tempfile.TemporaryFile("w+", errors="replace") as output, tempfile.NamedTemporaryFile("r") as report:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            words = [sys.executable, "-IS", launcher.__file__, report.name, *self.words]
            process = subprocess.Popen(words, cwd=self.cwd or self.lab.project, env=self.lab.env | self.env, **streams)
            self.meanwhile(process)
            process.wait()
            output.seek(0)
            said, figures = output.read(), report.read()
        if process.returncode or not self.check(said):
            raise RuntimeError(f"{self.name} did not do its work:\n{said[-3000:]}")
        seconds, kilobytes = map(float, figures.split())
        self.seconds.append(seconds)
        self.megabytes = max(self.megabytes, kilobytes / 1024)


def compare(title, sides, rounds, warm_up=True):
    """The sides take turns, so that whatever else the machine does falls on all alike."""
    rounds = int(os.environ.get("BENCH_ROUNDS", rounds))
    print(f"\n{title}", flush=True)
    for _ in range(rounds + warm_up):
        for side in sides:
            side.run()
    for side in sides:
        del side.seconds[:warm_up]
        spread = f"{min(side.seconds):.3f} to {max(side.seconds):.3f}, {rounds} runs"
        print(f"  {side.name:44}{side.median:8.3f} s  ({spread}; {side.megabytes:.0f} MB)", flush=True)


def goal(label, value, *, at_most=float("inf"), at_least=0.0):
    bound = f"at least {at_least:g}" if at_least else f"at most {at_most:g}"
    print(f"  {label}: {value:.2f}, goal {bound}: {'met' if at_least <= value <= at_most else 'MISSED'}", flush=True)
