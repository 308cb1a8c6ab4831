"""Further jobs: a submit beside an edit and apply, the gap between two jobs on one GPU, and a long history."""

import statistics
import time

from msgspec.structs import replace

from benchmarks.editing import RUN, Job
from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import APPLY, home_of, nodes_of, write_small_files
from muster.engine.state.ledger import Ledger
from muster.engine.state.store import Store
from tests.support.lab import MUSTER, eventually, read_until

SUBMIT = ["submit", "train", "--", *RUN.split()]
TRIALS = 21


def until_first_line(lab, job, words):
    job.edit()
    began = time.monotonic()
    process = lab.start(*words, bufsize=0)
    line = read_until(process, "[rank 0] ")
    seconds = time.monotonic() - began
    lab.finish(process)
    assert job.was_shown(line)
    return seconds


def beside_an_apply(files, rounds=11):
    with new_lab() as lab:
        job = Job(lab, 1, files)
        first = until_first_line(lab, job, SUBMIT)
        pairs = [[until_first_line(lab, job, words) for words in (SUBMIT, APPLY[1:])] for _ in range(rounds)]
    print(f"\nEdit one file of {files:,}, and see the first line of output. The node's first submit took {first:.3f} s")
    ours, applied = zip(*pairs, strict=True)
    for name, seconds in (("submit", ours), ("apply", applied)):
        print(
            f"  {name:44}{statistics.median(seconds):8.3f} s  ({min(seconds):.3f} to {max(seconds):.3f}, {rounds} runs)"
        )
    goal("times an edit and apply", statistics.median(ours) / statistics.median(applied), at_most=1)


def handing_over(rank, files):
    """Times the gap from one script's last line to the next one's first, on the head or on another node."""
    with new_lab() as lab:
        write_small_files(lab.project / "work", files)
        lab.spec(resources={"cloud": "local", "accelerators": "T4:1"}, num_nodes=rank + 1, workdir="work")
        lab.apply()
        hold = ["submit", "train", "--gpus", "1", "-d", "--", "bash", "-c"]
        for held in range(rank + 1):
            lab.run(*hold, f"until [ -e ~/go-{held} ]; do sleep 0.3; done")
        for _ in range(TRIALS):
            lab.run(*hold, "echo $EPOCHREALTIME >> ~/times; sleep 0.3; echo $EPOCHREALTIME >> ~/times")
        home = home_of(nodes_of(lab)[rank])
        (home / f"go-{rank}").touch()
        eventually(lambda: (home / "times").exists() and (home / "times").read_text().count("\n") == 2 * TRIALS)
        times = list(map(float, (home / "times").read_text().split()))
    gaps = [start - end for end, start in zip(times[1::2], times[2::2], strict=False)]
    print(f"\nFrom a GPU coming free on rank {rank} to the next job's start, with {files:,} files")
    print(f"  {len(gaps)} gaps of {min(gaps):.3f} to {max(gaps):.3f} s")
    goal("seconds", statistics.median(gaps), at_most=0.2)


def long_history():
    with new_lab() as lab:
        sides = []
        for count in (10, 10_000):
            name = f"with-{count}"
            lab.spec(name=name)
            lab.apply()
            lab.run("submit", name, "--env", "LR=0.001", "--env", "SEED=1", "--", "echo", "a trial")
            ledger = Ledger(Store(str(lab.project / ".muster")), name)
            (real,) = ledger.recent()
            ledger.add(replace(real, number=n, envs=real.envs | {"SEED": str(n)}) for n in range(2, count + 1))
            for words in ([], ["--format", "json"]):
                command, title = [MUSTER, "jobs", name, *words], " ".join([f"{count:,} records", *words])
                sides.append(Side(title, command, lab, check=lambda said, n=count: said.count("succeeded") == n))
        compare("muster jobs", sides, rounds=21)
    goal("times as long, as text", sides[2].median / sides[0].median, at_most=2)
    goal("times as long, as JSON", sides[3].median / sides[1].median, at_most=2)


def main():
    for files in (100, 10_000):
        beside_an_apply(files)
    for rank, files in ((0, 100), (1, 100), (1, 10_000)):
        handing_over(rank, files)
    long_history()
