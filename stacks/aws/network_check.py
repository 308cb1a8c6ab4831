"""Finds the subnets that a cluster can use. It only reads: muster never changes a network that it did not make."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from muster.schemas.diagnostics import Diagnostic, error, failure, listed, note, warning
from muster.schemas.spec import Network
from muster.stacks.aws import reachability
from muster.stacks.aws.names import LINEAGE_TAG
from muster.stacks.aws.session import Session, if_allowed, tag, where
from muster.stacks.errors import CloudError


@dataclass(frozen=True)
class Subnet:
    id: str
    zone: str
    vpc: str
    maps_public_address: bool


@dataclass
class NetworkCheck:
    session: Session
    network: Network
    warn: Callable[[Diagnostic], None]

    def usable_subnets(self, zones: Collection[str], needed: int, pinned: str | None) -> list[Subnet]:
        """At most one for each zone, and at least one in all."""
        ec2, network = self.session.ec2, self.network
        given = [pinned] if pinned else list(network.subnets)
        scope = {"vpc-id": self._vpc()} if not given or (network.vpc and not pinned) else {}
        pages = ec2.get_paginator("describe_subnets").paginate(
            Filters=where({**scope, **({"subnet-id": given} if given else {})})
        )
        described = [subnet for page in pages for subnet in page["Subnets"]]
        if missing := set(given) - {subnet["SubnetId"] for subnet in described}:
            raise self._elsewhere(
                f"{listed(sorted(missing))} is not in {network.vpc or 'any VPC'}", "Check network.subnets."
            )
        vpcs = sorted({subnet["VpcId"] for subnet in described})
        if len(vpcs) != 1:
            detail = f"The subnets are in {listed(vpcs)}." if vpcs else f"{scope['vpc-id']} has no subnet."
            raise failure("No usable subnet", detail, "Give subnets of one VPC, or set network: {create: true}.")
        lacks, shut_in = self._reachability(vpcs[0], [subnet["SubnetId"] for subnet in described])
        for subnet in described:
            if subnet.get("AvailableIpAddressCount", needed) < needed:
                lacks.setdefault(subnet["SubnetId"], f"it has fewer than {needed} free addresses. Use a larger one")
        in_zones = [subnet for subnet in described if subnet["AvailabilityZone"] in zones]
        if not in_zones:
            raise self._elsewhere(
                f"{vpcs[0]} has no subnet in {listed(sorted(zones))}, where the machine is offered", "Add one."
            )
        subnets = [
            Subnet(s["SubnetId"], s["AvailabilityZone"], s["VpcId"], s.get("MapPublicIpOnLaunch", False))
            for s in in_zones
        ]
        if any(found.id not in lacks and found.id not in shut_in for found in subnets):
            subnets = [found for found in subnets if found.id not in shut_in]
        best: dict[str, Subnet] = {}
        for found in sorted(subnets, key=lambda s: (s.zone, s.maps_public_address == network.use_internal_ips, s.id)):
            if found.id not in lacks:
                best.setdefault(found.zone, found)
        if not best:
            reasons = "".join(f"\n{s.id} in {s.zone}: {lacks[s.id]}." for s in subnets[:20])
            fix = "Mend one of them, name others in network.subnets, or set network: {create: true}."
            raise failure(
                "No usable subnet", f"SSH could not reach a machine in {vpcs[0]}, so none was made.{reasons}", fix
            )
        self._check_groups(vpcs[0])
        if isolated := [found.id for found in best.values() if found.id in shut_in]:
            detail = f"{listed(isolated)} has no default route for private addresses, so downloads will fail there."
            self.warn(warning("No way out", detail, "Route 0.0.0.0/0 to a NAT gateway, unless that is meant."))
        if not (pinned or network.use_internal_ips or (first := next(iter(best.values()))).maps_public_address):
            self.warn(note("Public addresses", f"{first.id} gives none by itself, so each machine asks for one."))
        return list(best.values())

    def _elsewhere(self, detail: str, fix: str) -> CloudError:
        return CloudError("quota", error("No such network", f"In {self.session.region}, {detail}.", fix))

    def _vpc(self) -> str:
        name = self.network.vpc
        condition = "is-default" if not name else "vpc-id" if name.startswith("vpc-") else "tag:Name"
        pages = self.session.ec2.get_paginator("describe_vpcs").paginate(Filters=where({condition: name or "true"}))
        found = [vpc["VpcId"] for page in pages for vpc in page["Vpcs"]]
        if not found and not name:  # an account whose only VPC is not the default one means that one
            found = [
                vpc["VpcId"]
                for vpc in self.session.ec2.describe_vpcs()["Vpcs"]
                if not tag(vpc.get("Tags"), LINEAGE_TAG)
            ]
            found = found if len(found) == 1 else []
        if not found:
            raise self._elsewhere(
                f"there is no {f'VPC {name}' if name else 'default VPC'}",
                "Set network.vpc, or network: {create: true}.",
            )
        if len(found) > 1:
            raise failure("Several VPCs", f'{listed(found)} are all called "{name}".', "Give network.vpc an id.")
        return found[0]

    def _reachability(self, vpc: str, subnets: list[str]) -> tuple[dict[str, str], set[str]]:
        """What keeps SSH from each subnet, and the private ones from which nothing gets out."""
        ec2, sources, in_vpc = self.session.ec2, self.network.ssh_from, where({"vpc-id": vpc})
        public = not self.network.use_internal_ips
        lacks: dict[str, str | None] = {}
        shut_in: set[str] = set()
        gateways = None
        with if_allowed("the gateway", self.warn):
            attached = ec2.describe_internet_gateways(Filters=where({"attachment.vpc-id": vpc}))["InternetGateways"]
            gateways = [gateway["InternetGatewayId"] for gateway in attached]
        with if_allowed("the routes", self.warn):
            pages = ec2.get_paginator("describe_route_tables").paginate(Filters=in_vpc)
            tables = [table for page in pages for table in page["RouteTables"]]
            if public:
                lacks = {subnet: reachability.route_problem(subnet, tables, gateways, sources) for subnet in subnets}
            else:
                shut_in = {subnet for subnet in subnets if not reachability.has_private_way_out(subnet, tables)}
        with if_allowed("the network ACLs", self.warn):
            acls = [
                acl
                for page in ec2.get_paginator("describe_network_acls").paginate(Filters=in_vpc)
                for acl in page["NetworkAcls"]
            ]
            lacks = {
                subnet: lacks.get(subnet) or reachability.acl_problem(subnet, acls, sources, public=public)
                for subnet in subnets
            }
        return {subnet: lack for subnet, lack in lacks.items() if lack}, shut_in

    def _check_groups(self, vpc: str) -> None:
        if not (wanted := list(self.network.security_groups)):
            return
        with if_allowed("the security groups", self.warn):
            groups = self.session.ec2.describe_security_groups(Filters=where({"vpc-id": vpc, "group-id": wanted}))[
                "SecurityGroups"
            ]
            if missing := set(wanted) - {group["GroupId"] for group in groups}:
                raise self._elsewhere(f"{listed(sorted(missing))} is not in {vpc}", "Check network.security_groups.")
            if not reachability.groups_admit_ssh(groups):
                fix = "Allow TCP 22 in one of them, or leave security_groups out for a group of muster's own."
                raise failure("Port 22 is closed", f"No rule of {listed(wanted)} admits SSH.", fix)
