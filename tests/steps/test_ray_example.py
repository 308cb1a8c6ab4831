"""The Ray example, with real Ray on local nodes."""

import shutil

import pytest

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
