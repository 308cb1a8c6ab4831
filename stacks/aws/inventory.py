"""What exists under a lineage."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from muster.schemas.spec import Power
from muster.stacks.aws import names
from muster.stacks.aws.errors import DENIED
from muster.stacks.aws.session import Session, ignoring, tag, where
from muster.stacks.machines import Endpoint, Identity, LiveMachine

if TYPE_CHECKING:
    from mypy_boto3_ec2.type_defs import InstanceTypeDef

_POWER: dict[str, Power] = {"pending": "running", "running": "running", "stopping": "stopped", "stopped": "stopped"}
MOST_FILTER_VALUES = 200


def instances_where(session: Session, conditions: dict[str, str | list[str]]) -> Iterator["InstanceTypeDef"]:
    for page in session.ec2.get_paginator("describe_instances").paginate(Filters=where(conditions)):
        for reservation in page["Reservations"]:
            yield from reservation["Instances"]


def of_lineage(cluster: Identity) -> dict[str, str | list[str]]:
    return {f"tag:{names.LINEAGE_TAG}": cluster.lineage}


def instances_of(session: Session, cluster: Identity) -> dict[str, "InstanceTypeDef"]:
    """By id. Those that were terminated stay listed for about an hour."""
    found = {instance["InstanceId"]: instance for instance in instances_where(session, of_lineage(cluster))}
    # A machine whose tags someone has removed must not read as gone.
    untagged = sorted(cluster.machines.keys() - found.keys())
    for start in range(0, len(untagged), MOST_FILTER_VALUES):
        found |= {
            i["InstanceId"]: i
            for i in instances_where(session, {"instance-id": untagged[start : start + MOST_FILTER_VALUES]})
        }
    return found


def halted_themselves(session: Session, cluster: Identity) -> bool:
    known = (instance for at, instance in instances_of(session, cluster).items() if at in cluster.machines)
    return all(instance.get("StateReason", {}).get("Code") == "Client.InstanceInitiatedShutdown" for instance in known)


def live_machines(session: Session, cluster: Identity) -> list[LiveMachine]:
    machines = []
    for instance_id, instance in instances_of(session, cluster).items():
        if power := _POWER.get(instance["State"]["Name"]):
            key = cluster.machines.get(instance_id) or tag(instance.get("Tags"), names.MACHINE_TAG) or instance_id
            endpoints = _endpoints(instance, cluster) if power == "running" else ()
            machines.append(LiveMachine(key, instance_id, power, endpoints, instance_type=instance["InstanceType"]))
    return machines


def _endpoints(instance: "InstanceTypeDef", cluster: Identity) -> tuple[Endpoint, ...]:
    network, private = cluster.network, instance.get("PrivateIpAddress")
    address = private if network.use_internal_ips else instance.get("PublicIpAddress")
    return (
        (Endpoint(network.ssh_user or "ubuntu", address, 22, private, network.proxy_for(instance["InstanceId"])),)
        if address and private
        else ()
    )


def holders(session: Session, cluster: Identity) -> list[str]:
    """Other people's resources that use the cluster's security group or its VPC, and so would block their deletion."""
    ec2, ours = session.ec2, where(of_lineage(cluster))
    found: list[str] = []

    def users(condition: str, held: str) -> Iterator[str]:
        own = instances_of(session, cluster).keys() | cluster.machines.keys()
        for page in ec2.get_paginator("describe_network_interfaces").paginate(Filters=where({condition: held})):
            for interface in page["NetworkInterfaces"]:
                if (instance := interface.get("Attachment", {}).get("InstanceId")) not in own:
                    yield f"{instance or interface['NetworkInterfaceId']} uses {held}"

    with ignoring(*DENIED):
        for group in (group["GroupId"] for group in ec2.describe_security_groups(Filters=ours)["SecurityGroups"]):
            found += users("group-id", group)
            citing = ec2.describe_security_groups(Filters=where({"ip-permission.group-id": group}))["SecurityGroups"]
            found += [f"{other['GroupId']} names {group}" for other in citing if other["GroupId"] != group]
        for vpc in ec2.describe_vpcs(Filters=ours)["Vpcs"] if cluster.network.create else ():
            found += users("vpc-id", vpc["VpcId"])
    return found
