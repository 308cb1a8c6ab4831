"""One AWS cluster whose machine really boots, with systemd, cloud-init, sudo, apt and Docker's daemon.

A boot takes most of a minute, so the tests share the machine, and the last one powers it off. As root: make test-rigs
"""

import contextlib
import signal

import pytest
import yaml

from tests.support.lab import eventually
from tests.support.vm import BOOT_TIMEOUT
from tests.support.vm_image import REGISTRY_PORT

pytestmark = [pytest.mark.rig, pytest.mark.xdist_group("booted")]


@pytest.fixture(scope="module")
def aws(shared_lab):
    from tests.support.aws.emulator import Emulator
    from tests.support.aws.virtual_machines import VirtualMachines

    with contextlib.closing(Emulator(shared_lab.root, VirtualMachines)) as emulator:
        shared_lab.env |= emulator.environment(shared_lab.env["PATH"])
        yield emulator
    assert emulator.mistakes == []


@pytest.fixture(scope="module")
def image(aws):
    from tests.support.registry import Registry

    with contextlib.closing(Registry()) as registry:
        aws.machines.servers[REGISTRY_PORT] = int(registry.address.rpartition(":")[2])
        yield registry.publish("one").replace(registry.address, f"127.0.0.1:{REGISTRY_PORT}")


@pytest.fixture(scope="module")
def lab(shared_lab, aws, image):
    shared_lab.write("data/input", "synced\n")
    shared_lab.write("settings", "in a folder of root's")
    shared_lab.spec(
        resources={"cloud": "aws", "region": "us-east-1", "disk_size": 10, "autostop": 30},
        network={"ssh_proxy_command": aws.proxy_command},
        file_mounts={"/data": "data", "/etc/training.conf": "settings", "/ckpt": {"name": "checkpoints"}},
        run="cat /data/input > /ckpt/from-host",
    )
    shared_lab.apply()
    return shared_lab


@pytest.fixture(scope="module")
def guest(lab, aws):
    (guest,) = aws.machines.guests.values()
    return guest


def edit_resources(lab, **keys):
    lab.edit(resources=yaml.safe_load((lab.project / "train.yaml").read_text())["resources"] | keys)


def uploaded(aws, key):
    s3 = aws.client("s3")
    eventually(lambda: s3.list_objects_v2(Bucket="checkpoints", Prefix=key)["KeyCount"])
    return s3.get_object(Bucket="checkpoints", Key=key)["Body"].read().decode()


def test_sudo_makes_a_folder_in_the_root_for_a_user_who_is_not_root(guest):
    assert guest.shell("id -un; stat -c %U / /data /data/input").split() == ["ubuntu", "root", "ubuntu", "ubuntu"]


def test_sudo_writes_a_file_in_a_folder_that_stays_roots(guest):
    assert guest.shell("stat -c %U /etc /etc/training.conf").split() == ["root", "ubuntu"]
    assert guest.shell("cat /etc/training.conf").strip() == "in a folder of root's"


def test_rclone_is_installed_with_apt_and_mounts_the_bucket(aws, guest):
    assert "rclone" in guest.shell("grep -A3 'Requested-By: ubuntu' /var/log/apt/history.log")
    assert uploaded(aws, "from-host") == "synced\n"


def test_the_user_data_runs_and_ends_once_the_node_is_configured(guest):
    eventually(lambda: "Deactivated successfully" in guest.shell("sudo journalctl -u muster-unconfigured"))
    assert guest.shell("cat /var/lib/muster/*").startswith("configured")


def test_dockers_daemon_runs_the_job_with_the_files_and_the_bucket(lab, aws, guest, image):
    edit_resources(lab, image_id=f"docker:{image}")
    lab.edit(run="echo $UID $(cat /version /data/input); cat /data/input > /ckpt/from-container")
    assert lab.apply("--allow-destroy").by_rank() == {0: ["0 onesynced"]}
    assert uploaded(aws, "from-container") == "synced\n"
    assert guest.shell("sudo docker ps --format '{{.Image}}'").split() == [image]

    # A container that ignores TERM is killed when the time is up, and holds up every shutdown until then.
    (container,) = guest.shell("sudo docker stop --time 120 $(sudo docker ps --quiet)").split()
    status = guest.shell(f"sudo docker inspect --format '{{{{.State.ExitCode}}}}' {container}")
    guest.shell(f"sudo docker start {container}")
    assert int(status) != 128 + signal.SIGKILL


def test_after_a_reboot_the_disk_is_larger_and_autostop_needs_no_login(lab, aws, guest):
    from tests.support.aws.virtual_machines import disk_size

    def gigabytes():
        return int(guest.shell("df -BG --output=size / | tail -n 1 | tr -dc 0-9"))

    assert gigabytes() == 10
    edit_resources(lab, disk_size=14, autostop=20)
    lab.apply()
    (instance,) = aws.alive()
    assert aws.called("StopInstances") == [] and len(aws.launches()) == 1
    guest.grow_disk(disk_size(instance))
    guest.reboot()
    assert gigabytes() == 14

    # The timer goes by the age of its files. Killed, it is started again, and checks at once.
    eventually(lambda: guest.shell("find ~/.muster -name checked -newer /run/cloud-init/ds-identify.log"), BOOT_TIMEOUT)
    guest.shell(
        "sudo find ~/.muster -exec touch -chd '-20 minutes' {} + && sudo systemctl kill -s KILL muster-autostop"
    )
    eventually(lambda: guest.has_powered_off, BOOT_TIMEOUT)
    assert "Stopped by autostop" in lab.run("drift").err and instance.state == "stopped"
