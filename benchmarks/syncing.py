"""A first sync to four nodes, beside one rsync for each, and a small change in a large file."""

import contextlib
import filecmp
import functools
import math
import os
import shutil
import threading
import time

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import APPLY, admit_peers, home_of, nodes_of, on_all_at_once, write_small_files
from tests.support.faulty_link import FaultyLink
from tests.support.local_links import behind_links

NODES = 4
GIGABIT = 125_000_000  # bytes a second
MB = 1_000_000


class Uplink:
    """The client's one way out, which its links to all nodes share. The nodes reach each other without it."""

    def __init__(self, bandwidth=math.inf):
        self.sent = 0  # bytes
        self._bandwidth, self._free_at, self._lock = bandwidth, 0.0, threading.Lock()

    def carry(self, size):
        with self._lock:
            self.sent += size
            # As a queue at the router would, a few milliseconds of credit make up for sleeps that last too long.
            self._free_at = due = max(self._free_at, time.monotonic() - 0.01) + size / self._bandwidth
        time.sleep(max(0, due - time.monotonic()))


class LinkOverUplink(FaultyLink):
    def __init__(self, target, *, uplink, **settings):
        self._uplink = uplink
        super().__init__(target, **settings)

    def next_fault(self, direction, size):
        if direction == "up":
            self._uplink.carry(size)
        return super().next_fault(direction, size)


def write_large_file(folder, megabytes=1000):
    folder.mkdir()
    with (folder / "weights").open("wb") as file:
        for _ in range(megabytes):
            file.write(os.urandom(MB))


def first_sync(title, write, faster, bandwidth=None, **rounds):
    with new_lab() as lab, contextlib.ExitStack() as cleanup:
        work = lab.project / "work"
        write(work)
        files = [str(path.relative_to(work)) for path in work.rglob("*") if path.is_file()]
        lab.spec(num_nodes=NODES)
        lab.apply()
        if bandwidth:
            cleanup.enter_context(behind_links(lab, LinkOverUplink, uplink=Uplink(bandwidth)))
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
    goal("times as fast as rsync", rsync.median / ours.median, at_least=faster)
    goal("muster's MB", ours.megabytes, at_most=200)


def small_changes():
    print(f"\n1 MB changed in a synced file of 1 GB, on {NODES} nodes", flush=True)
    with new_lab() as lab:
        write_large_file(lab.project / "work")
        weights, uplink = lab.project / "work/weights", Uplink()
        lab.spec(num_nodes=NODES, workdir="work")
        lab.apply()
        copies = [home_of(node) / "sky_workdir/weights" for node in nodes_of(lab)]
        end = weights.stat().st_size
        edits = {"overwritten": (end // 2, MB, MB), "appended": (end, 0, MB)}
        edits |= {"inserted": (end // 3, 0, MB), "removed": (end // 4, MB, 0)}
        with behind_links(lab, LinkOverUplink, uplink=uplink):
            for how, (at, removed, added) in edits.items():
                splice(weights, at, removed, os.urandom(added))
                uplink.sent = 0
                lab.apply()
                assert all(filecmp.cmp(weights, copy, shallow=False) for copy in copies)
                goal(f"MB sent, {how}", uplink.sent / MB, at_most=16)


def splice(path, at, removed, added):
    draft = shutil.copy(path, path.with_suffix(".draft"))
    with path.open("rb") as old, draft.open("r+b") as new:
        old.seek(at + removed)
        new.seek(at)
        new.write(added)
        shutil.copyfileobj(old, new)
        new.truncate()
    draft.replace(path)


def main():
    title = f"First sync of 10,000 small files to {NODES} nodes"
    first_sync(title, lambda folder: write_small_files(folder, 10_000), faster=1, rounds=3)
    title = f"First sync of 1 GB in one file to {NODES} nodes over one uplink of 1 Gbit/s"
    first_sync(title, write_large_file, faster=3, bandwidth=GIGABIT, rounds=1, warm_up=False)
    # At a gigabit, the nodes' work may take the shared cores longer than the link takes.
    title = f"First sync of 250 MB to {NODES} nodes over one uplink of 250 Mbit/s"
    write = functools.partial(write_large_file, megabytes=250)
    first_sync(title, write, faster=3, bandwidth=GIGABIT / 4, rounds=1, warm_up=False)
    small_changes()
