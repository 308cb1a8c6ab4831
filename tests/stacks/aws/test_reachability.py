"""Whether a subnet's routes and ACLs let SSH through, and how AWS's errors are classified."""

import pytest

from muster.stacks.aws.errors import classify
from muster.stacks.aws.reachability import acl_problem, route_problem

pytestmark = pytest.mark.unit
LOCAL = {"DestinationCidrBlock": "10.0.0.0/16", "GatewayId": "local"}
OUT = {"DestinationCidrBlock": "0.0.0.0/0", "GatewayId": "igw-1"}
OFFICE = "203.0.113.0/24"


@pytest.mark.parametrize(
    ("routes", "sources", "said"),
    [
        ([OUT], [], None),
        ([], [], "no route"),
        ([OUT | {"State": "blackhole"}], [], "blackhole"),
        ([{"DestinationCidrBlock": "0.0.0.0/0", "NatGatewayId": "nat-1"}], [], "through nat-1"),
        ([OUT | {"DestinationCidrBlock": OFFICE}], [OFFICE], None),
        ([OUT, {"DestinationCidrBlock": OFFICE, "GatewayId": "vgw-1"}], [OFFICE], "through vgw-1"),
    ],
)
def test_a_subnets_own_table_beats_the_main_one(routes, sources, said):
    main = {"RouteTableId": "rtb-main", "Associations": [{"Main": True}], "Routes": [LOCAL, OUT]}
    own = {"RouteTableId": "rtb-own", "Associations": [{"SubnetId": "s"}], "Routes": [LOCAL, *routes]}
    problem = route_problem("s", [main, own], ["igw-1"], sources)
    assert problem is None if said is None else said in problem and "rtb-own" in problem
    assert route_problem("another", [main, own], ["igw-1"], sources) is None


def rule(number, action, egress=False, block="0.0.0.0/0", ports=None):
    limits = {"Protocol": "6", "PortRange": {"From": ports[0], "To": ports[1]}} if ports else {"Protocol": "-1"}
    return {"RuleNumber": number, "RuleAction": action, "Egress": egress, "CidrBlock": block, **limits}


@pytest.mark.parametrize(
    ("rules", "said"),
    [
        ([rule(100, "allow"), rule(100, "allow", True)], None),
        ([rule(100, "allow"), rule(50, "deny", block="198.51.100.0/24"), rule(100, "allow", True)], None),
        ([rule(100, "allow"), rule(50, "deny", ports=(22, 22)), rule(100, "allow", True)], "denies port 22"),
        ([rule(100, "allow", block="10.0.0.0/16"), rule(100, "allow", True)], "denies port 22"),
        ([rule(100, "allow", ports=(22, 22)), rule(100, "allow", True, ports=(443, 443))], "replies"),
    ],
)
def test_the_lowest_acl_rule_decides_and_replies_must_get_out(rules, said):
    problem = acl_problem(
        "s", [{"NetworkAclId": "acl", "Associations": [{"SubnetId": "s"}], "Entries": rules}], [], public=True
    )
    assert problem is None if said is None else said in problem


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("unexpected state 'shutting-down'. last error: Server.InsufficientInstanceCapacity: None left", "capacity"),
        ("operation error IAM: PutRolePolicy, RequestID: 1, ConcurrentModification: Try again", "transient"),
    ],
)
def test_a_code_is_found_in_any_wrapping(text, kind):
    assert classify(text).kind == kind


def test_an_unknown_error_is_permanent_and_a_denial_names_its_action():
    assert classify("operation error EC2: RunInstances, api error Novel: what?").kind == "permanent"
    denied = "An error occurred (AccessDenied) when calling the X operation: not authorized to perform: iam:PassRole on"
    assert "Allow iam:PassRole." in classify(denied).diagnostics[0].fix
