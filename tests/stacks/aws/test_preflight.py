"""What is found before anything is made. `doctor` and `apply` share these checks."""

import pytest


class Vpc:
    def __init__(self, aws):
        self.ec2 = aws.client("ec2")
        tags = [{"ResourceType": "vpc", "Tags": [{"Key": "Name", "Value": "research"}]}]
        self.id = self.ec2.create_vpc(CidrBlock="10.0.0.0/16", TagSpecifications=tags)["Vpc"]["VpcId"]
        in_vpc = [{"Name": "vpc-id", "Values": [self.id]}]
        self.main_table = self.ec2.describe_route_tables(Filters=in_vpc)["RouteTables"][0]["RouteTableId"]
        self.acl = self.ec2.describe_network_acls(Filters=in_vpc)["NetworkAcls"][0]["NetworkAclId"]
        self.gateway = self.ec2.create_internet_gateway()["InternetGateway"]["InternetGatewayId"]
        self.ec2.attach_internet_gateway(InternetGatewayId=self.gateway, VpcId=self.id)
        self._subnets = 0

    def subnet(self, zone="a", routed=False):
        self._subnets += 1
        made = self.ec2.create_subnet(
            VpcId=self.id, CidrBlock=f"10.0.{self._subnets}.0/24", AvailabilityZone=f"us-east-1{zone}"
        )
        subnet = made["Subnet"]["SubnetId"]
        if routed:
            table = self.ec2.create_route_table(VpcId=self.id)["RouteTable"]["RouteTableId"]
            self.ec2.create_route(RouteTableId=table, DestinationCidrBlock="0.0.0.0/0", GatewayId=self.gateway)
            self.ec2.associate_route_table(RouteTableId=table, SubnetId=subnet)
        return subnet


def changes_made(aws):
    return [c.action for c in aws.calls if c.key != "test" and not c.action.startswith(("Describe", "Get", "HEAD"))]


@pytest.mark.slow
def test_a_vpc_with_no_route_out_is_refused_before_anything_is_made(lab, aws):
    ec2 = aws.client("ec2")
    for subnet in ec2.describe_subnets()["Subnets"]:
        ec2.delete_subnet(SubnetId=subnet["SubnetId"])
    (gateway,) = ec2.describe_internet_gateways()["InternetGateways"]
    ec2.detach_internet_gateway(InternetGatewayId=gateway["InternetGatewayId"], VpcId=subnet["VpcId"])
    ec2.delete_vpc(VpcId=ec2.describe_vpcs()["Vpcs"][0]["VpcId"])
    vpc = Vpc(aws)
    subnet = vpc.subnet()
    aws.spec({"region": None})
    said = f"{subnet} in us-east-1a: its route table {vpc.main_table} (the VPC's main one) has no route to an internet"
    assert said in lab.apply(code=1).err
    assert said in lab.run("doctor", "train.yaml", code=1).out
    assert (changes_made(aws), lab.json("status")["clusters"]) == ([], [])


@pytest.mark.slow
def test_one_good_subnet_among_bad_ones_is_used_and_the_network_is_not_changed(lab, aws):
    vpc = Vpc(aws)
    _, _, good, _ = vpc.subnet("a"), vpc.subnet("b"), vpc.subnet("b", routed=True), vpc.subnet("c")
    group = vpc.ec2.create_security_group(GroupName="ours", Description="ours", VpcId=vpc.id)["GroupId"]
    aws.spec(network={"vpc": "research", "security_groups": [group]}, run="echo up")
    assert "Port 22 is closed" in lab.apply(code=1).err
    vpc.ec2.authorize_security_group_ingress(
        GroupId=group, IpProtocol="tcp", FromPort=22, ToPort=22, CidrIp="0.0.0.0/0"
    )
    aws.fail("DescribeNetworkAcls", 403, "UnauthorizedOperation")
    result = lab.apply()
    assert result.by_rank() == {0: ["up"]} and "did not check the network ACLs" in result.err
    (instance,) = aws.alive()
    assert (instance.subnet_id, [found.id for found in instance.dynamic_group_list]) == (good, [group])
    assert set(changes_made(aws)) <= {"ImportKeyPair", "RunInstances", "CreateTags", "ModifyInstanceAttribute"}


def test_doctor_says_once_that_it_has_no_access(lab, aws):
    aws.spec()
    aws.fail("GetCallerIdentity", 403, "InvalidClientTokenId")
    found = lab.json("doctor", "train.yaml", code=1)["diagnostics"]
    assert [each["severity"] for each in found if each["summary"] == "AWS refused the credentials"] == ["error"]


def test_doctor_names_an_acl_and_a_detached_gateway(lab, aws):
    vpc = Vpc(aws)
    aws.spec(network={"subnets": [vpc.subnet(routed=True)]})
    assert "The preflight passes in us-east-1a" in lab.run("doctor", "train.yaml").out
    rule = {"RuleNumber": 1, "Protocol": "6", "RuleAction": "deny", "CidrBlock": "0.0.0.0/0", "Egress": False}
    vpc.ec2.create_network_acl_entry(NetworkAclId=vpc.acl, PortRange={"From": 22, "To": 22}, **rule)
    assert f"{vpc.acl} denies port 22" in lab.run("doctor", "train.yaml", code=1).out
    vpc.ec2.detach_internet_gateway(InternetGatewayId=vpc.gateway, VpcId=vpc.id)
    assert f"{vpc.gateway}, which is not attached" in lab.run("doctor", "train.yaml", code=1).out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"resources": {"image_id": "ami-00000000000000005"}}, "Set resources.disk_size to 384 or more"),
        ({"resources": {"image_id": "ami-00000000000000004"}}, "is for arm64"),
        ({"file_mounts": {"/d": "s3://missing/x"}}, "s3://missing does not exist"),
    ],
)
def test_a_permanent_mistake_is_neither_retried_nor_taken_elsewhere(lab, aws, keys, said):
    aws.spec(**keys | {"resources": {"region": None, **keys.get("resources", {})}})
    assert said in lab.apply("--retry-until-up", code=1).err
    assert (changes_made(aws), {call.region for call in aws.calls}) == ([], {"us-east-1"})


@pytest.mark.slow
def test_a_reservation_decides_the_zone(lab, aws):
    aws.gaps.reservations["cr-1"] = {"instanceType": "g5.xlarge", "state": "active", "availabilityZone": "us-east-1c"}
    aws.spec({"accelerators": "A10G", "reservation": "cr-1"})
    assert "The preflight passes in us-east-1c." in lab.run("doctor", "train.yaml").out
    aws.spec({"accelerators": "T4", "reservation": "cr-1"})
    assert "The reservation does not match" in lab.run("doctor", "train.yaml", code=1).out


def test_missing_credentials_are_named(lab, aws):
    aws.spec()
    del lab.env["AWS_ACCESS_KEY_ID"], lab.env["AWS_SECRET_ACCESS_KEY"]
    assert "No AWS credentials" in lab.apply(code=1).err
    assert aws.calls == []
