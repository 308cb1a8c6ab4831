"""Translates an EC2 RunInstances request, and a security group's rules, into muster's types."""

import ipaddress
import re
from collections.abc import Iterator

from muster.schemas.ray import machine
from muster.schemas.ray.machine import NodeConfig, distinct
from muster.schemas.ray.open_keys import OpenKeys
from muster.schemas.spec import Opening, Resources

_ROOT_DEVICES = ("/dev/sda1", "/dev/xvda")
_PROTOCOLS = {"all": "-1", "6": "tcp", "17": "udp", "1": "icmp"}


def read_node_config(config: OpenKeys, *, is_private: bool) -> NodeConfig:
    if not (config["InstanceType"] or config["LaunchTemplate"]):
        config["InstanceType"].invalid("a machine type like m6i.large")
    config["LaunchTemplate"].reject("a template hides the machine from a plan.", "Write its settings in node_config.")
    config["KeyName"].ignore(machine.OWN_KEY, machine.HOW_TO_LOG_IN)
    for key in ("MinCount", "MaxCount"):
        config[key].ignore("min_workers gives the count.")
    config["MetadataOptions"]["HttpTokens"].allow("required", because="machines take only IMDSv2.")
    config["MetadataOptions"]["HttpEndpoint"].allow("enabled", because="a machine reads its key from there.")
    config["MetadataOptions"]["HttpPutResponseHopLimit"].allow("2", because="the limit is 2.")
    config["Placement"]["Tenancy"].allow("default", because="machines run on shared hardware.")
    reservation = config["CapacityReservationSpecification"]
    reservation["CapacityReservationPreference"].allow("open", because="a machine may use any open reservation.")
    image, disk, profile = config["ImageId"].text, _boot_disk(config), config["IamInstanceProfile"]
    is_default_image = image.lower() in ("", "latest_dlami")
    resources = Resources(
        instance_type=config["InstanceType"].text or None,
        images={} if is_default_image else {"*": image},
        wants_ml_image=is_default_image,
        use_spot=_is_spot(config["InstanceMarketOptions"]),
        spot_max_price=_price(config["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"]),
        disk_size=disk["VolumeSize"].number,
        disk_type=disk["VolumeType"].text.lower() or None,
        disk_iops=disk["Iops"].number,
        disk_throughput=disk["Throughput"].number,
        ebs_optimized=config["EbsOptimized"].flag,
        labels=dict(sorted(_tags(config))),
        reservation=reservation["CapacityReservationTarget"]["CapacityReservationId"].text or None,
        instance_profile=max(profile["Name"].text, profile["Arn"].text.rpartition("/")[2]) or None,
        placement_group=config["Placement"]["GroupName"].text or None,
        user_data=config["UserData"].script or None,
    )
    link = _interface(config, is_private)
    subnets = [*config["SubnetIds"].items(), config["SubnetId"], link["SubnetId"]]
    groups = [*config["SecurityGroupIds"].items(), *link["Groups"].items()]
    return NodeConfig(
        resources,
        zones=distinct(config["Placement"]["AvailabilityZone"].text),
        subnets=distinct(*(subnet.text for subnet in subnets)),
        firewall=distinct(*(group.text for group in groups)),
    )


def _boot_disk(config: OpenKeys) -> OpenKeys:
    boot = None
    for device in config["BlockDeviceMappings"].items():
        if boot is None and device["DeviceName"].text in _ROOT_DEVICES:
            boot = device["Ebs"]
        else:
            device.reject(machine.ONE_DISK, f"Raise the VolumeSize of {_ROOT_DEVICES[0]} instead.")
    if boot is None:
        return config.absent()
    boot["DeleteOnTermination"].allow("true", "yes", because=machine.DISK_IS_DELETED)
    if not boot["Encrypted"].flag:
        boot["Encrypted"].ignore("every disk is encrypted.")
    return boot


def _is_spot(market: OpenKeys) -> bool:
    market["MarketType"].allow("spot", because="a machine is on demand, or spot.")
    reason = "spot requests are one-time, so that none outlives its node."
    market["SpotOptions"]["SpotInstanceType"].allow("one-time", because=reason)
    market["SpotOptions"]["InstanceInterruptionBehavior"].allow("terminate", because=reason)
    return market["MarketType"].text.lower() == "spot"


def _price(price: OpenKeys) -> str | None:
    if price.text and not re.fullmatch(r"[0-9]{0,6}\.?[0-9]{1,6}", price.text):
        price.invalid("a price in US dollars an hour")
    return price.text or None


def _tags(config: OpenKeys) -> Iterator[tuple[str, str]]:
    for entry in config["TagSpecifications"].items():
        if entry["ResourceType"].text not in ("instance", "volume"):
            entry["Tags"].ignore("muster tags only machines and their disks.")
            continue
        for tag in entry["Tags"].items():
            key, value = tag["Key"].script, tag["Value"].script
            if key == "Name":
                tag.ignore("muster names each machine itself.")
            elif key:
                yield key, value
            else:
                tag["Key"].invalid("a tag's name")


def _interface(config: OpenKeys, is_private: bool) -> OpenKeys:
    link = config["NetworkInterfaces"].single(machine.ONE_INTERFACE)
    for key in ("DeviceIndex", "NetworkCardIndex"):
        link[key].allow("0", because=machine.ONE_INTERFACE)
    link["InterfaceType"].allow("interface", because="muster attaches no EFA.")
    link["DeleteOnTermination"].allow("true", "yes", because="an interface is deleted with its machine.")
    link["Description"].ignore("muster does not describe interfaces.")
    if (public := link["AssociatePublicIpAddress"]) and public.flag == is_private:
        public.reject(machine.ALL_PUBLIC_OR_NONE, "Make the two agree.")
    return link


def read_openings(permissions: OpenKeys) -> Iterator[Opening]:
    for rule in permissions.items():
        typed = rule["IpProtocol"].text.lower()
        protocol = _PROTOCOLS.get(typed, typed)
        if not re.fullmatch(r"-1|tcp|udp|icmp|icmpv6|[0-9]{1,3}", protocol):
            rule["IpProtocol"].invalid("tcp, udp, icmp or -1")
        ends = [rule["FromPort"].text, rule["ToPort"].text]
        if protocol == "-1":
            ends = ["0", "0"]
        if not all(re.fullmatch(r"-1|[0-9]{1,5}", end) and int(end) <= 65535 for end in ends):
            rule.invalid("a rule with a FromPort and a ToPort up to 65535")
            ends = ["0", "0"]
        if not (sources := list(_sources(rule))):
            rule.ignore("it names no source.")
        yield from (Opening(protocol, int(ends[0]), int(ends[1]), source) for source in sources)


def _sources(rule: OpenKeys) -> Iterator[str]:
    for section, key in (("IpRanges", "CidrIp"), ("Ipv6Ranges", "CidrIpv6"), ("UserIdGroupPairs", "GroupId")):
        for entry in rule[section].items():
            entry["Description"].ignore("muster does not describe rules.")
            text = entry[key].text
            try:
                is_group = key == "GroupId" and re.fullmatch("sg-[0-9a-f]+", text)
                yield text if is_group else str(ipaddress.ip_network(text, strict=False))
            except ValueError:
                entry[key].invalid("a security group's id" if key == "GroupId" else "a range like 203.0.113.0/24")
