"""Plans of AWS clusters that exist: beside OpenTofu, and large ones beside a small one."""

import collections
import contextlib
import json
import os
import shutil
import subprocess
from unittest import mock

import yaml
from msgspec.structs import replace

from benchmarks.measuring import Side, compare, goal, new_lab
from benchmarks.peers import PROGRAMS
from muster.engine.state.store import Store
from muster.engine.state.transaction import Transaction
from tests.support.aws.emulator import Emulator
from tests.support.lab import MUSTER
from tests.support.mirror import AWS_TOOLS

NODES, MANY_NODES, MANY_SPECS = 4, 1000, 100
RESOURCES = {"cloud": "aws", "region": "us-east-1", "accelerators": "A10G:1"}
TOFU = PROGRAMS / "tofu"
CONFIGURATION = """
    terraform {
      required_providers { aws = { source = "registry.terraform.io/hashicorp/aws" } }
    }
    variable "made" { type = map(string) }
    provider "aws" {
      region                      = "us-east-1"
      skip_credentials_validation = true
      skip_metadata_api_check     = true
      skip_region_validation      = true
      skip_requesting_account_id  = true
    }
    resource "aws_key_pair" "key" {
      key_name   = "tofu"
      public_key = var.made.public_key
    }
    resource "aws_placement_group" "placement" {
      name     = "tofu"
      strategy = "cluster"
    }
    resource "aws_security_group" "firewall" {
      name   = "tofu"
      vpc_id = var.made.vpc
      ingress {
        protocol  = "-1"
        from_port = 0
        to_port   = 0
        self      = true
      }
      ingress {
        protocol    = "tcp"
        from_port   = 22
        to_port     = 22
        cidr_blocks = ["0.0.0.0/0"]
      }
      egress {
        protocol    = "-1"
        from_port   = 0
        to_port     = 0
        cidr_blocks = ["0.0.0.0/0"]
      }
    }
    resource "aws_instance" "node" {
      count                       = var.made.nodes
      ami                         = var.made.ami
      instance_type               = var.made.instance_type
      subnet_id                   = var.made.subnet
      key_name                    = aws_key_pair.key.key_name
      placement_group             = aws_placement_group.placement.name
      vpc_security_group_ids      = [aws_security_group.firewall.id]
      associate_public_ip_address = true
      root_block_device {
        volume_type = "gp3"
        volume_size = 256
        encrypted   = true
      }
      metadata_options { http_tokens = "required" }
      tags = { Name = "tofu-${count.index}" }
    }
"""


def apply_with_muster(lab, aws):
    lab.env |= aws.environment(lab.env["PATH"])
    lab.write("work/job.sh", "true\n")
    network = {"ssh_proxy_command": aws.proxy_command}
    steps = {"workdir": "work", "setup": "true", "run": "bash job.sh", "ready": []}
    lab.spec(resources=RESOURCES, network=network, num_nodes=NODES, **steps)
    lab.apply()


def mirror_provider(mirror):
    """OpenTofu hashes its provider at every plan, and this build has the symbols that HashiCorp's own lacks."""
    (binary,) = (AWS_TOOLS / "plugins").glob("*/*/aws/*/*/terraform-provider-*")
    copy = mirror / binary.relative_to(AWS_TOOLS / "plugins")
    copy.parent.mkdir(parents=True)
    subprocess.run(["strip", "-o", copy, binary], check=True)


def apply_with_tofu(lab, aws, model):
    """Makes the resources of the model's cluster once more, in the same account."""
    mirror_provider(lab.root / "mirror")
    settings = f'provider_installation {{\n  filesystem_mirror {{ path = "{lab.root}/mirror" }}\n}}\n'
    lab.env |= aws.environment(lab.env["PATH"]) | {"TF_CLI_CONFIG_FILE": str(lab.write("tofurc", settings))}
    instance = aws.alive()[0]
    made = {
        "nodes": NODES,
        "public_key": instance.ec2_backend.key_pairs[instance.key_name].material_public.decode(),
        "vpc": instance.vpc_id,
        "subnet": instance.subnet_id,
        "ami": instance.image_id,
        "instance_type": instance.instance_type,
    }
    lab.write("main.tf", CONFIGURATION)
    lab.write("terraform.tfvars.json", json.dumps({"made": made}))
    for words in (["init"], ["apply", "-auto-approve"]):
        Side(f"tofu {words[0]}", [TOFU, *words, "-input=false", "-no-color"], lab).run()
    if (theirs := kinds_in_tofu(lab)) != (ours := kinds_in_muster(model)):
        raise RuntimeError(f"OpenTofu has made {theirs}, and muster {ours}.")


def kinds_in_tofu(lab):
    resources = json.loads((lab.project / "terraform.tfstate").read_text())["resources"]
    return {each["type"].removeprefix("aws_").replace("_", ""): len(each["instances"]) for each in resources}


def kinds_in_muster(lab):
    (checkpoint,) = lab.project.glob(".muster/clusters/train/pulumi/.pulumi/stacks/*/cluster.json")
    kinds = (each["type"] for each in json.loads(checkpoint.read_text())["checkpoint"]["latest"]["resources"])
    return collections.Counter(kind.rpartition(":")[2].lower() for kind in kinds if kind.startswith("aws:"))


def copy_cluster(model, lab, name, count, **edits):
    """The model's state under another name, with `count` machines like its first, and its spec with the edits."""
    state = Store(str(model.project / ".muster")).require("train")
    machines = tuple(replace(state.machines[0], index=index, id=f"i-{index:017x}") for index in range(count))
    spec = replace(state.spec, name=name, groups=(replace(state.spec.groups[0], count=count),))
    origin = replace(state.origin, file=f"{name}.yaml", claimed=name, among_specs=True)
    with Transaction(Store(str(lab.project / ".muster")), name, "apply") as transaction:
        transaction.save(replace(state, name=name, spec=spec, origin=origin, machines=machines))
    keys = yaml.safe_load((model.project / "train.yaml").read_text())
    lab.write(f"{name}.yaml", yaml.safe_dump(keys | {"num_nodes": count} | edits))
    shutil.copytree(model.project / "work", lab.project / "work", dirs_exist_ok=True)


def plan(name, lab, path, expected="No changes.", times=1):
    return Side(name, [MUSTER, "plan", path], lab, check=lambda output: output.count(expected) == times)


def beside_tofu(lab, other):
    ours = plan("muster plan", lab, "train.yaml")
    words = [TOFU, "plan", "-refresh=false", "-lock=false", "-input=false", "-no-color"]
    theirs = Side("tofu plan -refresh=false", words, other, check=ours.check)
    compare(f"Plan {NODES} AWS nodes that exist", [ours, theirs], rounds=5)
    goal("times faster than OpenTofu", theirs.median / ours.median, at_least=40)


def beside_a_small_plan(lab):
    with new_lab() as large, new_lab() as folder:
        copy_cluster(lab, large, "train", MANY_NODES, resources=RESOURCES | {"disk_size": 512})
        for number in range(MANY_SPECS):
            copy_cluster(lab, folder, f"train{number}", NODES, run=f"bash job.sh {number}")
        small = plan(f"{NODES} nodes, no change", lab, "train.yaml")
        nodes = plan(f"{MANY_NODES:,} nodes, all changed", large, "train.yaml", f"{MANY_NODES} to update")
        specs = plan(f"{MANY_SPECS} specs, each with a new run", folder, ".", "+ bash", MANY_SPECS)
        compare("Large plans", [small, nodes, specs], rounds=21)
    goal(f"{MANY_NODES:,} nodes, times the small plan", nodes.median / small.median, at_most=2)
    goal(f"{MANY_SPECS} specs, times the small plan", specs.median / small.median, at_most=4)
    goal("MB", max(nodes.megabytes, specs.megabytes), at_most=150)


def main():
    with new_lab() as lab, new_lab() as other:
        cache = {"XDG_CACHE_HOME": lab.env["XDG_CACHE_HOME"]}  # where the emulator finds sshd
        with mock.patch.dict(os.environ, cache), contextlib.closing(Emulator(lab.root)) as aws:
            apply_with_muster(lab, aws)
            apply_with_tofu(other, aws, lab)
            beside_tofu(lab, other)
        beside_a_small_plan(lab)
