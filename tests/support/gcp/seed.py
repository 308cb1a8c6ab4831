"""What a new project holds, and Google's public images."""

from tests.support.gcp.world import COMPUTE, DEFAULT_ACCOUNT, HOME, PROJECT

REGIONS = {"us-central1": "abcf", "us-east1": "bcd", "us-west1": "abc", "europe-west4": "abc"}
ZONES = [f"{region}-{letter}" for region, letters in REGIONS.items() for letter in letters]
_TPU_ZONES = ("us-central1-b", "us-central1-c", "us-central1-f", "europe-west4-a")
_TPU_SIZES = {
    "v2": (8, 32, 128, 256, 512),
    "v3": (8, 32, 64, 128),
    "v4": (8, 16, 32, 64),
    "v5p": (8, 16, 32, 64),
    "v5litepod": (1, 4, 8, 16, 32, 64),
    "v6e": (1, 4, 8, 16, 32, 64),
}
_IMAGES = [  # project, family, dates (all but the last are deprecated), size in GB
    ("ubuntu-os-cloud", "ubuntu-2404-lts-amd64", ("20260115", "20260320"), 10),
    ("ubuntu-os-cloud", "ubuntu-2404-lts-arm64", ("20260320",), 10),
    ("ubuntu-os-cloud", "ubuntu-2204-lts", ("20260318",), 10),
    ("deeplearning-platform-release", "common-cu128-ubuntu-2204-nvidia-570", ("20251013", "20260129", "20260320"), 50),
    ("deeplearning-platform-release", "common-cu128-ubuntu-2404-nvidia-570", ("20260129", "20260305"), 50),
    ("deeplearning-platform-release", "pytorch-2-7-cu128-ubuntu-2204-nvidia-570", ("20260401",), 100),
]


def add_internet_route(world, network):
    return world.add(
        f"global/routes/default-route-{world.number()}",
        network=network["selfLink"],
        destRange="0.0.0.0/0",
        priority=1000,
        nextHopGateway=f"{COMPUTE}{HOME}/global/gateways/default-internet-gateway",
    )


def add_automatic_subnets(world, network):
    for index, region in enumerate(REGIONS):
        subnet = world.add(
            f"regions/{region}/subnetworks/{network['name']}",
            network=network["selfLink"],
            ipCidrRange=f"10.{128 + 2 * index}.0.0/20",
            privateIpGoogleAccess=False,
            purpose="PRIVATE",
            stackType="IPV4_ONLY",
        )
        network.setdefault("subnetworks", []).append(subnet["selfLink"])


def seed(world):
    network = world.add("global/networks/default", autoCreateSubnetworks=True)
    add_automatic_subnets(world, network)
    add_internet_route(world, network)
    rule = {"network": network["selfLink"], "direction": "INGRESS", "priority": 65534, "disabled": False}
    ssh = [{"IPProtocol": "tcp", "ports": ["22"]}]
    world.add("global/firewalls/default-allow-ssh", sourceRanges=["0.0.0.0/0"], allowed=ssh, **rule)
    account = f"{HOME}/serviceAccounts/{DEFAULT_ACCOUNT}"
    world.resources[account] = {"name": account, "email": DEFAULT_ACCOUNT, "projectId": PROJECT}
    for zone in _TPU_ZONES:
        world.tpu_types[zone] = [f"{kind}-{size}" for kind, sizes in _TPU_SIZES.items() for size in sizes]
    for project, family, dates, size in _IMAGES:
        for date in dates:
            world.add(
                f"projects/{project}/global/images/{family.replace('lts', 'noble' if '2404' in family else 'jammy')}"
                f"-v{date}",
                family=family,
                status="READY",
                diskSizeGb=str(size),
                architecture="ARM64" if "arm64" in family else "X86_64",
                creationTimestamp=f"{date[:4]}-{date[4:6]}-{date[6:]}T08:00:00.000-07:00",
                guestOsFeatures=[{"type": "UEFI_COMPATIBLE"}, {"type": "GVNIC"}],
                **({} if date == dates[-1] else {"deprecated": {"state": "DEPRECATED"}}),
            )
