"""From an edit to its run's output: beside pyinfra, Ansible and a bare login, and over a long link."""

import statistics
import time
import uuid

import paramiko
import yaml

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.nodes import APPLY, WITH_PEERS, admit_peers, nodes_of, on_all_at_once, write_small_files
from benchmarks.peers import PYTHON_TOOLS
from tests.support.faulty_link import FaultyLink
from tests.support.local_links import behind_links

NODES = 16
ROUND_TRIP = 0.1
RUN = "bash job.sh"


class Job:
    """A workdir whose script, after each edit, says something that it never said before."""

    def __init__(self, lab, nodes, files):
        self._lab = lab
        write_small_files(lab.project / "work", files - 1)
        self.edit()
        lab.spec(num_nodes=nodes, workdir="work", run=RUN)
        lab.apply()

    def edit(self):
        self._word = uuid.uuid4().hex
        self._lab.write("work/job.sh", f'echo "{self._word} on $HOSTNAME"\n')

    def was_shown(self, output):
        return all(f"{self._word} on {node.folder.name}" in output for node in nodes_of(self._lab))

    def side(self, name, words, **options):
        return Side(name, words, self._lab, **{"before": self.edit, "check": self.was_shown} | options)


def pyinfra(lab, job, config):
    lab.write("inventory.py", f"nodes = [(f'n{{n}}', {{'ssh_config_file': '{config}'}}) for n in range({NODES})]")
    deploy = f"""
        from pyinfra.operations import files, server
        files.rsync(src="work/", dest="by-pyinfra/", flags=["-a", "--checksum", "--delete"])
        server.shell(commands=["{RUN}"], _chdir="by-pyinfra")
    """
    lab.write("deploy.py", deploy)
    words = [PYTHON_TOOLS / "pyinfra", "-y", "-vvv", "--parallel", str(NODES), "inventory.py", "deploy.py"]
    return job.side("pyinfra", words, env=WITH_PEERS)


def ansible(lab, job, config):
    """Its own `copy` takes several round trips for each file. So it calls rsync, as ansible.posix would."""
    settings = f"""
        [defaults]
        forks = {NODES}
        gathering = explicit
        strategy = free
        interpreter_python = /usr/bin/python3
        [ssh_connection]
        pipelining = true
        ssh_args = -F {config}
    """
    lab.write("ansible.cfg", settings)
    rsync = f"rsync -a --checksum --delete -e 'ssh -F {config}' work/ {{{{ inventory_hostname }}}}:by-ansible/"
    tasks = [{"command": rsync, "delegate_to": "localhost"}, {"command": {"cmd": RUN, "chdir": "by-ansible"}}]
    lab.write("play.yaml", yaml.safe_dump([{"hosts": "all", "tasks": tasks}]))
    hosts = "".join(f"n{number}," for number in range(NODES))
    return job.side("Ansible", [PYTHON_TOOLS / "ansible-playbook", "-v", "-i", hosts, "play.yaml"], env=WITH_PEERS)


def beside_peers():
    with new_lab() as lab:
        job = Job(lab, NODES, files=100)
        config = admit_peers(lab)
        # The peers' OpenSSH connections stay open from one round to the next.
        reusing = lab.root / "ssh_config_reusing"
        reusing.write_text(f"{config.read_text()}ControlMaster auto\nControlPersist 10m\nControlPath {lab.root}/%n\n")
        floor = on_all_at_once("ssh NODE true", lab, ["ssh", "-F", config, "NODE", "true"])
        sides = [job.side("muster", APPLY), pyinfra(lab, job, reusing), ansible(lab, job, reusing), floor]
        compare(f"Edit one file of 100, apply, and see the output of {NODES} nodes", sides, rounds=5)
    ours = sides[0].median
    goal("times faster than pyinfra", sides[1].median / ours, at_least=2)
    goal("times faster than Ansible", sides[2].median / ours, at_least=5)
    goal("times the floor", ours / floor.median, at_most=2)


class CountingLink(FaultyLink):
    def __init__(self, *details, **settings):
        self.deliveries = []
        super().__init__(*details, **settings)

    def next_fault(self, direction, size):
        self.deliveries.append((time.monotonic(), direction))

    def take_round_trips(self):
        """The longest chain of packets that go to and fro, each sent after the one before it had arrived."""
        time.sleep(2 * self.round_trip)  # for what is still on its way
        deliveries, self.deliveries = self.deliveries, []
        legs, arrived = 0, 0
        for moment, direction in sorted(deliveries):
            if direction == ("up", "down")[legs % 2] and moment - self.round_trip / 2 >= arrived:
                legs, arrived = legs + 1, moment
        return legs // 2


def round_trips_of_a_login(lab, link):
    with paramiko.SSHClient() as client:
        client.load_host_keys(lab.root / "known_hosts")
        key = paramiko.Ed25519Key.from_private_key_file(lab.root / "key")
        client.connect(link.address, link.port, "muster", pkey=key, allow_agent=False, look_for_keys=False)
        return link.take_round_trips()


def over_a_long_link(files):
    with new_lab() as lab:
        job, counts = Job(lab, 1, files), []
        with behind_links(lab, CountingLink, round_trip=ROUND_TRIP) as (link,):
            admit_peers(lab)
            handshake = round_trips_of_a_login(lab, link)

            def check(output):
                counts.append(link.take_round_trips() - handshake)
                return job.was_shown(output)

            title = f"Edit one file of {files:,}, on one node that is {ROUND_TRIP * 1000:g} ms away"
            compare(title, [job.side("muster", APPLY, check=check)], rounds=3)
    goal(f"round trips after the handshake's {handshake}", statistics.median(counts[1:]), at_most=3)


def main():
    beside_peers()
    for files in (100, 10_000):
        over_a_long_link(files)
