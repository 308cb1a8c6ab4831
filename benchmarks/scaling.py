"""An edit on many nodes, beside a tenth as many. BENCH_NODES sets how many."""

import contextlib
import math
import os
import re
import shutil
import time
from dataclasses import dataclass
from unittest import mock

import msgspec
import psutil
from msgspec.structs import replace

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import APPLY, nodes_of, write_small_files
from muster.engine.state.model import Host
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from muster.stacks.local.node import LocalNode
from tests.support.local_links import MeteredLink

_LEFT_BY_A_RUN = shutil.ignore_patterns("*.socket", "log")
USERS_OF_AN_SSHD = 16  # each sees the others' processes, so this stays the same at every size


@dataclass(frozen=True)
class SharedSshd(LocalNode):
    """Each of its users has a home of their own, and stands for one node."""

    users: tuple = ()

    def _prepare_boot(self, *details):
        command = super()._prepare_boot(*details)
        config, passwd = self.root / ".node/sshd_config", self.root / ".node/passwd"
        settings = re.sub(r'"HOME=\S+ ', "", config.read_text()).replace("/home/muster/.ssh", "%h/.ssh")
        config.write_text(f"MaxStartups 2000\n{settings}")
        account = passwd.read_text()
        passwd.write_text(account + "".join(account.replace("muster", user) for user in self.users))
        for user in self.users:
            shutil.copytree(self.root / "home/muster", self.root / "home" / user)
        return command


@contextlib.contextmanager
def cluster_on_shared_sshds(count):
    """Pulumi makes one node. The state then gets `count` like it, whose folders lead to the shared sshds.

    Yields the lab, and a link through which the client and the other nodes reach the last node.
    """
    with new_lab() as lab, contextlib.ExitStack() as cleanup:
        lab.spec(num_nodes=1)
        lab.apply()
        (model,) = nodes_of(lab)
        key, cluster = (model.root / ".node/authorized_keys").read_text().strip(), model.folder.parent
        (agent,) = (model.root / "home/muster").glob(".muster/*/*/agent")
        lineage, agent = agent.parent.parent.name, shutil.move(agent, lab.root)
        model.delete()
        users, boots = tuple(f"user{index}" for index in range(count)), []
        sshds = math.ceil(count / USERS_OF_AN_SSHD)
        for number in range(sshds):
            sshd = SharedSshd(cluster.with_name("shared") / f"sshd{number}", users[number::sshds])
            with mock.patch.dict(os.environ, lab.env):
                sshd.start(key, confined=True)
            boots.append(sshd._last_boot())
        with Transaction(Store(str(lab.project / ".muster")), "train", "apply") as transaction:
            machines = []
            for index, user in enumerate(users):
                machine, boot = replace(transaction.state.machines[0], index=index), boots[index % sshds]
                folder, endpoint = cluster / machine.key, replace(boot.endpoint, user=user)
                if user == users[-1]:
                    link = cleanup.enter_context(MeteredLink((endpoint.address, endpoint.port)))
                    endpoint = replace(endpoint, address=link.address, private_address=link.address, port=link.port)
                folder.mkdir(parents=True)
                # Already compiled, which would take each node a third of a second of these same cores.
                own = cluster.with_name("shared") / f"sshd{index % sshds}/root/home/{user}/.muster/{lineage}"
                shutil.copytree(agent, own / f"{machine.key}-h0/agent", True, _LEFT_BY_A_RUN, os.link)
                (folder / "boot.json").write_bytes(msgspec.json.encode(replace(boot, endpoint=endpoint)))
                machines.append(replace(machine, id=str(folder), hosts=(Host(endpoint),)))
            transaction.save(replace(transaction.state, machines=tuple(machines)))
        try:
            write_small_files(lab.project / "work", 99)
            lab.spec(num_nodes=count, workdir="work", run="bash job.sh")
            yield lab, link
        finally:
            shutil.rmtree(cluster)


class Edit(Side):
    """Also looks at the muster process every 20 ms."""

    def __init__(self, lab, link, count):
        super().__init__(f"{count} nodes", APPLY, lab, self._edit, self._was_shown, meanwhile=self._watch)
        self._link, self._count, self._edits, self.sent = link, count, 0, []

    def _edit(self):
        self._edits += 1
        self._link.sent = 0
        if self._edits <= 2:  # the first apply, which is not timed, logs in to each node
            self.threads = self.open_files = 0
        self.lab.write("work/job.sh", f'echo "edit {self._edits} in $HOME"\n')

    def _was_shown(self, output):
        self.sent.append(self._link.sent)
        return len(set(re.findall(rf"edit {self._edits} in (/home/user\d+)", output))) == self._count

    def _watch(self, launcher):
        children = []
        while launcher.poll() is None:
            with contextlib.suppress(psutil.Error):
                for muster in (children := children or psutil.Process(launcher.pid).children()):
                    self.threads = max(self.threads, muster.num_threads())
                    self.open_files = max(self.open_files, muster.num_fds())
            time.sleep(0.02)


def main():
    count = int(os.environ.get("BENCH_NODES", "640"))
    with cluster_on_shared_sshds(count // 10) as small, cluster_on_shared_sshds(count) as large:
        few, many = sides = [Edit(*small, count // 10), Edit(*large, count)]
        compare(f"Edit one file of 100, and run, on nodes of which {USERS_OF_AN_SSHD} share an sshd", sides, rounds=2)
    for side in sides:
        print(f"  {side.name}: at most {side.threads} threads and {side.open_files} open files")
        print(f"  {side.name}: the last is sent {side.sent[0]:,} bytes at first, and {side.sent[-1]:,} for an edit")
    goal("times the time", many.median / few.median, at_most=11)
    goal("times the memory", many.megabytes / few.megabytes, at_most=11)
    goal("threads", many.threads, at_most=49)
    goal("open files", many.open_files, at_most=49)
    goal("times the bytes to one node", max(many.sent[at] / few.sent[at] for at in (0, -1)), at_most=10)
