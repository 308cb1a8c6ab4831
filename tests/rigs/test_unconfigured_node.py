"""A machine that muster never logs in to, booted with the user data that it was given. As root: make test-rigs"""

import pytest

from tests.support.gcp.instance_rules import metadata_of
from tests.support.lab import eventually
from tests.support.vm import BOOT_TIMEOUT, VirtualMachine

pytestmark = pytest.mark.rig


def test_it_powers_off_when_the_applys_hold_and_the_idle_time_have_passed(lab, gcp):
    gcp.machines.silent = True
    gcp.spec({"autostop": 5}, envs={"MUSTER_SSH_TIMEOUT": 1})
    lab.apply("--keep-unreachable", code=1)
    (instance,) = gcp.every("instances")
    guest = VirtualMachine(lab.root / "guest", metadata_of(instance)["user-data"])
    try:
        guest.start(gigabytes=2)
        # Two pauses of the script have a whole check between them.
        pauses = set()
        guest.shell("sudo touch -d '-62 minutes' /var/lib/muster/*")
        eventually(lambda: pauses.update(guest.shell("pgrep -x sleep; sleep 2").split()) or len(pauses) >= 2)

        guest.shell("sudo touch -d '-67 minutes' /var/lib/muster/*")
        eventually(lambda: guest.has_powered_off, BOOT_TIMEOUT)
    finally:
        guest.stop()
