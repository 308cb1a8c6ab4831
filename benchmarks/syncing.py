"""A first sync to four nodes, beside one rsync for each."""

import contextlib
import filecmp
import os
import shutil

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import APPLY, admit_peers, behind_links, home_of, nodes_of, on_all_at_once, write_small_files

NODES = 4
GIGABIT = 125_000_000  # bytes a second


def write_large_file(folder):
    folder.mkdir()
    with (folder / "weights").open("wb") as file:
        for _ in range(1000):
            file.write(os.urandom(1_000_000))


def first_sync(title, write, bandwidth=None, **rounds):
    with new_lab() as lab, contextlib.ExitStack() as cleanup:
        work = lab.project / "work"
        write(work)
        files = [str(path.relative_to(work)) for path in work.rglob("*") if path.is_file()]
        lab.spec(num_nodes=NODES)
        lab.apply()
        if bandwidth:
            cleanup.enter_context(behind_links(lab, bandwidth=bandwidth / NODES))
        config, homes = admit_peers(lab), list(map(home_of, nodes_of(lab)))

        def start_afresh():
            lab.spec(num_nodes=NODES)
            lab.apply()
            for home in homes:
                assert not any(path.is_file() for path in (home / "sky_workdir").rglob("*"))
                shutil.rmtree(home / "by-rsync", ignore_errors=True)
            for name in files:  # so that muster has to hash them again
                (work / name).touch()
            lab.spec(num_nodes=NODES, workdir="work")
            os.sync()

        def arrived_in(folder):
            return lambda _: all(filecmp.cmpfiles(work, home / folder, files, False)[0] == files for home in homes)

        ours = Side("muster", APPLY, lab, start_afresh, arrived_in("sky_workdir"))
        words = ["rsync", "-a", "-e", f"ssh -F {config}", "work/", "NODE:by-rsync/"]
        rsync = on_all_at_once("rsync -a, all at once", lab, words, before=start_afresh, check=arrived_in("by-rsync"))
        compare(title, [ours, rsync], **rounds)
    goal("times rsync", ours.median / rsync.median, at_most=1)
    goal("muster's MB", ours.megabytes, at_most=200)


def main():
    title = f"First sync of 10,000 small files to {NODES} nodes"
    first_sync(title, lambda folder: write_small_files(folder, 10_000), rounds=3)
    title = f"First sync of 1 GB in one file to {NODES} nodes, which have equal shares of one link of 1 Gbit/s"
    first_sync(title, write_large_file, GIGABIT, rounds=1, warm_up=False)
