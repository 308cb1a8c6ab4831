"""A step fails half-way, and the plugin records the wanted state beside its error."""

import pytest

from tests.support.gcp import instances

pytestmark = pytest.mark.slow

OFFICE, HOME = "203.0.113.0/24", "198.51.100.0/24"
# The provider tries HTTP 429 again for minutes, and gives up on this at once.
THROTTLED = (403, "Rate Limit Exceeded", "rateLimitExceeded")


def ssh_sources(gcp):
    (rule,) = (rule for rule in gcp.every("firewalls") if rule["name"].startswith("muster-") and "-ssh" in rule["name"])
    return set(rule["sourceRanges"])


def test_half_made_changes_are_finished_and_a_retry_never_remakes_a_machine(lab, gcp):
    def spec(machine_type, ssh_from, **more):
        gcp.spec({"instance_type": machine_type, **more}, {"ssh_from": ssh_from}, setup="echo once >> ~/kept")

    spec("n2-standard-2", [OFFICE, HOME])
    lab.apply()
    (instance,) = gcp.instances()

    gcp.fail("compute.firewalls.patch", *THROTTLED, times=1)
    gcp.fail("compute.instances.setMachineType", *THROTTLED, times=1)
    spec("n2-standard-4", OFFICE)
    assert lab.apply().err.count("trying again") == 2
    assert (ssh_sources(gcp), instance["status"]) == ({OFFICE}, "RUNNING")
    assert instance["machineType"].endswith("/n2-standard-4")
    assert (gcp.instances(), lab.shell("cat ~/kept").out, lab.planned("--refresh")) == ([instance], "once\n", {})

    def as_the_machine_goes(call):
        instances.remove(gcp, instance)
        return True

    # The refresh finds no machine, and the plan did not show a new one.
    gcp.fail("compute.instances.setLabels", *THROTTLED, when=as_the_machine_goes, times=1)
    spec("n2-standard-4", OFFICE, labels={"team": "vision"})
    assert "Pulumi would create train.node[0]" in lab.apply(code=1).err
    assert len(gcp.called("compute.instances.insert")) == 1
