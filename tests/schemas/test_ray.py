"""Ray files, from their text to a spec and to a cloud's machines."""

import contextlib
import copy
import json
import random

import jsonschema
import pytest
import yaml
from msgspec.structs import replace

import muster
from muster.schemas.diagnostics import has_errors
from muster.schemas.loader import claimed_name, secrets_in
from muster.schemas.ray.reader import read_ray
from muster.schemas.settings import Settings
from muster.schemas.spec import Container, Mount, Network, Opening, Overrides, Resources, SshHost
from muster.schemas.yaml_reader import read_yaml
from muster.stacks import registry
from muster.stacks.machines import Site
from tests.support.mirror import CHECKOUT

AWS = yaml.safe_load("""
cluster_name: mixed
max_workers: 5
head_node_type: small
provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1b, us-east-1a
  security_group:
    GroupName: research
    IpPermissions:
      - {IpProtocol: TCP, FromPort: 22, ToPort: 22, IpRanges: [{CidrIp: 203.0.113.0/24}]}
      - {IpProtocol: udp, FromPort: 9000, ToPort: 9010, IpRanges: [{CidrIp: 0.0.0.0/0}]}
auth: {ssh_user: ec2-user, ssh_proxy_command: tunnel %h, ssh_proxy_use_node_id: true}
docker: {container_name: box, image: base, head_image: lead, run_options: [-v /a:/a], worker_run_options: [--init]}
available_node_types:
  small:
    node_config:
      InstanceType: m6i.large
      IamInstanceProfile: {Arn: "arn:aws:iam::123456789012:instance-profile/team/reader"}
      SubnetIds: [subnet-0a, subnet-0b]
    min_workers: 1
  gpu / spot:
    min_workers: 2
    max_workers: 2
    resources: {GPU: 1, half: 0.5}
    labels: {tier: cheap}
    docker: {worker_image: cuda, worker_run_options: [--ipc=host], pull_before_run: false}
    initialization_commands: []
    worker_setup_commands: [own]
    node_config:
      InstanceType: g5.xlarge
      ImageId: ami-0123456789abcdef0
      InstanceMarketOptions: {MarketType: spot, SpotOptions: {MaxPrice: 0.60}}
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: io2, Iops: 5000}}]
      TagSpecifications: [{ResourceType: instance, Tags: [{Key: team, Value: vision}]}]
      NetworkInterfaces: [{DeviceIndex: 0, SubnetId: subnet-0b, Groups: [sg-0c]}]
      Placement: {GroupName: close}
      UserData: "#!/bin/sh\\necho $HOME\\n"
file_mounts: {code/: ./src, /etc/app.ini: app.ini}
rsync_exclude: ["*.log", "cache/***"]
rsync_filter: [.gitignore]
cluster_synced_files: [made]
initialization_commands: [first]
setup_commands: [shared]
head_setup_commands: [for-head]
worker_setup_commands: [for-workers]
head_start_ray_commands: ['bash -c "ray start --head --autoscaling-config ~/c.yaml"; true']
auth_mode: disabled
envs: {VERSION: "3.10"}
secrets: {TOKEN: written}
ready: [{tcp: 22}]
watch: {run: []}
protect: true
""")
GCP = yaml.safe_load("""
provider: {type: gcp, region: us-central1, availability_zone: us-central1-b, project_id: our-lab}
head_node_type: cpu
available_node_types:
  cpu:
    node_config:
      machineType: zones/us-central1-b/machineTypes/n2-standard-4
      serviceAccounts: [{email: head@our-lab.iam.gserviceaccount.com, scopes: [storage-ro]}]
      networkInterfaces: [{subnetwork: regions/us-central1/subnetworks/ml, accessConfigs: [{type: ONE_TO_ONE_NAT}]}]
  gpu:
    min_workers: 1
    node_config:
      machineType: n1-standard-8
      guestAccelerators: [{acceleratorType: zones/z/acceleratorTypes/nvidia-tesla-t4, acceleratorCount: 2}]
      disks: [{boot: true, autoDelete: true, initializeParams: {diskSizeGb: 120, diskType: pd-ssd}}]
      scheduling: [{preemptible: true}, {onHostMaintenance: TERMINATE}]
      metadata: {items: [{key: startup-script, value: "true"}]}
      tags: {items: [web]}
      labels: {team: vision}
  pod:
    min_workers: 1
    node_config: {acceleratorConfig: {type: V2, topology: 4x4}, runtimeVersion: tpu-vm-base}
""")
OWN = yaml.safe_load("""
provider: {type: local, head_ip: 10.0.0.1, external_head_ip: gate, worker_ips: [10.0.0.2, head, "fe80::1"]}
auth: {ssh_user: me, ssh_private_key: ~/.ssh/lab}
""")
OLDER = yaml.safe_load("""
provider: {type: aws, region: us-east-1}
min_workers: 2
initial_workers: 1
head_node: {}
worker_nodes: {InstanceType: c6i.large, resources: {slots: 3}}
""")


def read(keys, **overrides):
    (document,), _ = read_yaml("ray.yaml", yaml.dump(keys, Dumper=yaml.CSafeDumper, sort_keys=False).encode())
    spec, problems = read_ray(document, Overrides(**overrides), Settings())
    return spec, [document.locate(problem) for problem in problems]


def valid(keys, **overrides):
    spec, problems = read(keys, **overrides)
    assert not has_errors(problems), problems
    return spec


def edited(keys, path, value):
    keys = inner = copy.deepcopy(keys)
    *above, last = path.split("|") if isinstance(path, str) else path
    for key in above:
        inner = inner[key]
    inner[last] = value
    return keys


def counts(spec):
    return {group.name: group.count for group in spec.groups}


@pytest.mark.unit
def test_an_aws_file_is_translated_field_by_field():
    spec = valid(AWS)
    head, extra, gpu = spec.groups
    assert (head.name, extra.name, gpu.name[:9], spec.num_nodes) == ("head", "small", "gpu-spot-", 4)
    place = {"cloud": "aws", "region": "us-east-1"}
    small = Resources(**place, instance_type="m6i.large", instance_profile="reader", wants_ml_image=True)
    assert head.choices == extra.choices == (replace(small, security_groups=("research",)),)
    assert gpu.choices[0] == Resources(
        **place,
        instance_type="g5.xlarge",
        images={"*": "ami-0123456789abcdef0"},
        use_spot=True,
        spot_max_price="0.6",
        disk_size=300,
        disk_type="io2",
        disk_iops=5000,
        labels={"team": "vision"},
        security_groups=("research", "sg-0c"),
        placement_group="close",
        user_data="#!/bin/sh\necho $HOME\n",
    )
    assert spec.network == Network(
        ssh_from=("203.0.113.0/24",),
        subnets=("subnet-0b",),
        ssh_proxy_command="tunnel %h",
        ssh_user="ec2-user",
        zones=("us-east-1a", "us-east-1b"),
        openings=(Opening("udp", 9000, 9010, "0.0.0.0/0"),),
        proxy_takes_id=True,
    )
    proposal = registry.open_catalog("aws").propose(spec, None, None)
    assert proposal.resources[0].open_to_world == ("udp 9000-9010",)
    assert proposal.candidates[0].shapes[gpu.name].accelerators == {"A10G": 1}


@pytest.mark.unit
def test_commands_files_and_containers_follow_rays_rules():
    spec = valid(AWS)
    head, extra, gpu = spec.groups
    setups = [group.role.setup.items for group in spec.groups]
    assert setups == [("shared", "for-head"), ("shared", "for-workers"), ("own",)]
    assert (extra.role.initialize.items, gpu.role.initialize) == (("first",), None)
    assert (head.role.start.items, head.role.start.watch) == (('bash -c "ray start --head"; true',), ())
    assert "$RAY_HEAD_IP:6379" in gpu.role.start.text
    assert gpu.role.variables == {
        "RAY_NODE_TYPE_NAME": "gpu / spot",
        "RAY_OVERRIDE_RESOURCES": '{"GPU":1,"half":0.5}',
        "RAY_OVERRIDE_LABELS": '{"tier":"cheap"}',
    }
    assert head.container == Container("lead", "box", "docker", ("-v /a:/a",), True, True)
    assert (extra.container.image, extra.container.run_options) == ("base", ("-v /a:/a", "--init"))
    assert gpu.container == Container("cuda", "box", "docker", ("-v /a:/a", "--ipc=host"), False, True)
    rules = ((".gitignore",), ("*.log", "cache/"))
    assert spec.mounts == (
        Mount("app.ini", "/etc/app.ini", ("file_mounts", "/etc/app.ini"), *rules),
        Mount("./src", "~/code", ("file_mounts", "code/"), *rules, takes_name=True),
    )
    assert (spec.head_files, spec.keeps_standby, spec.protect, len(spec.ready)) == (("~/made",), True, True, 1)
    assert (spec.envs, spec.secrets) == ({"RAY_AUTH_MODE": "disabled", "VERSION": "3.10"}, ("TOKEN",))


@pytest.mark.unit
def test_a_gcp_file_plans_three_kinds_of_machine_and_stays_in_its_project():
    spec, cloud = valid(GCP), registry.open_catalog("gcp")
    proposal = cloud.propose(spec, None, None)
    (candidate,) = proposal.candidates
    head, gpu, pod = (shape.fields for shape in candidate.shapes.values())
    assert (head["instance_type"], head["scopes"], head["login"]) == ("n2-standard-4", ["storage-ro"], "ubuntu")
    assert (gpu["accelerators"], gpu["disk_size"], gpu["disk_type"]) == ({"T4": 2}, 120, "pd-ssd")
    assert (gpu["use_spot"], gpu["metadata"], gpu["network_tags"]) == (True, {"startup-script": "true"}, ["web"])
    assert (pod["accelerators"], candidate.shapes["pod"].hosts) == ({"tpu-v2-32": 1}, 4)
    assert (spec.network.subnets, spec.keeps_standby, candidate.site.zone) == (("ml",), False, "us-central1-b")
    (waits_for_driver,) = cloud.propose(valid(GCP, workers={"pod": 0}), None, None).ready
    assert " || { nvidia-smi" in waits_for_driver.target  # which the head, with no GPU, passes
    elsewhere = replace(candidate, site=Site("us-central1", "us-central1-b", {"project": "another"}))
    with pytest.raises(muster.MusterError, match="cannot move"):
        cloud.propose(spec, elsewhere, spec)


@pytest.mark.unit
def test_a_cluster_goes_only_where_all_its_machines_are():
    keys = edited(edited(OLDER, "provider", {"type": "aws"}), "worker_nodes", {"InstanceType": "p4de.24xlarge"})
    candidates = registry.open_catalog("aws").propose(valid(keys), None, None).candidates
    assert [candidate.site.region for candidate in candidates[:2]] == ["us-east-1", "us-west-2"]


@pytest.mark.unit
def test_defaults_fill_only_the_top_level_and_a_lone_head_is_announced():
    spec, problems = read({"provider": {"type": "gcp", "region": "us-west1"}})
    assert (spec.name, counts(spec), spec.first_choice.instance_type) == ("default", {"head": 1}, "n1-standard-2")
    assert [p.summary for p in problems if p.severity == "warning"] == ["No autoscaling: the head will be alone"]
    make_token, install = spec.groups[0].role.setup.items
    assert spec.head_files[0] in make_token and "pip install" in install and "RAY_AUTH_MODE" not in spec.envs
    bare = valid({"provider": {"type": "aws"}, "setup_commands": None, "auth": {}}, workers={"ray.worker.default": 3})
    assert (bare.groups[1].role.setup, bare.groups[1].choices[0].use_spot, bare.network.ssh_user) == (None, True, None)


@pytest.mark.unit
def test_the_older_form_is_two_types():
    spec, problems = read(OLDER)
    assert [choice.instance_type for choice in spec.choices] == ["m5.large", "c6i.large"]
    assert (counts(spec), spec.groups[1].role.variables["RAY_OVERRIDE_RESOURCES"]) == (
        {"head": 1, "worker": 2},
        '{"slots":3}',
    )
    assert {p.field for p in problems if p.severity == "warning"} == {("worker_nodes",), ("initial_workers",)}


@pytest.mark.unit
def test_own_hosts_are_a_group_each_so_that_one_can_leave_alone():
    spec = valid(OWN)
    assert spec.first_choice == Resources("ssh", host=SshHost("gate", "me", None, "10.0.0.1", "~/.ssh/lab"))
    assert [group.role.name for group in spec.groups] == ["head", "worker", "worker", "worker"]
    assert len(counts(spec)) == 4 and not spec.keeps_standby
    fewer = valid(edited(OWN, "provider|worker_ips", ["10.0.0.2", "fe80::1"]))
    assert fewer.groups == (*spec.groups[:2], spec.groups[3])
    assert valid(OWN | {"max_workers": 1}).groups == valid(OWN, workers={"worker": 1}).groups == spec.groups[:2]


@pytest.mark.unit
def test_flags_beat_the_file_and_any_file_can_be_rehearsed():
    assert counts(valid(GCP, workers={"gpu": 7, "pod": 0})) == {"head": 1, "gpu": 7}
    spec = valid(OLDER, num_nodes=5, name="other", envs={"A": "1"})
    assert (spec.num_nodes, spec.name, spec.envs) == (5, "other", {"A": "1"})
    templated = edited(OLDER, "head_node", {"LaunchTemplate": {"LaunchTemplateName": "ours"}})
    for keys in (AWS, GCP, OWN, templated, {"provider": {"type": "azure", "location": "westus2"}}):
        for cloud in ("local", "aws" if keys is GCP else "gcp"):
            spec = valid(keys, cloud=cloud, gpus="T4")
            assert spec.network == Network() and {choice.cloud for choice in spec.choices} == {cloud}
            shapes = registry.open_catalog(cloud).propose(spec, None, None).candidates[0].shapes
            assert [shape.accelerators for shape in shapes.values()] == [{"T4": 1}] * len(spec.groups)


CONFIG = "available_node_types|small|node_config|"
MISTAKES = [
    ({"cluster_name": "x"}, {}, "needs a provider"),
    ({"provider": {"type": "azure"}}, {}, "--cloud"),
    (AWS | {"setup_comands": []}, {}, 'Did you mean "setup_commands"'),
    (AWS | {"head_node_type": "smal"}, {}, 'Did you mean "small"'),
    (AWS | {"max_workers": 2}, {}, "Set max_workers: 3"),
    (AWS | {"head_node": {"InstanceType": "m5.large"}}, {}, "cannot be used with"),
    (AWS | {"docker": {"image": "base"}}, {}, "needs a container_name"),
    (AWS | {"file_mounts": {"/data": "s3://data"}}, {}, "local files"),
    (AWS | {"cluster_synced_files": ["../up"]}, {}, 'no ".."'),
    (edited(AWS, "provider|aws_credentials", {"aws_access_key_id": "x"}), {}, "must not hold credentials"),
    (edited(AWS, "provider|region", None), {}, "the region of these zones"),
    (edited(AWS, CONFIG + "LaunchTemplate", {"Version": 1}), {}, "hides the machine"),
    (edited(AWS, CONFIG + "Placement", {"Tenancy": "host"}), {}, "shared hardware"),
    (edited(AWS, CONFIG + "ImageID", "ami-0"), {}, 'Did you mean "ImageId"'),
    (edited(AWS, CONFIG + "CpuOptions", {"ThreadsPerCore": 1}), {}, "cannot give a machine this"),
    (edited(AWS, CONFIG + "ImageId", "${AMI}"), {}, "nothing fills variables"),
    (edited(AWS, CONFIG + "SubnetIds", ["subnet-0a"]), {}, "none in common"),
    (edited(AWS, CONFIG + "BlockDeviceMappings", [{"DeviceName": "/dev/sdf"}]), {}, "only its boot disk"),
    (edited(GCP, "available_node_types|gpu|node_config|minCpuPlatform", "Intel"), {}, "cannot give a machine this"),
    (edited(OWN, "provider|coordinator_address", "host:1"), {}, "no coordinator"),
    (edited(OWN, "provider|worker_ips", ["-oProxyCommand=x"]), {}, "an address or a host name"),
    (edited(OWN, "provider|worker_ips", ["10.0.0.1"]), {}, "not listed already"),
    (OWN, {"workers": {"worker": 4}}, "worker_ips lists 3"),
    (GCP, {"workers": {"gpus": 1}}, 'Did you mean "gpu"'),
    (GCP, {"num_nodes": 3}, "--workers GROUP=N"),
    (GCP, {"gpus": "T4"}, "--gpus cannot"),
    (GCP, {"cloud": "ssh"}, "needs hosts"),
]


@pytest.mark.unit
@pytest.mark.parametrize(("keys", "flags", "said"), MISTAKES, ids=[said for *_, said in MISTAKES])
def test_a_mistake_is_one_error_with_its_fix(keys, flags, said):
    (found,) = (problem for problem in read(keys, **flags)[1] if problem.severity == "error")
    assert said in f"{found.detail} {found.fix}" and found.fix


@pytest.mark.unit
def test_a_type_with_no_nodes_may_be_wrong_until_it_gets_one():
    keys = edited(GCP, "available_node_types|spare", {"node_config": {"machineType": "e2-micro", "hostname": "a"}})
    for flags, severity in (({}, "warning"), ({"workers": {"spare": 1}}, "error")):
        assert [p.severity for p in read(keys, **flags)[1] if "hostname" in p.field] == [severity]


def paths_in(value, path=()):
    inner = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, item in inner for found in ((*path, key), *paths_in(item, (*path, key)))]


ODD_VALUES = [None, "", "x y", -1, 1.5, True, [], [None], [[1]], ["x"], {}, {"x": {}}, [{"x": 1}]]


@pytest.mark.parametrize("keys", [AWS, GCP, OWN, OLDER], ids=["aws", "gcp", "hosts", "older"])
def test_no_value_anywhere_gives_a_traceback(keys):
    rng = random.Random(1)
    for path, value in ((path, value) for path in paths_in(keys) for value in rng.sample(ODD_VALUES, 2)):
        spec, problems = read(edited(keys, path, value))
        assert all(problem.line for problem in problems), path
        if not has_errors(problems) and spec.first_choice.cloud != "ssh":
            with contextlib.suppress(muster.MusterError):
                registry.open_catalog(spec.first_choice.cloud).propose(spec, None, None)


@pytest.mark.unit
def test_a_file_is_recognised_and_the_planners_errors_point_into_it(here):
    path = here / "any.yaml"
    path.write_text("cluster_name: mine\nsecrets: {TOKEN: written}\nprovider:\n  type: aws\n  region: us-esat-1\n")
    assert (claimed_name(path), secrets_in(path)) == ("mine", {"TOKEN": "written"})
    with pytest.raises(muster.MusterError) as refusal:
        muster.plan(muster.load(path))
    assert [(d.summary, d.line) for d in refusal.value.diagnostics if d.severity == "error"] == [("Unknown region", 5)]


@pytest.mark.unit
def test_the_published_schema_is_sound_and_the_example_keeps_to_it():
    jsonschema.Draft202012Validator.check_schema(json.loads((CHECKOUT / "schemas/ray.schema.json").read_text()))
    assert muster.load(CHECKOUT / "examples/ray/ray.yaml")[0].spec.num_nodes == 3
