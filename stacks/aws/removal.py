"""Removing what Pulumi never recorded, or cannot remove."""

import itertools
import time
from collections.abc import Callable, Collection, Sequence

from muster.schemas.diagnostics import failure, listed
from muster.stacks.aws import names
from muster.stacks.aws.errors import DENIED
from muster.stacks.aws.inventory import MOST_FILTER_VALUES, instances_where, of_lineage
from muster.stacks.aws.session import Session, ignoring, where
from muster.stacks.machines import Identity

_TERMINATION_TIMEOUT = 1200
_POLLS_FOR_UNLISTED = 15
_ALREADY_GONE = (
    *("InvalidPlacementGroup.Unknown", "InvalidGroup.NotFound", "InvalidAssociationID.NotFound", "Gateway.NotAttached"),
    *("InvalidRouteTableID.NotFound", "InvalidSubnetID.NotFound", "InvalidInternetGatewayID.NotFound"),
    "InvalidVpcID.NotFound",
)


def terminate(session: Session, ids: Sequence[str]) -> None:
    """botocore's waiter gives up at once on a listing that still says pending, so this polls by itself."""
    for start in range(0, len(ids), MOST_FILTER_VALUES):
        batch = list(ids[start : start + MOST_FILTER_VALUES])
        deadline = time.monotonic() + _TERMINATION_TIMEOUT
        for poll in itertools.count():
            states = {i["InstanceId"]: i["State"]["Name"] for i in instances_where(session, {"instance-id": batch})}
            # A new instance comes and goes in listings, so one that is missing has not gone yet.
            unlisted = [name for name in batch if name not in states and poll < _POLLS_FOR_UNLISTED]
            if not (left := [name for name, state in states.items() if state != "terminated"] + unlisted):
                break
            if time.monotonic() > deadline:
                raise failure("AWS is slow", f"{listed(left)} has not terminated.", "Run the same command again.")
            alive = [name for name in left if states.get(name) not in (None, "shutting-down")]
            for together in filter(None, [alive, *([name] for name in unlisted)]):  # one unknown id fails a whole call
                with ignoring("InvalidInstanceID.NotFound"):
                    session.ec2.terminate_instances(InstanceIds=together)
            time.sleep(2)


def detach_profiles(session: Session, ids: Sequence[str]) -> None:
    """The provider takes a missing profile for no change."""
    for instance in ids:
        attached = where({"instance-id": instance, "state": "associated"})
        found = session.ec2.describe_iam_instance_profile_associations(Filters=attached)
        for link in found["IamInstanceProfileAssociations"]:
            if link["InstanceId"] == instance:
                session.ec2.disassociate_iam_instance_profile(AssociationId=link["AssociationId"])


def _undo(call: Callable[..., object], **arguments: str) -> None:
    """Listings still show what Pulumi has just deleted."""
    with ignoring(*_ALREADY_GONE):
        call(**arguments)


def sweep(session: Session, cluster: Identity, recorded: Collection[str]) -> None:
    """Deletes, in the order of their dependencies, the lineage's resources other than machines that no one recorded."""
    ec2, ours, name = session.ec2, where(of_lineage(cluster)), names.shared_name(cluster)

    def is_stray(pulumi_name: str) -> bool:
        return pulumi_name not in recorded

    if is_stray("key") and ec2.describe_key_pairs(Filters=ours)["KeyPairs"]:
        ec2.delete_key_pair(KeyName=name)
    if (
        is_stray("placement")
        and "placement_group" in cluster.site.pins
        and ec2.describe_placement_groups(Filters=ours)["PlacementGroups"]
    ):
        _undo(ec2.delete_placement_group, GroupName=name)
    for group in ec2.describe_security_groups(Filters=ours)["SecurityGroups"]:
        if is_stray(group["GroupId"]):
            _undo(ec2.delete_security_group, GroupId=group["GroupId"])
    if cluster.network.create:
        _sweep_network(session, cluster, recorded)
    with ignoring(*DENIED):  # who may not use IAM has made no role
        if is_stray("role/profile"):
            with ignoring("NoSuchEntity"):
                session.iam.remove_role_from_instance_profile(InstanceProfileName=name, RoleName=name)
            with ignoring("NoSuchEntity"):
                session.iam.delete_instance_profile(InstanceProfileName=name)
        if is_stray("role/policy"):
            with ignoring("NoSuchEntity"):
                session.iam.delete_role_policy(RoleName=name, PolicyName="buckets")
        if is_stray("role"):
            with ignoring("NoSuchEntity"):
                session.iam.delete_role(RoleName=name)


def _sweep_network(session: Session, cluster: Identity, recorded: Collection[str]) -> None:
    ec2, ours = session.ec2, where(of_lineage(cluster))
    for table in ec2.describe_route_tables(Filters=ours)["RouteTables"]:
        for link in table.get("Associations", ()):
            if link["RouteTableAssociationId"] not in recorded:
                _undo(ec2.disassociate_route_table, AssociationId=link["RouteTableAssociationId"])
        if table["RouteTableId"] not in recorded:
            _undo(ec2.delete_route_table, RouteTableId=table["RouteTableId"])
    for subnet in ec2.describe_subnets(Filters=ours)["Subnets"]:
        if subnet["SubnetId"] not in recorded:
            _undo(ec2.delete_subnet, SubnetId=subnet["SubnetId"])
    for gateway in ec2.describe_internet_gateways(Filters=ours)["InternetGateways"]:
        if gateway["InternetGatewayId"] not in recorded:
            for attachment in gateway.get("Attachments", ()):
                _undo(
                    ec2.detach_internet_gateway,
                    InternetGatewayId=gateway["InternetGatewayId"],
                    VpcId=attachment["VpcId"],
                )
            _undo(ec2.delete_internet_gateway, InternetGatewayId=gateway["InternetGatewayId"])
    for vpc in ec2.describe_vpcs(Filters=ours)["Vpcs"]:
        if vpc["VpcId"] not in recorded:
            _undo(ec2.delete_vpc, VpcId=vpc["VpcId"])
