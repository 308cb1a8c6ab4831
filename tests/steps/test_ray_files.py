"""Ray files on local nodes: the order of their commands, and the example with real Ray."""

import shutil

import pytest
import yaml

from tests.support.enclosure import with_framework
from tests.support.mirror import CHECKOUT, RAY

pytestmark = pytest.mark.slow

# The thread that forwards logs to a driver may print a traceback as the driver exits.
SMALL_AND_QUIET = """
RAY_USAGE_STATS_ENABLED=0
RAY_LOG_TO_DRIVER=0
RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES=80000000
RAY_enable_metrics_collection=0
RAY_enable_worker_prestart=0
RAY_health_check_failure_threshold=100
RAY_agent_register_timeout_ms=600000
RAY_worker_register_timeout_seconds=600
"""
# With the third variable, Ray takes loopback for its address and looks up no route to a public one. Its command then
# refuses to start a worker, so the command alone is told otherwise.
RAY_COMMAND = """#!/usr/bin/env python
import types
from ray.scripts import scripts
scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
scripts.main()
"""
STORY = """set -e
muster() { "$0" "$@"; }
once() { muster apply ray.yaml --cloud local -y --env-file quiet.env >log 2>&1; }
# Ray gives a node 30 seconds to start, however busy this machine is. Only the nodes that failed start again.
apply() { once || once || once || { cat log >&2; exit 1; }; }
look() {
    muster exec ray --ranks 0 -- python squares.py | grep 'nodes, and'
    muster exec ray --ranks 0 -- sh -c 'echo "head:" $(grep -hs "(gcs_server)" /proc/[0-9]*/stat | cut -d" " -f1,22)'
}
apply
look
ask='ray health-check --address=$RAY_HEAD_IP:6379'
muster exec ray --ranks 1 -- sh -c "$ask && RAY_AUTH_TOKEN=wrong $ask 2>&1 | grep -o InvalidAuthToken | head -n 1"
sed -i 's/_workers: 2/_workers: 4/' ray.yaml
apply
look
muster destroy ray -y >&2
"""


def test_two_more_workers_join_a_running_head(lab):
    shutil.copytree(CHECKOUT / "examples/ray", lab.project, dirs_exist_ok=True)
    wrapper = with_framework(lab, RAY, "ray")
    lab.write("sbin/ray", RAY_COMMAND)
    lab.write("quiet.env", SMALL_AND_QUIET)
    # Without the second, Ray's head looks for a cloud's metadata service, even with usage stats off.
    setup = ["echo PATH=/usr/local/sbin:$PATH >> ~/.bashrc", "echo {} > ~/ray_bootstrap_config.yaml"]
    with (lab.project / "ray.yaml").open("a") as spec:
        spec.write(f"setup_commands: {setup}\n")
    result = lab.run(wrapper=[*wrapper, "bash", "-c", STORY])
    three, head, stranger, five, head_after = result.out.splitlines()
    assert (three, five) == ("3 nodes, and the sum is 285", "5 nodes, and the sum is 285")
    assert head == head_after and len(head.split()) == 3  # its pid, and when it started
    assert stranger == "InvalidAuthToken" and not lab.node_folders()


def test_a_ray_file_runs_in_rays_order_and_its_workers_come_and_go_around_the_head(lab):
    def write(workers, note="first"):
        lab.write("conf/note", note)
        kinds = {"head": {"node_config": {"InstanceType": "m6i.large"}, "resources": {}}}
        kinds["cpu"] = kinds["head"] | {"min_workers": workers, "resources": {"special": 1}}
        daemon = "nohup sleep 999 >/dev/null 2>&1 &"
        keys = {
            "cluster_name": "train",
            "max_workers": 9,
            "provider": {"type": "aws", "region": "us-east-1"},
            "head_node_type": "head",
            "available_node_types": kinds,
            "file_mounts": {"~/conf/": "conf/note"},
            "cluster_synced_files": ["~/made", "~/never-made"],
            "initialization_commands": ["echo init $(cat conf/note) >> log"],
            "setup_commands": ["echo 'export KEPT=bashrc' >> ~/.bashrc; export LOST=1; cd /", "echo $KEPT$LOST >> log"],
            "head_setup_commands": ["echo by the head > made", "! grep broken conf/note"],
            "worker_setup_commands": ["cat made >> log"],
            "head_start_ray_commands": ["echo head >> log", daemon],
            "worker_start_ray_commands": ["echo $RAY_HEAD_IP $RAY_OVERRIDE_RESOURCES >> log", daemon],
        }
        lab.write("train.yaml", yaml.safe_dump(keys))

    def apply(*words, **options):
        return lab.apply("--cloud", "local", *words, **options)

    def log(rank):
        return (lab.home(rank) / "log").read_text().splitlines()

    write(2)
    apply()
    head = lab.status()["nodes"][0]["address"]
    assert log(0) == ["init first", "bashrc", "head"]
    assert log(2) == ["init first", "bashrc", "by the head", f'{head} {{"special":1}}']
    daemons, second = lab.sleepers(3), lab.status()["nodes"][2]["machine_id"]
    assert lab.planned("--cloud", "local") == {}

    write(1)
    assert lab.planned("--cloud", "local")["train.cpu[1]"] == "stop"
    apply("--allow-interrupt")
    assert lab.status()["parked"] == ["train.cpu[1]"] and lab.node_processes("999") < daemons
    lab.run("drift")
    write(3)
    apply()
    assert lab.status()["nodes"][2]["machine_id"] == second and len(log(2)) == 5 and len(log(0)) == 3

    write(3, "broken")
    apply("--allow-interrupt", code=1)
    write(3, "second")
    assert "--allow-interrupt" in apply(code=1).err
    apply("--allow-interrupt")
    assert not lab.sleepers(4) & daemons

    lab.run("stop", "train", "-y")
    lab.run("start", "train", "-y")
    assert log(3)[-1].split()[0] == lab.status()["nodes"][0]["address"] and lab.sleepers(4)
    lab.run("cancel", "train")
    assert not lab.node_processes("999") and set(lab.planned("--cloud", "local").values()) == {"run"}
