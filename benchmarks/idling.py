"""What an agent costs while its node waits for autostop, after a sync and a job."""

import os
import time

from benchmarks.measuring import goal, new_lab
from benchmarks.nodes import write_small_files

NODES = 4
SECONDS = 60


def main():
    with new_lab() as lab:
        write_small_files(lab.project / "work", 1000)
        (lab.project / "work/large").write_bytes(os.urandom(100 << 20))
        lab.spec(num_nodes=NODES, workdir="work", run="ls", resources={"cloud": "local", "autostop": 60})
        lab.apply()
        time.sleep(5)
        agents = list(lab.node_processes("resident.serve"))
        assert len(agents) == NODES
        before = [sum(agent.cpu_times()[:2]) for agent in agents]
        time.sleep(SECONDS)
        used = max(sum(agent.cpu_times()[:2]) - earlier for agent, earlier in zip(agents, before, strict=True))
        print(f"\nThe idle agents of {NODES} nodes, for {SECONDS} s")
        goal("MB of the largest", max(agent.memory_info().rss for agent in agents) / 1e6, at_most=25)
        goal("% of a core that the busiest takes", 100 * used / SECONDS, at_most=0.05)
