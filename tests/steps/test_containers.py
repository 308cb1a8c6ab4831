"""Containers on local nodes, with the real podman and a registry on loopback."""

import contextlib
import re
import shutil
import subprocess

import pytest
import yaml

from muster.schemas.diagnostics import MusterError
from muster.stacks.local.catalog import LocalCatalog
from tests.support.lab import command_line, eventually, is_alive
from tests.support.mirror import CACHE
from tests.support.model import plan_for
from tests.support.registry import Registry
from tests.support.terminal import on_a_terminal

SETUP = "echo export FROM_SETUP=yes >> ~/.bashrc; (while sleep 0.2; do echo alive; : >/beat; done) &"


@pytest.fixture
def registry():
    with contextlib.closing(Registry()) as registry:
        yield registry


def on_host(lab, rank, script):
    """Plain ssh stays outside the container."""
    config = lab.write("ssh_config", lab.run("ssh-config", "train").out)
    ssh = [CACHE / "muster/tools/bin/ssh", "-F", config, f"train-{rank}", script]
    return subprocess.run(ssh, env=lab.env, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_a_task_runs_inside_and_is_stopped_rebooted_and_given_a_new_image(lab, registry):
    registry.login = "reader:open-sesame"
    registry.publish("one", Entrypoint=["/no/such/entrypoint"])
    registry.publish("two")
    lab.write("src/app.txt", "app")
    lab.write("key", "first", mode=0o600)
    login = {"SERVER": registry.address, "USERNAME": "reader", "PASSWORD": "open-sesame"}
    secret = {f"SKYPILOT_DOCKER_{name}": value for name, value in login.items()}
    lab.env |= secret

    def image(tag):
        return {"cloud": "local", "image_id": f"docker:tiny:{tag}"}

    lab.spec(
        resources=image("one"),
        num_nodes=2,
        workdir="src",
        file_mounts={"/secrets/key": "key", **registry.serve(lab)},
        secrets=dict.fromkeys(secret),
        config={"docker": {"run_options": ["--rm -e 'OPTION=two words'", "-e SUM=$((1 + 2))"]}},
        setup=SETUP,
        watch={"setup": []},
        run="""
            echo $(cat /version) $PWD $(cat app.txt) $(stat -c %a /secrets/key) $FROM_BASHRC $FROM_SETUP $OPTION $SUM
            echo ${PATH%%:*} $SKYPILOT_DOCKER_PASSWORD $(ssh train-1 'echo $(cat /version) $MUSTER_NODE_RANK $PWD')
        """,
    )
    assert "Cannot pull" in lab.apply(env={"SKYPILOT_DOCKER_PASSWORD": "wrong"}, code=1).err
    expected = ["one /root/sky_workdir app 600 image yes two words 3", "/opt/image/bin *** one 1 /root"]
    assert [lines[-2:] for lines in lab.apply().by_rank().values()] == [expected] * 2
    assert lab.planned() == {}
    assert on_host(lab, 0, "grep -rls $(printf reader:open-sesame | base64) ~ /run /tmp; ls /version 2>&-; :") == ""
    sizes = lab.shell("grep -o 'size=[0-9]*' <(grep ' /dev/shm ' /proc/mounts)", "--ranks", "0").out
    assert int(sizes.removeprefix("size=")) > 64 << 10
    assert "Rank 1 exited 5" in lab.shell("exit $((MUSTER_NODE_RANK * 5))", code=1).err
    with lab.write("input", "piped").open() as piped:
        assert lab.run("ssh", "train", "--", "cat - /version", stdin=piped).out == "pipedone"
    code, screen = on_a_terminal(lab, "ssh", "train", typed="[[ -t 0 ]] && echo in-$(cat /version); exit 7\n")
    assert code == 7 and "in-one" in screen
    client = lab.start("exec", "train", "--", "bash", "-c", "trap '' TERM; exec sleep 992")
    lab.sleepers(2, "992")
    client.kill()
    lab.finish(client, code=None)
    eventually(lambda: not lab.node_processes("992"))

    # Every descendant is gone before the next run starts, after a TERM, and setup's daemon is not one of them.
    escapes = "setsid sleep 991 & (env -i setsid /bin/sleep 991 &); ssh train-1 'setsid sleep 991 &>/dev/null &'"
    lab.edit(run=f"trap 'sleep 1; : >/termed; exit' TERM; {escapes}; sleep 991 & wait")
    lab.apply("--detach")
    old = lab.sleepers(8, "991")
    assert not [p for p in lab.node_processes() if "open-sesame" in command_line(p)]
    lab.shell("echo -n edited inside > /secrets/key", "--ranks", "1")
    lab.write("key", "second")
    alive = "grep -lsazx 99[1] /proc/[0-9]*/cmdline; rm /beat; until [[ -e /beat ]]; do sleep 0.1; done"
    lab.edit(run=f"{alive}; echo $(ls /termed) $(cat /secrets/key)")
    applied = lab.apply("--allow-interrupt")
    assert applied.by_rank()[1][-1:] == ["/termed second"]
    (copy,) = re.findall(r"/secrets/key had been changed inside .* at (\S+)\.", applied.err)
    assert on_host(lab, 1, f"cat {copy}") == "edited inside"
    assert not any(map(is_alive, old))

    lab.run("stop", "train", "-y")
    lab.edit(run="echo $FROM_SETUP $(cat /version /secrets/key)")
    assert "train.setup" not in lab.planned()
    assert lab.apply().by_rank()[0] == ["yes onesecond"]

    machines = [node["machine_id"] for node in lab.status()["nodes"]]
    lab.edit(resources=image("missing"))
    assert "This would lose a disk" in lab.apply(code=1).err
    assert "manifest unknown" in lab.apply("--allow-destroy", code=1).err
    assert lab.shell("cat /version", "--ranks", "0").out == "one"
    lab.edit(resources=image("two"))
    assert set(lab.planned()) == {"train.container", "train.setup", "train.run"}
    assert "yes twosecond" in lab.apply("--allow-destroy").by_rank()[1]
    assert [node["machine_id"] for node in lab.status()["nodes"]] == machines
    assert len(on_host(lab, 0, "podman ps -aq").split()) == 1

    on_host(lab, 1, "podman rm -f -t 0 $(podman ps -aq)")
    assert [found["kind"] for found in lab.json("drift", code=2)["findings"]] == ["container_gone"]
    lab.apply("--refresh")
    assert lab.shell("echo $FROM_SETUP", "--ranks", "1").out == "yes\n"

    lab.edit(resources={"cloud": "local"}, config={}, setup="true", run="ls /version || pwd")
    assert lab.apply("--allow-destroy").by_rank()[0][-1] == "/home/muster/sky_workdir"
    assert on_host(lab, 0, "podman ps -aq") == "" and not lab.node_processes("0.2")


@pytest.mark.slow
def test_a_ray_cluster_with_file_mounts_scales_and_takes_a_changed_file(lab, registry):
    image = registry.publish("one", Entrypoint=["/bin/env", "THROUGH=entrypoint"])
    lab.write("code/pkg/main.txt", "v1")
    lab.write("settings.txt", "v1")
    lab.write("notes.txt", "notes")
    mounts = {"~/code": "code", "/etc2/app/settings.txt": "settings.txt", "~/": "notes.txt", **registry.serve(lab)}
    start = ["echo $(cat ~/code/pkg/main.txt /etc2/app/settings.txt) > /started", "sleep 992 &>/dev/null &"]
    cluster = {
        "cluster_name": "train",
        "provider": {"type": "aws", "region": "us-east-1"},
        "max_workers": 4,
        "head_node_type": "head",
        "available_node_types": {
            "head": {"node_config": {"InstanceType": "m5.large"}},
            "small": {"node_config": {"InstanceType": "m5.large"}, "min_workers": 1},
        },
        "docker": {"image": image, "container_name": "ray", "worker_run_options": ["--shm-size=77m"]},
        "file_mounts": mounts,
        "initialization_commands": ["[[ ! -e /version ]]"],
        "setup_commands": ["mkdir -p ~/code/pkg/cache && cat /version > ~/code/pkg/cache/made"],
        "head_setup_commands": ["docker exec ray touch /from-the-host"],
        "head_start_ray_commands": start,
        "worker_start_ray_commands": start,
    }
    lab.write("train.yaml", yaml.safe_dump(cluster))

    def everywhere(script):
        return [" ".join(lines) for _, lines in sorted(lab.shell(script).by_rank().items())]

    lab.apply("--cloud", "local")
    facts = "echo $PWD $(cat notes.txt) $FROM_BASHRC $(ls /from-the-host 2>&-) $(grep -c shm.*size=78848k /proc/mounts)"
    assert everywhere(facts) == ["/root notes image /from-the-host 0", "/root notes image 1"]
    assert lab.home(1).joinpath("code/pkg/cache/made").read_text() == "one"
    assert "THROUGH=entrypoint" in on_host(lab, 0, "podman inspect ray")
    three = ("--cloud", "local", "--workers", "small=2", "--allow-interrupt")
    daemons = lab.node_processes("992")
    lab.apply(*three)
    assert len(daemons) == 2 and all(map(is_alive, daemons)) and len(registry.pulls) == 3

    lab.write("code/pkg/main.txt", "v2")
    lab.write("code/pkg/cache/made", "mine")
    lab.write("settings.txt", "v2")
    lab.apply(*three)
    assert everywhere("cat /started") == ["v2v2"] * 3
    assert len(registry.pulls) == 3 and not any(map(is_alive, daemons))

    # Someone else's container keeps its name, and an image with no bash is told apart.
    on_host(lab, 0, f"podman create --network host --name taken {image} true")
    for docker, said in (
        ({"image": image, "container_name": "taken"}, "is not this node's"),
        ({"image": registry.publish("bare", has_bash=False), "container_name": "ray"}, "has no bash"),
    ):
        lab.write("train.yaml", yaml.safe_dump(cluster | {"docker": docker}))
        assert said in lab.apply(*three, "--allow-destroy", code=1).err
    assert on_host(lab, 0, "podman ps -a --format '{{.Names}}'") == "taken\n"
    assert "container was not made" in lab.shell("true", "--ranks", "0", code=1).all
    lab.write("train.yaml", yaml.safe_dump(cluster))
    lab.apply(*three, "--allow-destroy")
    assert everywhere("cat /started") == ["v2v2"] * 3


@pytest.mark.slow
def test_a_mount_changes_its_kind_and_a_stop_of_the_container_lets_the_job_save(lab, registry):
    lab.write("a", "file")
    lab.spec(
        resources={"cloud": "local", "image_id": f"docker:{registry.publish('one', StopSignal='SIGUSR2')}"},
        file_mounts={"~/a": "a", **registry.serve(lab)},
        setup="echo set up >/mark",
        run="echo $(cat /mark; grep -rh . ~/a)",
    )
    assert lab.apply().by_rank()[0][-1] == "set up file"
    (lab.project / "a").unlink()
    lab.write("a/b", "folder")
    assert "--allow-destroy" in lab.apply(code=1).err
    assert lab.apply("--allow-destroy").by_rank()[0][-1] == "set up folder"
    shutil.rmtree(lab.project / "a")
    lab.write("a", "file again")
    assert lab.apply("--allow-destroy").by_rank()[0][-1] == "set up file again"

    lab.edit(run="trap 'sleep 1; echo saved >/saved; exit 3' TERM; sleep 994 & wait")
    lab.apply("--detach")
    lab.sleepers(1, "994")
    # A first process that had to be killed would end with 137.
    stop = "id=$(podman ps -q); podman stop -t 60 $id >/dev/null; podman inspect -f '{{.State.ExitCode}}' $id"
    assert on_host(lab, 0, stop) == "0\n"
    assert lab.shell("cat /saved").out == "saved\n"


@pytest.mark.unit
@pytest.mark.parametrize(
    ("cloud", "said"), [(LocalCatalog(False), "bubblewrap"), (LocalCatalog(True, False), "podman")]
)
def test_a_machine_that_cannot_run_them_says_so_in_the_plan(here, cloud, said):
    with pytest.raises(MusterError, match=f"(?s)Containers cannot run here.*{said}"):
        plan_for({"resources": {"image_id": "docker:tiny"}}, {}, cloud=cloud)
